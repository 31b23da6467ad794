"""A model file of small healthy models, each built round kernels that a GPU has its own versions of.

model.path=benchmarks/gpu_models.py model.args.name=lstm device=cuda
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

_VOCABULARY = 500
_LANGUAGE_MODEL = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


class Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


class SideBySide(nn.ModuleDict):
    """Gives each layer the same inputs."""

    def __init__(self, **layers: nn.Module) -> None:
        super().__init__(layers)

    def forward(self, *args: Any) -> dict[str, Any]:
        return {name: layer(*args) for name, layer in self.items()}


class Packed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.GRU(32, 64, batch_first=True, bidirectional=True)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


def _transformers_model(architecture: str, **config: Any) -> nn.Module:
    import transformers

    model = getattr(transformers, architecture)
    return model(model.config_class(**_LANGUAGE_MODEL, use_cache=False, **config))


def _padded_tokens() -> dict[str, torch.Tensor]:
    mask = torch.arange(128) < torch.tensor([[128], [100]])
    return {"input_ids": torch.randint(_VOCABULARY, (2, 128)), "attention_mask": mask.long()}


def _resampling() -> nn.Module:
    modes = ("nearest", "bilinear", "bicubic")
    return SideBySide(
        **{mode: nn.Upsample(scale_factor=2.5, mode=mode) for mode in modes},
        replicate=nn.ReplicationPad2d(3),
        reflect=nn.ReflectionPad2d(3),
        transposed=nn.ConvTranspose2d(8, 8, 4, stride=2),
        adaptive=nn.AdaptiveAvgPool2d(7),
    )


def _warping() -> nn.Module:
    def warp(image: torch.Tensor, grid: torch.Tensor, corners: bool) -> torch.Tensor:
        return functional.grid_sample(image, grid, align_corners=corners)

    # Only aligned corners go to cuDNN.
    return SideBySide(
        aligned=Call(lambda *args: warp(*args, True)), unaligned=Call(lambda *args: warp(*args, False))
    )


def _in_parallel(*layers: nn.Module) -> nn.Module:
    return SideBySide(**{type(layer).__name__: layer for layer in layers})


def _activations() -> nn.Module:
    names = "GELU SiLU Mish ELU SELU Softplus Hardswish Hardsigmoid LeakyReLU PReLU LogSigmoid Tanh"
    return _in_parallel(*(getattr(nn, name)() for name in names.split()), nn.Softmax(1), nn.LogSoftmax(1))


def _norms() -> nn.Module:
    return _in_parallel(
        nn.BatchNorm2d(8),
        nn.GroupNorm(2, 8),
        nn.InstanceNorm2d(8, affine=True),
        nn.LayerNorm(20),
        nn.RMSNorm(20),
    )


def _images() -> tuple[torch.Tensor]:
    return (torch.randn(4, 8, 20, 20),)


# By name: how to build the model, and its inputs.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Any]]] = {
    "llama": (
        lambda: _transformers_model("LlamaForCausalLM", num_key_value_heads=2),
        lambda: (torch.randint(_VOCABULARY, (2, 128)),),
    ),
    "mixtral": (
        lambda: _transformers_model("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4),
        lambda: (torch.randint(_VOCABULARY, (2, 32)),),
    ),
    "bert": (lambda: _transformers_model("BertForMaskedLM"), _padded_tokens),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 2, 256, batch_first=True), 2),
        lambda: (torch.randn(2, 197, 128),),
    ),
    "lstm": (lambda: nn.LSTM(32, 64, num_layers=2, dropout=0.1), lambda: (torch.randn(20, 4, 32),)),
    "packed_gru": (Packed, lambda: (torch.randn(3, 12, 32), torch.tensor([12, 9, 4]))),
    "resampling": (_resampling, _images),
    "warping": (_warping, lambda: (*_images(), torch.rand(4, 16, 16, 2) * 2 - 1)),
    "video": (
        lambda: nn.Sequential(nn.Conv3d(4, 16, 3), nn.BatchNorm3d(16), nn.MaxPool3d(3, 2), nn.AvgPool3d(2)),
        lambda: (torch.randn(2, 4, 12, 16, 16),),
    ),
    "lookups": (
        lambda: _in_parallel(nn.Embedding(50, 64), nn.EmbeddingBag(50, 64)),
        lambda: (torch.randint(50, (64, 80)),),
    ),
    "products": (
        lambda: SideBySide(bilinear=nn.Bilinear(64, 64, 32), distances=Call(torch.cdist)),
        lambda: (torch.randn(48, 64), torch.randn(48, 64)),
    ),
    "draws": (lambda: _in_parallel(nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), nn.RReLU()), _images),
    "activations": (_activations, _images),
    "norms": (_norms, _images),
}

_chosen: list[str] = []


def build(name: str) -> nn.Module:
    _chosen[:] = [name]
    return MODELS[name][0]()


def inputs() -> Any:
    return MODELS[_chosen[0]][1]()
