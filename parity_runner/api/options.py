"""From keyword arguments to a checked job."""

import dataclasses
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch
from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from ..config.catalog import PRESETS
from ..config.validate import ConfigError, checked, suggestion
from ..worker.protocol.schema import Job, Model

# These name other models, data or processes than the live ones.
_COMMAND_LINE_ONLY = (
    "model",
    "data",
    "batch_size",
    "image_size",
    "python",
    "env",
    "load_trace",
    "save_batch",
    "export_recorder",
    "timeout",
)


def job_from(options: Mapping[str, Any], model: str | Model, has_reference_model: bool) -> Job:
    """`model` is a live model's name, or a port's file."""
    values = _plain(options)
    reference = values.get("reference", {})
    if not isinstance(reference, dict):
        raise ConfigError(f'reference={reference!r} is not valid: give a dict, such as {{"device": "cuda"}}.')
    if not isinstance(values.get("generate", {}), dict):
        raise ConfigError(
            f'generate={values["generate"]!r} is not valid: give a dict, such as {{"tokens": 32}}.'
        )
    for key in _COMMAND_LINE_ONLY:
        if key in values or (key in ("python", "env") and key in reference):
            raise ConfigError(
                f"{key} is for the command line: a live model runs in this process, on its inputs."
            )
    rename = _rename_of(reference.pop("model", None) or {})
    try:
        job = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Job), values))
    except ConfigKeyError as error:
        known = [field.name for field in dataclasses.fields(error.object_type or Job)]  # type: ignore[arg-type]
        raise ConfigError(f"There is no key {error.full_key}. {suggestion(str(error.key), known)}") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    assert isinstance(job, Job)
    job.model = model if isinstance(model, Model) else Model(source="live", name=model)
    job.reference.model = (
        Model(source="live", name="reference", rename=rename) if has_reference_model else None
    )
    return checked(job)


def _rename_of(model: Any) -> dict[str, Any]:
    """Take `rename` from `reference.model`. Its other keys build a model, and a live one is built already."""
    if not isinstance(model, dict) or set(model) - {"rename"}:
        raise ConfigError(
            'reference.model takes only {"rename": {...}} here. Give the model itself as reference_model.'
        )
    return model.get("rename", {})


def _plain(value: Any, key: str = "") -> Any:
    """The value as OmegaConf takes it: a preset's name becomes its keys, and torch's objects become text."""
    if isinstance(value, str) and key in ("determinism", "tolerance", "optimizer"):
        presets = {path.stem: path for path in (PRESETS / key).glob("*.yaml")}
        if value not in presets:
            raise ConfigError(f"There is no {key} preset {value}. {suggestion(value, presets)}")
        return OmegaConf.to_container(OmegaConf.load(presets[value]))
    if key == "optimizer" and not isinstance(value, Mapping):
        raise ConfigError(
            'Each side builds its own optimizer, so give "adamw", or {"_target_": "torch.optim.Adam", '
            '"args": {...}}. To check one that you have built, use watch.'
        )
    if isinstance(value, Mapping):
        return {name: _plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.memory_format):
        return str(value).removeprefix("torch.").removesuffix("_format")
    return str(value) if isinstance(value, torch.dtype | torch.device | PurePath) else value
