"""Loads a state dict from a file into a model, and refuses one that does not fit."""

from __future__ import annotations

import copy
import re
from collections import Counter
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch

from ..base.tensors import digest
from ..protocol.error_hints import as_setup_error, did_you_mean
from ..protocol.errors import SetupError
from .tensor_files import existing_path, read_tensors

CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
FILE_SUFFIXES = (".safetensors", ".json", ".npz", ".pt", ".pth", ".bin", ".ckpt", ".tar")


def names_a_file(weights: str) -> bool:
    """Whether `weights` is a path, and not one of torchvision's names such as `ResNet18_Weights.DEFAULT`."""
    path = Path(weights).expanduser()
    return path.suffix.lower() in FILE_SUFFIXES or len(path.parts) > 1 or path.exists()


def load_weights(model: torch.nn.Module, weights: str) -> None:
    path = existing_path(weights, "model.weights")
    own = model.state_dict(keep_vars=True)
    saved = _models_part(_state_dict(read_tensors(path), path), own, path)
    if _missing(saved, own) and (path / "config.json").is_file() and hasattr(model, "save_pretrained"):
        saved = _as_transformers_reads(model, path) or saved
    missing, extra = _missing(saved, own), [name for name in saved if name not in own]
    faults = [f"it lacks {_some_of(missing)}"] if missing else []
    if extra:
        faults.append(f"the model has no {_some_of(extra)}")
    faults += [f"the model ties {a!r} to {b!r}, and their values differ" for a, b in _untied(saved, own)][:1]
    if faults:
        hint = did_you_mean(extra[0], missing) if extra else ""
        if re.search(r"-\d+-of-\d+$", path.stem):
            hint = " It is one shard of several: name their folder."
        raise SetupError(f"{path} does not fit the model: {'; '.join(faults)}.{hint}")
    with as_setup_error(f"{path} does not fit the model"):
        model.load_state_dict(saved, strict=False)


def _as_transformers_reads(model: Any, folder: Path) -> Mapping[str, Any] | None:
    """`save_pretrained` stores some models under other names than theirs, and splits fused weights."""
    if not any(folder.glob("*.safetensors")):  # an old torch would unpickle any other file
        return None
    with as_setup_error(f"{folder} does not fit the model"):
        # It would round them to the config's dtype, which need not be the model's.
        widest = max((weight.dtype for weight in model.parameters()), key=lambda dtype: dtype.itemsize)
        loaded, report = type(model).from_pretrained(
            str(folder), config=copy.deepcopy(model.config), torch_dtype=widest, output_loading_info=True
        )
    return None if any(report.values()) else loaded.state_dict()


def _state_dict(content: Any, path: Path) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise SetupError(f"{path} holds a {type(content).__name__}, not a state dict.")
    return next((content[key] for key in CHECKPOINT_KEYS if isinstance(content.get(key), Mapping)), content)


def _missing(saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """safetensors keeps one name of a tied weight, and old checkpoints have no BatchNorm counters."""
    covered = {id(own[name]) for name in saved if name in own}
    return [name for name in own if id(own[name]) not in covered and "num_batches_tracked" not in name]


def _untied(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Pairs of names that the model ties and the file does not. One would silently replace the other."""
    first_names: dict[int, str] = {}
    for name in (name for name in saved if torch.is_tensor(own.get(name))):
        first = first_names.setdefault(id(own[name]), name)
        if first != name and digest(saved[first]) != digest(saved[name]):
            yield first, name


def _models_part(saved: Mapping[str, Any], own: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """The model may have been saved inside a wrapper, as DataParallel, torch.compile and Lightning do."""
    if not _missing(saved, own):
        return saved
    starts = [(name, dot.end()) for name in map(str, saved) for dot in re.finditer(r"^|\.", name)]
    prefixes = Counter(name[:start] for name, start in starts if name[start:] in own)
    parts = {
        prefix: {name[len(prefix) :]: value for name, value in saved.items() if str(name).startswith(prefix)}
        for prefix, _ in prefixes.most_common()
    }
    whole = [prefix for prefix, part in parts.items() if not _missing(part, own)]
    if len(whole) > 1:
        raise SetupError(
            f"{path} holds the model more than once, under {_some_of(whole)}. Save one by itself."
        )
    return parts[whole[0]] if whole else next(iter(parts.values()), saved)


def _some_of(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
