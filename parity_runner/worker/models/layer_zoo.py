"""torch.nn's common layers side by side. Reproducers copy this file, so it imports only torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_ACTIVATIONS = (
    *("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "Sigmoid"),
    *("LogSigmoid", "Tanh", "Hardtanh", "Hardsigmoid", "Hardswish", "Softplus"),
)
# Shapes of one sample. Kernels go wrong at the last tile, in special cases for one channel, and in long sums.
_IMAGES = {"": (8, 16, 16), "_odd": (3, 13, 7), "_one_channel": (1, 9, 9)}
_ROWS = {"": (64,), "_odd": (5, 37), "_long": (4099,)}
_SEQUENCE = (7, 16)
CLASSES = 11


def layer_table() -> dict[str, tuple[nn.Module, list[Any]]]:
    """Each layer, with a shape for each float input. An integer input has its shape in a list."""
    table: dict[str, tuple[nn.Module, list[Any]]] = {}

    def add(name: str, layer: nn.Module, *inputs: Any) -> None:
        table[name] = layer, list(inputs)

    for kind in _ACTIVATIONS:
        add(kind.lower(), getattr(nn, kind)(), (5, 37))
    add("gelu_tanh", nn.GELU("tanh"), (5, 37))
    add("glu", nn.GLU(), (5, 38))
    add("dropout", nn.Dropout(0.25), (5, 37))
    for suffix, row in _ROWS.items():
        add("linear" + suffix, nn.Linear(row[-1], 19, bias=suffix != "_odd"), row)
        add("layer_norm" + suffix, nn.LayerNorm(row[-1]), row)
        add("softmax" + suffix, nn.Softmax(-1), row)
        add("log_softmax" + suffix, nn.LogSoftmax(1), row)
    for suffix, image in _IMAGES.items():
        channels = image[0]
        add("conv2d" + suffix, nn.Conv2d(channels, 5, 3, padding=1), image)
        add("conv2d_strided" + suffix, nn.Conv2d(channels, 4, (3, 2), 2, dilation=(2, 1), bias=False), image)
        add("conv_transpose2d" + suffix, nn.ConvTranspose2d(channels, 2, 3, 2, 1, 1), image)
        add("batch_norm2d" + suffix, nn.BatchNorm2d(channels), image)
        add("max_pool2d" + suffix, nn.MaxPool2d(3, 2, 1, ceil_mode=bool(suffix)), image)
        add("avg_pool2d" + suffix, nn.AvgPool2d(3, 2, 1, count_include_pad=not suffix), image)
        add("adaptive_avg_pool2d" + suffix, nn.AdaptiveAvgPool2d(4 if suffix else 1), image)
    image, odd = _IMAGES[""], _IMAGES["_odd"]
    add("conv2d_pointwise", nn.Conv2d(8, 6, 1), image)
    add("conv2d_depthwise", nn.Conv2d(8, 8, 3, padding=1, groups=8), image)
    add("conv2d_grouped", nn.Conv2d(8, 6, 3, groups=2), image)
    add("conv1d", nn.Conv1d(5, 3, 5, padding=2), (5, 37))
    add("conv3d", nn.Conv3d(2, 3, 3, padding=1), (2, 5, 6, 7))
    add("batch_norm1d", nn.BatchNorm1d(5), (5, 37))
    add("group_norm", nn.GroupNorm(2, 8), image)
    add("instance_norm2d", nn.InstanceNorm2d(3, affine=True), odd)
    add("max_pool1d", nn.MaxPool1d(2), (5, 37))
    add("adaptive_max_pool2d", nn.AdaptiveMaxPool2d(4), image)
    add("upsample_nearest", nn.Upsample(scale_factor=2), odd)
    add("upsample_bilinear", nn.Upsample(scale_factor=2, mode="bilinear", align_corners=False), odd)
    add("pixel_shuffle", nn.PixelShuffle(2), image)
    add("zero_pad2d", nn.ZeroPad2d((1, 2, 0, 3)), odd)
    add("reflection_pad2d", nn.ReflectionPad2d(2), odd)
    add("embedding", nn.Embedding(CLASSES, 6, padding_idx=0), [7])
    add("attention", nn.MultiheadAttention(16, 2, batch_first=True), _SEQUENCE, (9, 16), (9, 16))
    add("lstm", nn.LSTM(16, 5, batch_first=True), (3, 16))
    add("gru", nn.GRU(16, 5, batch_first=True), (3, 16))
    add("cross_entropy", nn.CrossEntropyLoss(), (CLASSES,), [])
    add("cross_entropy_per_sample", nn.CrossEntropyLoss(reduction="none"), (CLASSES, 3), [3])
    add("mse", nn.MSELoss(), (37,), (37,))
    add("smooth_l1", nn.SmoothL1Loss(), (37,), (37,))
    return table


class Layers(nn.Module):
    """Each layer has inputs of its own, so that no fault reaches another."""

    def __init__(self) -> None:
        super().__init__()
        self.input_shapes = {}
        for name, (layer, shapes) in layer_table().items():
            self.add_module(name, layer)
            self.input_shapes[name] = shapes

    def forward(self, inputs: dict[str, list[torch.Tensor]]) -> dict[str, Any]:
        return {name: layer(*inputs[name]) for name, layer in self.named_children()}
