"""Inputs and labels for a Hugging Face model, worked out from its class and its configuration."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import torch

from ..protocol.error_hints import as_setup_error
from ..protocol.errors import SetupError
from ..protocol.schema import Data, Model
from .data import (
    IGNORED_LABEL,
    Sample,
    batch_size_of,
    class_labels,
    sample_batch,
    sample_shape,
    tensors_batch,
)
from .source import Batch, JobAtStep
from .text import pads_on_the_left, tokenized_prompts

# What a head predicts, by the end of its class's name.
LABEL_KINDS = {
    "ForCausalLM": "next_token",
    "LMHeadModel": "next_token",
    "ForConditionalGeneration": "next_token",
    "EncoderDecoderModel": "next_token",
    "MTModel": "next_token",
    "ForMaskedLM": "token",
    "ForTokenClassification": "class_per_token",
    "ForSequenceClassification": "class",
    "ForImageClassification": "class",
    "ForAudioClassification": "class",
}
AUDIO_SAMPLES = 16000


def label_kind(net: Any) -> str | None:
    """What the model's head predicts. None for bare encoders and other heads, which get our own loss."""
    kind = next((kind for end, kind in LABEL_KINDS.items() if type(net).__name__.endswith(end)), None)
    return None if kind and kind.startswith("class") and net.config.num_labels < 2 else kind


def hf_batch(net: Any, name: str, model: Model, job: JobAtStep) -> Batch:
    kind = label_kind(net)
    if job.data.source == "tensors":
        batch = tensors_batch(job, takes_labels=True)
        if len(batch.args) > 1:
            raise SetupError(f"Name the tensors in data.path as the model does, as in {net.main_input_name}.")
        inputs = {net.main_input_name: batch.args[0]} if batch.args else batch.kwargs
        labels = batch.targets
    else:
        inputs, labels = _encoder_inputs(net, name, model, job), None

    if job.generate.tokens is not None:
        return Batch((), inputs, None, len(next(iter(inputs.values()))))
    if job.data.source == "text" and kind in ("token", "next_token") and not net.config.is_encoder_decoder:
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED_LABEL)
    size = len(next(iter(inputs.values())))
    has_decoder = net.config.is_encoder_decoder and _takes(net, "decoder_input_ids")
    if has_decoder and kind != "class" and "decoder_input_ids" not in inputs:
        if kind == "next_token" and labels is not None:
            inputs["decoder_input_ids"] = _shifted_right(labels, net.config)
        else:
            decoder = _text_config(net, decoder=True)
            inputs["decoder_input_ids"] = _tokens(decoder, size, model.sequence_length)
    return Batch((), inputs, _labels(net, kind, inputs, labels) if kind else None, size)


def _takes(net: Any, argument: str) -> bool:
    return argument in inspect.signature(net.forward).parameters


def _shifted_right(labels: torch.Tensor, config: Any) -> torch.Tensor:
    start = torch.full_like(labels[:, :1], getattr(config, "decoder_start_token_id", None) or 0)
    tokens = torch.cat([start, labels[:, :-1]], dim=1)
    return tokens.masked_fill(tokens == IGNORED_LABEL, getattr(config, "pad_token_id", None) or 0)


def _encoder_inputs(net: Any, name: str, model: Model, job: JobAtStep) -> dict[str, Any]:
    config, main = net.config, net.main_input_name
    if main == "pixel_values":
        inputs: dict[str, Any] = {main: _pixels(config, name, model, job)}
        if job.image_size and _takes(net, "interpolate_pos_encoding"):
            inputs["interpolate_pos_encoding"] = True
        return inputs
    if main == "input_ids" and job.data.source == "text":
        inputs = _prompts(net, name, job)
        if _has_two_towers(net):
            beside = replace(job, data=Data("random"), batch_size=len(inputs[main]))
            inputs["pixel_values"] = _pixels(config, name, model, beside)
        return inputs
    if main == "input_ids":
        inputs = _text(net, batch_size_of(job), model.sequence_length)
        if pads_on_the_left(net, job):
            inputs["attention_mask"] = inputs["attention_mask"].flip(1)
        if _has_two_towers(net):
            return {**inputs, "pixel_values": _pixels(config, name, model, job)}
        if job.data.source == "random":
            return inputs
        raise SetupError(f"{model.name} takes tokens, not images. Use data=random, text or tensors.")

    if main == "input_values":
        own: tuple[int, ...] = (AUDIO_SAMPLES,)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        own = (config.num_mel_bins, 2 * config.max_source_positions)
    elif model.input_shape:
        own = ()
    else:
        raise SetupError(
            f"There are no default inputs for {type(net).__name__}, which takes {main}. "
            "Give model.input_shape, or use data=tensors."
        )
    return {main: sample_batch(Sample(sample_shape(model, job, own)), job).args[0]}


