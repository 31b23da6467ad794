"""torchvision's classifiers, and its detection, segmentation and video models, in old releases too."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from typing import Any, Callable, ContextManager
from unittest.mock import patch

from ..protocol.error_hints import as_setup_error, require, unknown_choice
from ..protocol.errors import SetupError
from ..protocol.schema import Model
from .data import Sample, sample_batch, sample_shape
from .detection import detection_batch
from .losses import classification_loss, detection_loss
from .source import JobAtStep, Source
from .weights import names_a_file

FAMILIES = ("detection", "segmentation", "video")
INCEPTION_SIZE = 299


def load(model: Model, job: JobAtStep) -> Source:
    name = model.name
    zoo = require("torchvision.models", f"model={name}")
    builders = _builders(zoo)
    if name not in builders:
        raise unknown_choice("torchvision model", name, builders)
    family, builder = builders[name]

    named = model.weights if model.weights and not names_a_file(model.weights) else None
    args = {
        **_weights_args(zoo, name, family, builder, named),
        **_size_args(name, family, job),
        **model.args,
    }
    with as_setup_error(f"Cannot build {name}"), _without_scipy_initialiser(zoo, name):
        net = builder(**args)

    shape = sample_shape(model, job, _own_shape(zoo, name, family, net, named))
    if name == "inception_v3" and net.aux_logits and job.mode == "train" and shape[-1] < INCEPTION_SIZE:
        raise SetupError(
            f"inception_v3's auxiliary head needs image_size={INCEPTION_SIZE} or more. "
            "For smaller images use mode=eval, or +model.args.aux_logits=false."
        )
    path = ".".join(filter(None, ["torchvision.models", family, name]))
    recipe = f"import torchvision\nmodel = {path}(**{args!r})"
    if family == "detection":
        loss = detection_loss if job.mode == "train" else None
        return Source(net, lambda: detection_batch(net, shape, args, job), loss, recipe)
    if family == "segmentation":
        return Source(net, lambda: sample_batch(Sample(shape), job), None, recipe)
    sample = Sample(shape, classes=args.get("num_classes", 400 if family == "video" else 1000))
    return Source(net, lambda: sample_batch(sample, job), classification_loss, recipe)


def _builders(zoo: Any) -> dict[str, tuple[str, Callable[..., Any]]]:
    """By name: the family ("" for image classifiers), and the function that builds the model."""
    modules = {"": zoo, **{family: getattr(zoo, family) for family in FAMILIES if hasattr(zoo, family)}}
    return {
        name: (family, builder)
        for family, module in modules.items()
        for name, builder in vars(module).items()
        if inspect.isfunction(builder) and {"weights", "pretrained"} & set(_parameters(builder))
    }


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _weights_args(
    zoo: Any, name: str, family: str, builder: Callable[..., Any], named: str | None
) -> dict[str, Any]:
    has_names = hasattr(zoo, "get_model_weights")
    args: dict[str, Any] = {}
    if family in ("detection", "segmentation"):  # left alone, these download a backbone
        if "weights" in _parameters(builder):
            args["weights_backbone"] = None
        else:
            args["pretrained_backbone"] = False
    if named is None:
        # These two draw from a slow truncated normal. Each convolution has a BatchNorm to set its scale.
        if name == "googlenet" or (name == "inception_v3" and "init_weights" in _parameters(zoo.Inception3)):
            args["init_weights"] = False
        return args
    choices = zoo.get_model_weights(name).__members__ if has_names else ["DEFAULT", "IMAGENET1K_V1"]
    member = named.rpartition(".")[2].upper()
    if member not in choices:
        raise unknown_choice(f"weights for {name}:", named, choices)
    return {**args, "weights": member} if has_names else {**args, "pretrained": True}


def _size_args(name: str, family: str, job: JobAtStep) -> dict[str, Any]:
    """For the models that fix their image size when they are built."""
    size = job.image_size
    if size and name.startswith("vit_"):
        return {"image_size": size}
    if size and name.startswith("maxvit_"):
        return {"input_size": (size, size)}
    if size and family == "detection" and not name.startswith("ssd"):
        return {"min_size": size, "max_size": size}
    return {}


def _without_scipy_initialiser(zoo: Any, name: str) -> ContextManager[Any]:
    """Old Inception has no switch for its initialiser, which imports scipy for each module that it finds."""
    if name != "inception_v3" or "init_weights" in _parameters(zoo.Inception3):
        return nullcontext()
    return patch.object(zoo.Inception3, "modules", lambda self: iter(()))


def _own_shape(zoo: Any, name: str, family: str, net: Any, named: str | None) -> tuple[int, ...]:
    if family == "detection":
        fixed = getattr(net.transform, "fixed_size", None)
        size = fixed[0] if fixed else net.transform.min_size[-1]
    elif family == "segmentation":
        size = 520
    elif hasattr(net, "image_size"):
        size = net.image_size
    elif hasattr(zoo, "get_model_weights"):
        choices = zoo.get_model_weights(name)
        weights = choices[named.rpartition(".")[2].upper()] if named else next(iter(choices))
        size = weights.transforms().crop_size[0]
    elif family == "video":
        size = 112
    else:
        size = INCEPTION_SIZE if name == "inception_v3" else 224
    return (3, 16, size, size) if family == "video" else (3, size, size)
