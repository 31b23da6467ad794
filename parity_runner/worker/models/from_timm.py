"""timm's models, by name, hub name or local folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..protocol.error_hints import as_setup_error, require, unknown_choice
from ..protocol.schema import Model
from .data import Sample, sample_batch, sample_shape
from .losses import classification_loss
from .source import JobAtStep, Source


def load(model: Model, job: JobAtStep) -> Source:
    timm = require("timm", "model=timm")
    name = _full_name(timm, model.name or "")
    pretrained = model.pretrained and not model.weights
    args = dict(model.args)
    if job.image_size and _has_fixed_size(timm, name):
        args.setdefault("img_size", job.image_size)
    hint = " with its weights (model.pretrained=false takes random ones)" if pretrained else ""
    with as_setup_error(f"Cannot load timm's {model.name}{hint}"):
        net = timm.create_model(name, pretrained=pretrained, **args)

    config = net.pretrained_cfg
    channels, *size = config.get("input_size", (3, 224, 224))
    channels = args.get("in_chans", getattr(net, "in_chans", channels))
    if "img_size" in args:
        size = [args["img_size"]] * 2 if isinstance(args["img_size"], int) else args["img_size"]
    classes = None if args.get("features_only") else getattr(net, "num_classes", None)
    mean_std = (config["mean"], config["std"]) if len(config.get("mean", ())) == channels else None
    sample = Sample(sample_shape(model, job, (channels, *size)), classes or None, mean_std)
    return Source(
        model=net,
        make_batch=lambda: sample_batch(sample, job),
        loss=classification_loss if classes else None,
        recipe=f"import timm\nmodel = timm.create_model({name!r}, pretrained=False, **{args!r})",
    )


def _full_name(timm: Any, name: str) -> str:
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return f"local-dir:{folder.absolute()}"
    own_name = name[len("timm/") :] if name.startswith("timm/") else name
    if timm.is_model(own_name):
        return own_name
    if ":" in name:
        return name
    if "/" in own_name:
        return f"hf-hub:{name}"
    raise unknown_choice("timm model", name, timm.list_models())


def _has_fixed_size(timm: Any, name: str) -> bool:
    if not timm.is_model(name):
        return False
    return bool(timm.models.get_pretrained_cfg_value(name.partition(".")[0], "fixed_input_size"))
