"""The small models that ship with the package."""

from __future__ import annotations

import inspect
from typing import Any

from ..protocol.errors import SetupError
from . import small_nets
from .data import Sample, sample_batch
from .losses import classification_loss
from .source import Source

NETS = {
    "mnist_mlp": small_nets.MnistMlp,
    "mnist_cnn": small_nets.MnistCnn,
    "mnist_bn": small_nets.MnistBn,
    "small_net": small_nets.SmallNet,
}
DIGIT = Sample((1, 28, 28), classes=10)


def load(model: dict[str, Any], job: dict[str, Any]) -> Source:
    """`image_size` is ignored, so that one sweep can hold these and torchvision's nets on small images."""
    name = model["name"]
    if model["args"]:
        raise SetupError(f"{name} takes no model.args, but was given {', '.join(model['args'])}.")
    net = NETS[name]
    definition = inspect.getsource(net)
    return Source(
        model=net(),
        make_batch=lambda: sample_batch(DIGIT, job),
        loss=classification_loss,
        recipe=f"import torch\nfrom torch import nn\n\n\n{definition}\n\nmodel = {net.__name__}()",
    )
