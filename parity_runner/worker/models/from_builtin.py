"""The small models that ship with the package."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ..protocol.error_hints import as_setup_error
from ..protocol.errors import SetupError
from ..protocol.schema import Model
from . import layer_zoo, small_nets
from .data import Sample, batch_size_of, sample_batch
from .losses import classification_loss
from .source import Batch, JobAtStep, Source, copied_source

NETS = {
    "mnist_mlp": small_nets.MnistMlp,
    "mnist_cnn": small_nets.MnistCnn,
    "mnist_bn": small_nets.MnistBn,
    "small_net": small_nets.SmallNet,
}
DIGIT = Sample((1, 28, 28), classes=10)


def load(model: Model, job: JobAtStep) -> Source:
    """`image_size` is ignored, so that one sweep can hold these and torchvision's nets on small images."""
    name = model.name or ""
    if model.args:
        raise SetupError(f"{name} takes no model.args, but was given {', '.join(model.args)}.")
    if name == "layers":
        return _layers(job)
    net = NETS[name]
    definition = inspect.getsource(net)
    return Source(
        model=net(),
        make_batch=lambda: sample_batch(DIGIT, job),
        loss=classification_loss,
        recipe=f"import torch\nfrom torch import nn\n\n\n{definition}\n\nmodel = {net.__name__}()",
    )


def _layers(job: JobAtStep) -> Source:
    if job.data.source != "random":
        raise SetupError("model=layers makes an input for each layer, so it takes no data.")
    with as_setup_error(f"torch {torch.__version__} lacks a layer of model=layers"):
        model, size = layer_zoo.Layers(), batch_size_of(job)

    def draw(shape: Any) -> torch.Tensor:
        if isinstance(shape, list):
            return torch.randint(layer_zoo.CLASSES, (size, *shape))
        return 2 * torch.randn(size, *shape)  # wide enough for both bends of a hardswish

    def make_batch() -> Batch:
        return Batch(({name: list(map(draw, each)) for name, each in model.input_shapes.items()},), size=size)

    return Source(model, make_batch, recipe=f"{copied_source(layer_zoo)}\n\nmodel = Layers()")
