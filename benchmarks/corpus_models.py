"""Healthy models that we did not write, at small sizes. Each builder returns a model and its inputs."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Built = tuple[torch.nn.Module, Any]

DECODERS = """
    llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe gemma gemma2 gemma3_text phi phi3 phimoe gpt2
    gpt_neox gptj gpt_bigcode opt bloom falcon mpt olmo olmo2 olmoe stablelm starcoder2 cohere granite
    granitemoe deepseek_v3 glm4 mamba rwkv xglm
"""
ENCODERS = (
    "bert roberta albert distilbert electra deberta-v2 mpnet modernbert roformer convbert fnet mobilebert"
)
ENCODER_DECODERS = "t5 mt5 bart mbart marian pegasus m2m_100 switch_transformers"
VISION = "vit deit beit swin swinv2 convnext convnextv2 dinov2 resnet segformer poolformer clip_vision_model"
AUDIO = "wav2vec2 hubert wavlm whisper audio-spectrogram-transformer"
# Those above take their default attention, which is mostly SDPA.
OTHER_ATTENTION = {"eager": "llama gpt2 bert bart vit whisper mixtral t5"}
TIMM = """
    resnet10t test_byobnet dla46_c mnasnet_small swiftformer_xs test_efficientnet
    mobilenetv4_conv_small regnety_002 ghostnet_050 repvgg_a0 tinynet_e hardcorenas_a rexnet_100 lcnet_050
    dpn48b ese_vovnet19b_dw cs3darknet_focus_s convnextv2_atto inception_next_atto poolformerv2_s12
    edgenext_xx_small mobilevit_xxs efficientvit_b0 fastvit_t8 pvt_v2_b0 xcit_nano_12_p16_224 test_vit
    test_nfnet starnet_s050 test_mambaout