def _has_two_towers(net: Any) -> bool:
    """Whether it has a text and an image encoder and no head, as CLIP does."""
    return hasattr(net.config, "vision_config") and label_kind(net) is None


def _prompts(net: Any, name: str, job: JobAtStep) -> dict[str, Any]:
    from transformers import AutoTokenizer

    with as_setup_error(f"Cannot load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    inputs = tokenized_prompts(tokenizer, net, job)
    return {label: t for label, t in inputs.items() if label != "token_type_ids" or _takes(net, label)}


def _text_config(net: Any, decoder: bool) -> Any:
    part = getattr(net.config, "decoder" if decoder else "encoder", None)
    return part if hasattr(part, "vocab_size") else net.config.get_text_config()


def _text(net: Any, size: int, length: int) -> dict[str, Any]:
    config = _text_config(net, decoder=False)
    tokens = _tokens(config, size, length)
    mask = torch.ones_like(tokens)
    if label_kind(net) == "class" and net.config.is_encoder_decoder:
        tokens[:, -1] = config.eos_token_id  # these heads read the state at the end-of-text token
    else:
        mask[1::2, length - length // 4 :] = 0  # real batches are padded, and masks take other kernels
    return {"input_ids": tokens, "attention_mask": mask}


def _tokens(config: Any, size: int, length: int) -> torch.Tensor:
    longest = getattr(config, "max_position_embeddings", None) or length
    if not 1 <= length <= longest:
        raise SetupError(f"model.sequence_length={length} does not fit this model: use 1 to {longest}.")
    # Models count their special tokens, so none may turn up by chance.
    ordinary = torch.ones(config.vocab_size, dtype=torch.bool)
    for key, value in vars(config).items():
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value < len(ordinary):
            ordinary[value] = False
    choices = ordinary.nonzero().flatten()
    return choices[torch.randint(len(choices), (size, length))]


def _pixels(config: Any, name: str, model: Model, job: JobAtStep) -> torch.Tensor:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", None) or 224
    own = (getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    mean_std = None if job.data.source == "random" else _mean_std(name)
    return sample_batch(Sample(sample_shape(model, job, own), mean_std=mean_std), job).args[0]


def _mean_std(name: str) -> tuple[Any, Any] | None:
    from transformers import ImageProcessingMixin

    try:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
        return settings["image_mean"], settings["image_std"]
    except (OSError, KeyError):  # a folder need not hold a preprocessor
        return None


def _labels(net: Any, kind: str, inputs: dict[str, Any], given: torch.Tensor | None) -> torch.Tensor:
    tokens = next(inputs[key] for key in ("decoder_input_ids", "input_ids", *inputs) if key in inputs)
    if kind == "class":
        return class_labels(given, (len(tokens),), net.config.num_labels)
    if kind == "class_per_token":
        return class_labels(given, tuple(tokens.shape), net.config.num_labels)

    vocabulary = _text_config(net, decoder=True).vocab_size
    labels = class_labels(tokens if given is None else given, tuple(tokens.shape), vocabulary)
    # By Hugging Face's convention a decoder's labels come unshifted, and an encoder-decoder's shifted.
    if kind == "next_token" and (given is None or not net.config.is_encoder_decoder):
        return torch.cat([labels[:, 1:], torch.full_like(labels[:, :1], IGNORED_LABEL)], dim=1)
    return labels.clone()
