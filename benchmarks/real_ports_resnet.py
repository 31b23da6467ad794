"""A model file for real_ports.py: transformers' ResNet-50, with timm's weights converted for it."""

import re

import timm
import torch
import transformers

ORIGINAL = "timm/resnet50.a1_in1k"
_PARTS = {"conv": "convolution", "bn": "normalization"}


def converted(name: str) -> str:
    """transformers' name for one of timm's tensors."""
    name = name.replace("downsample.0", "shortcut.convolution").replace(
        "downsample.1", "shortcut.normalization"
    )
    name = re.sub(r"^(conv|bn)1", lambda m: f"resnet.embedder.embedder.{_PARTS[m[1]]}", name)
    name = re.sub(r"\.(conv|bn)(\d)", lambda m: f".layer.{int(m[2]) - 1}.{_PARTS[m[1]]}", name)
    name = re.sub(r"^layer(\d)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers", name)
    return re.sub(r"^fc", "classifier.1", name)


class _LeakyBackward(torch.nn.Module):
    """ReLU's values, with a hundredth of the gradient let through where it should be zero."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.relu() + 0.01 * (x - x.detach()) * (x < 0)


def build(fault: str | None = None) -> torch.nn.Module:
    config = transformers.ResNetConfig(num_labels=1000, downsample_in_bottleneck=fault == "stride")
    model = transformers.ResNetForImageClassification(config)
    weights = timm.create_model(f"hf-hub:{ORIGINAL}", pretrained=True).state_dict()
    model.load_state_dict({converted(name): tensor for name, tensor in weights.items()})
    layer = model.resnet.encoder.stages[2].layers[3].layer[1]
    if fault == "epsilon":
        layer.normalization.eps = 1e-3
    if fault == "backward":
        layer.activation = _LeakyBackward()
    return model
