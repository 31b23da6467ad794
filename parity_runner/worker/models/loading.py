"""From a job's `model` and `data` keys to a `Source`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..complaints import unknown_choice
from ..errors import SetupError
from . import from_builtin, from_file, from_hf, from_target, from_timm, from_torchvision
from .data import DATA_SOURCES
from .seeding import seed_everything
from .source import Batch, Source
from .weights import load_weights, names_a_file

# For each source: its loader, and the key without which it cannot tell which model is meant.
LOADERS = {
    "torchvision": (from_torchvision.load, "name"),
    "builtin": (from_builtin.load, "name"),
    "file": (from_file.load, "path"),
    "timm": (from_timm.load, "name"),
    "hf": (from_hf.load, "name"),
    "target": (from_target.load, "_target_"),
}


def load_source(model: dict[str, Any], job: dict[str, Any]) -> Source:
    """The model on the CPU, as its constructor left it. Its mode, dtype and device are the caller's job."""
    kind = model["source"]
    if kind not in LOADERS:
        raise unknown_choice("model.source", kind, LOADERS)
    if job["data"]["source"] not in DATA_SOURCES:
        raise unknown_choice("data.source", job["data"]["source"], DATA_SOURCES)
    load, key = LOADERS[kind]
    if not model[key]:
        raise SetupError(f"A model from the source {kind!r} needs model.{key}=...")

    seed_everything(job["seed"])
    source = load(model, job)
    weights = model["weights"]
    if weights and (kind != "torchvision" or names_a_file(weights)):
        load_weights(source.model, weights)

    def make_batch() -> Batch:
        # The batch must not depend on how many numbers this release's initialisers drew.
        seed_everything(job["seed"])
        return source.make_batch()

    return replace(source, make_batch=make_batch)