"""
# They were picked before any was run, and the judge is not tuned on them. Once it is, pick others.
HELD_OUT = {
    "decoder": "helium nemotron persimmon smollm3 arcee exaone4 ernie4_5 biogpt",
    "encoder": "ernie camembert megatron-bert",
    "encoder-decoder": "blenderbot umt5",
    "vision": "ijepa focalnet",
    "audio": "unispeech",
    "timm": "repghostnet_050 selecsls42b hgnetv2_b0 fasternet_t0",
}

_BATCH, _TOKENS, _VOCABULARY, _PIXELS = 2, 16, 128, 32
# Set wherever a configuration has the key as a number.
_SIZES = {
    _VOCABULARY: "vocab_size decoder_vocab_size",
    32: "hidden_size d_model n_embd dim embedding_size attention_hidden_size pooler_hidden_size image_size "
    "intra_bottleneck_size true_hidden_size",
    64: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size max_position_embeddings",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_experts_per_tok num_key_value_heads window_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts patch_size rotary_dim num_conv_pos_embedding_groups",
    8: "head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim sliding_window num_conv_pos_embeddings",
    16: "kv_lora_rank q_lora_rank max_source_positions num_mel_bins embed_dim",
    1: "n_group topk_group first_k_dense_replace num_sparse_encoder_layers num_sparse_decoder_layers",
}
_WIDTHS = {"hidden_sizes": [8, 16, 32, 32], "depths": [1, 1, 1, 1], "conv_dim": [16] * 7}
_OWN = {
    "swin": {"depths": [2, 1], "num_heads": [2, 2]},
    "swinv2": {"depths": [2, 1], "num_heads": [2, 2]},
    "segformer": {"num_attention_heads": [1, 1, 2, 2], "sr_ratios": [2, 2, 1, 1]},
    "deepseek_v3": {"num_key_value_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
    "opt": {"word_embed_proj_dim": 32},
    "audio-spectrogram-transformer": {"max_length": 24, "time_stride": 4, "frequency_stride": 4},
}


def _small_config(name: str, attention: str | None) -> Any:
    import transformers

    default = vars(transformers.AutoConfig.for_model(name))
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split()}
    settings: dict[str, Any] = {key: size for key, size in sizes.items() if type(default.get(key)) is int}
    settings |= {key: widths for key, widths in _WIDTHS.items() if key in default}
    settings |= {key: 1 for key, value in default.items() if key.endswith("_token_id") and value}
    settings |= {"use_cache": False, "attn_implementation": attention, **_OWN.get(name, {})}
    return transformers.AutoConfig.for_model(name, **settings)


def _text() -> dict[str, torch.Tensor]:
    mask = torch.ones(_BATCH, _TOKENS, dtype=torch.long)
    mask[1, -4:] = 0
    return {"input_ids": torch.randint(3, _VOCABULARY, (_BATCH, _TOKENS)), "attention_mask": mask}


def transformer(kind: str, name: str, attention: str | None = None) -> Built:
    import transformers

    transformers.logging.set_verbosity_error()
    heads = {"decoder": "ForCausalLM", "encoder": "ForMaskedLM", "encoder-decoder": "ForSeq2SeqLM"}
    config = _small_config(name, attention)
    model = getattr(transformers, f"AutoModel{heads.get(kind, '')}").from_config(config)
    main = model.main_input_name
    if kind in heads:
        inputs = _text()
    elif kind == "vision":
        inputs = {main: torch.randn(_BATCH, 3, _PIXELS, _PIXELS)}
    else:
        own = {"whisper": (16, 32), "audio-spectrogram-transformer": (24, 16)}
        inputs = {main: torch.randn(_BATCH, *own.get(name, (8000,)))}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = torch.randint(3, _VOCABULARY, (_BATCH, _TOKENS // 2))
    return model.train(), inputs


def from_timm(name: str) -> Built:
    import timm

    size = {"img_size": 64} if name == "test_vit" else {}
    return timm.create_model(name, num_classes=10, **size), torch.randn(4, 3, 64, 64)


def from_diffusers(name: str) -> Built:
    import diffusers

    images, steps = torch.randn(_BATCH, 4, 8, 8), torch.tensor([981, 20])
    shared = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4, "in_channels": 4}
    if name == "unet":
        return diffusers.UNet2DModel(
            8, out_channels=4, down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"), **shared,
        ), (images, steps)  # fmt: skip
    if name == "conditional_unet":
        return diffusers.UNet2DConditionModel(
            8, down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), cross_attention_dim=16,
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), attention_head_dim=2, **shared,
        ), (images, steps, torch.randn(_BATCH, 5, 16))  # fmt: skip
    if name == "autoencoder":
        blocks = {
            "down_block_types": ("DownEncoderBlock2D",) * 2,
            "up_block_types": ("UpDecoderBlock2D",) * 2,
        }
        return diffusers.AutoencoderKL(out_channels=4, **blocks, **shared), images
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8, norm_num_groups=4)
    return model, (images, steps, torch.tensor([3, 7]))


def from_peft(name: str) -> Built:
    import peft

    base, inputs = transformer("decoder", "llama")
    adapted = {"target_modules": ["q_proj", "v_proj"]}
    config = {
        "lora": peft.LoraConfig(r=4, lora_dropout=0.1, **adapted),
        "dora": peft.LoraConfig(r=4, use_dora=True, **adapted),
        "ia3": peft.IA3Config(feedforward_modules=[], **adapted),
    }[name]
    return peft.get_peft_model(base, config), inputs


def _module_table() -> dict[str, Any]:
    from torch.testing._internal.common_modules import module_db

    return {info.name.removeprefix("nn."): info for info in module_db if "Lazy" not in info.name}


def from_module_table(name: str) -> Built:
    """The largest of torch's own samples for it that gives no NaN, as the one layer of a model."""
    info = _module_table()[name]
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=True
    )

    def size(sample: Any) -> int:
        return sum(t.numel() for t in sample.forward_input.args if isinstance(t, torch.Tensor))

    for sample in sorted((each for each in samples if each.forward_input), key=size, reverse=True):
        made_of, given = sample.constructor_input, (sample.forward_input.args, sample.forward_input.kwargs)
        model = _Around(info.module_cls(*made_of.args, **made_of.kwargs)).float()
        with torch.no_grad():
            outputs = tree_leaves(copy.deepcopy(model)(*tree_map_only(torch.Tensor, torch.clone, given)))
        if not any(output.isnan().any() for output in outputs if isinstance(output, torch.Tensor)):
            break
    return model, given


class _Around(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.layer(*args, **kwargs)


def _of_kinds(kinds: dict[str, str]) -> dict[str, Callable[[], Built]]:
    return {
        f"{kind}/{name}": functools.partial(*((from_timm,) if kind == "timm" else (transformer, kind)), name)
        for kind, names in kinds.items()
        for name in names.split()
    }


def builders(part: str) -> dict[str, Callable[[], Built]]:
    """By `kind/name`. Only the part `torch` imports anything to list its models."""
    if part == "transformers":
        kinds = {"decoder": DECODERS, "encoder": ENCODERS, "encoder-decoder": ENCODER_DECODERS}
        found = _of_kinds({**kinds, "vision": VISION, "audio": AUDIO})
        return found | {
            f"{label}/{attention}": functools.partial(build, attention)
            for attention, names in OTHER_ATTENTION.items()
            for label, build in found.items()
            if label.partition("/")[2] in names.split()
        }
    if part in ("timm", "held_out"):
        return _of_kinds({"timm": TIMM} if part == "timm" else HELD_OUT)
    build, names = {
        "diffusers": (from_diffusers, lambda: ("unet", "conditional_unet", "autoencoder", "dit")),
        "peft": (from_peft, lambda: ("lora", "dora", "ia3")),
        "torch": (from_module_table, _module_table),
    }[part]
    return {f"{part}/{name}": functools.partial(build, name) for name in names()}


PARTS = ("transformers", "timm", "diffusers", "peft", "torch", "held_out")
