"""Pretrained models by kind, each with a small batch of real text, photographs or speech, and its loss."""

import functools
import importlib.metadata
import inspect
import subprocess
import tempfile
import wave
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import transformers
from PIL import Image, ImageOps
from torch.nn import functional

PROSE = [
    "The night train stopped outside a village for two hours, and nobody could say why, so the passengers "
    "shared their bread, played cards and watched the snow cover the fields.",
    "Keep the seedlings indoors until April, and water them only when the soil is dry.",
]
SUMMARIES = ["The train stood still for two hours in the snow.", "Seedlings need little water."]
SPOKEN = "The night train was late again."
PHOTOGRAPHS = {"chelsea.png": 281, "coffee.png": 967}  # with their ImageNet classes: a cat and an espresso

TOKENS, PIXELS, SECONDS = 32, 112, 2
_RATE = 16000
_IGNORED = -100
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Loss = Callable[[Any], torch.Tensor]


class Loaded(NamedTuple):
    model: torch.nn.Module
    inputs: dict[str, Any]
    loss: Loss | None  # None takes a projection of the outputs


def _from_hub(name: str, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    config.use_cache = config.get_text_config().use_cache = False
    saved_from = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    return saved_from.from_pretrained(name, config=config, dtype=dtype)


def _logits(output: Any) -> torch.Tensor:
    logits = output if isinstance(output, torch.Tensor) else output["logits"]
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _cross_entropy(labels: torch.Tensor) -> Loss:
    def loss(output: Any) -> torch.Tensor:
        logits = _logits(output)
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten().to(logits.device))

    return loss


def _tokenized(name: str, texts: list[str], **settings: str) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's inputs, and the tokens as labels."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right", **settings)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    return inputs, batch["input_ids"].masked_fill(batch["attention_mask"] == 0, _IGNORED)


def causal_lm(name: str, dtype: torch.dtype) -> Loaded:
    inputs, tokens = _tokenized(name, PROSE)
    following = functional.pad(tokens[:, 1:], (0, 1), value=_IGNORED)
    return Loaded(_from_hub(name, dtype), inputs, _cross_entropy(following))


def encoder(name: str, dtype: torch.dtype) -> Loaded:
    model, (inputs, tokens) = _from_hub(name, dtype), _tokenized(name, PROSE)
    return Loaded(model, inputs, _cross_entropy(tokens) if "MaskedLM" in type(model).__name__ else None)


def seq2seq(name: str, dtype: torch.dtype) -> Loaded:
    model, (inputs, _), (_, labels) = (
        _from_hub(name, dtype),
        *(_tokenized(name, t) for t in (PROSE, SUMMARIES)),
    )
    start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
    earlier = torch.cat([start, labels[:, :-1]], 1)
    inputs["decoder_input_ids"] = earlier.masked_fill(earlier == _IGNORED, model.config.pad_token_id)
    return Loaded(model, inputs, _cross_entropy(labels) if model.can_generate() else None)


def _photographs(size: int, mean: Any, std: Any) -> torch.Tensor:
    folder = importlib.metadata.distribution("scikit-image").locate_file("skimage/data")
    images = [
        ImageOps.fit(Image.open(f"{folder}/{file}").convert("RGB"), (size, size)) for file in PHOTOGRAPHS
    ]
    pixels = (torch.from_numpy(np.stack(images)) / 255 - torch.tensor(mean)) / torch.tensor(std)
    return pixels.permute(0, 3, 1, 2).contiguous()


def image(name: str, dtype: torch.dtype) -> Loaded:
    """A classifier or a backbone, from timm if its name starts so."""
    labels = torch.tensor(list(PHOTOGRAPHS.values()))
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).to(dtype)
        settings, classes = model.pretrained_cfg, model.num_classes
        size = settings["input_size"][-1] if settings.get("fixed_input_size") else PIXELS
        inputs: dict[str, Any] = {"x": _photographs(size, settings["mean"], settings["std"]).to(dtype)}
    else:
        model = _from_hub(name, dtype)
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        mean, std = settings.get("image_mean", _IMAGENET[0]), settings.get("image_std", _IMAGENET[1])
        inputs = {"pixel_values": _photographs(PIXELS, mean, std).to(dtype)}
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            inputs["interpolate_pos_encoding"] = True
        classes = model.config.num_labels if "ImageClassification" in type(model).__name__ else 0
    return Loaded(model, inputs, _cross_entropy(labels % classes) if classes else None)


@functools.cache
def _speech() -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-w", file.name, SPOKEN], check=True)
        with wave.open(file.name) as sound:
            rate = sound.getframerate()
            samples = np.frombuffer(sound.readframes(SECONDS * rate), "<i2") / 2**15
    # Transforming back to fewer points drops the frequencies that the lower rate cannot hold.
    resampled = np.fft.irfft(np.fft.rfft(samples, SECONDS * rate), SECONDS * _RATE) * _RATE / rate
    return resampled.astype(np.float32)


def _heard(name: str, model: Any) -> torch.Tensor:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return extractor(_speech(), sampling_rate=_RATE, return_tensors="pt")[model.main_input_name].to(
        model.dtype
    )


def speech_ctc(name: str, dtype: torch.dtype) -> Loaded:
    model, tokenizer = _from_hub(name, dtype), transformers.AutoTokenizer.from_pretrained(name)
    text = SPOKEN.rstrip(".")
    letters = tokenizer(text.upper() if "E" in tokenizer.get_vocab() else text.lower(), return_tensors="pt")
    targets, blank = letters["input_ids"], model.config.pad_token_id

    def loss(output: Any) -> torch.Tensor:
        scores = _logits(output).log_softmax(-1).transpose(0, 1)
        return functional.ctc_loss(scores, targets.to(scores.device), [len(scores)], [targets.size(1)], blank)

    return Loaded(model, {model.main_input_name: _heard(name, model)}, loss)


def speech_seq2seq(name: str, dtype: torch.dtype) -> Loaded:
    model = _from_hub(name, dtype)
    heard, (_, tokens) = (
        _heard(name, model),
        _tokenized(name, [f" {SPOKEN}"], language="en", task="transcribe"),
    )
    if model.config.model_type == "whisper":  # it pads to 30 s, so its later positions are cut off
        listener, positions = model.get_encoder(), model.config.max_source_positions * SECONDS // 30
        listener.embed_positions = torch.nn.Embedding.from_pretrained(
            listener.embed_positions.weight[:positions].clone()
        )
        model.config.max_source_positions, heard = positions, heard[..., : 2 * positions].contiguous()
    inputs = {model.main_input_name: heard, "decoder_input_ids": tokens[:, :-1]}
    return Loaded(model, inputs, _cross_entropy(tokens[:, 1:]))


KINDS = {each.__name__: each for each in (causal_lm, encoder, seq2seq, image, speech_ctc, speech_seq2seq)}
