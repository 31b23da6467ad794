"""Loads a state dict from a file into a model, and refuses one that does not fit."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

import torch

from ..protocol.error_hints import as_setup_error, did_you_mean
from ..protocol.errors import SetupError
from .tensor_files import existing_path, read_tensors

CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
WRAPPER_PREFIXES = ("_orig_mod.", "module.")  # from torch.compile and DataParallel
FILE_SUFFIXES = (".safetensors", ".npz", ".pt", ".pth", ".bin", ".ckpt", ".tar")


def names_a_file(weights: str) -> bool:
    """As opposed to one of torchvision's names, such as `ResNet18_Weights.DEFAULT`."""
    path = Path(weights).expanduser()
    return path.suffix in FILE_SUFFIXES or len(path.parts) > 1 or path.is_file()


def load_weights(model: torch.nn.Module, weights: str) -> None:
    path = existing_path(weights, "model.weights")
    own = model.state_dict(keep_vars=True)
    saved = _without_wrapper_prefixes(_state_dict(read_tensors(path), path), own)

    # safetensors keeps one name of a tied weight, and old checkpoints have no BatchNorm counters.
    covered = {id(own[name]) for name in saved if name in own}
    missing = [name for name in own if id(own[name]) not in covered and "num_batches_tracked" not in name]
    extra = [name for name in saved if name not in own]
    faults = [f"it lacks {_some_of(missing)}"] if missing else []
    if extra:
        faults.append(f"the model has no {_some_of(extra)}")
    if faults:
        hint = did_you_mean(extra[0], missing) if extra else ""
        raise SetupError(f"{path} does not fit the model: {'; '.join(faults)}.{hint}")
    with as_setup_error(f"{path} does not fit the model"):
        model.load_state_dict(saved, strict=False)


def _state_dict(content: Any, path: Path) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise SetupError(f"{path} holds a {type(content).__name__}, not a state dict.")
    return next((content[key] for key in CHECKPOINT_KEYS if isinstance(content.get(key), Mapping)), content)


def _without_wrapper_prefixes(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    for prefix in WRAPPER_PREFIXES:
        if saved and all(str(name).startswith(prefix) and name not in own for name in saved):
            unwrapped = {name[len(prefix) :]: value for name, value in saved.items()}
            return _without_wrapper_prefixes(unwrapped, own)  # either wrapper may hold the other
    return saved


def _some_of(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
