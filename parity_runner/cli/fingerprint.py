"""A digest of a job's config, code, data and environment, by which `resume` finds an unchanged job.

The files that a job imports are known only after it has run. `imported_files.py` covers those.
"""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..launch.questions import versions_in
from ..launch.server import warm_up
from ..sides.sides import interpreters_of
from ..worker.protocol.schema import Job, Model, Setup

_PACKAGE = Path(__file__).parent.parent


def fingerprint(job: Job) -> str | None:
    """None if some part cannot be read, so that such a job is never skipped."""
    models = [job.model] if job.reference.model is None else [job.model, job.reference.model]
    sides: list[Setup] = [job.reference] if job.load_trace else [job, job.reference]
    try:
        for interpreter in interpreters_of(job):
            warm_up(interpreter)  # so that two interpreters import torch together
        parts = [
            dataclasses.asdict(job),
            _own_code(),
            [_model_files(model) for model in models],
            [versions_in(interpreter) for interpreter in interpreters_of(job)],
            [_environment(side) for side in sides],
            _stamps(job.data.path),
            _stamps(job.load_trace),
        ]
    except Exception:  # a missing file or a broken interpreter, which the job itself will report
        return None
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


@functools.cache
def _own_code() -> str:
    return _contents(_PACKAGE.rglob("*.py"))


def _model_files(model: Model) -> list[Any]:
    is_code = model.path and model.source in ("file", "jax")
    # An ONNX file's weights may lie beside it.
    beside = sorted(Path(model.path).parent.glob("*data")) if model.path and model.source == "onnx" else []
    code = (
        _contents([Path(model.path or "")])
        if is_code
        else [_stamps(model.path), *map(_stamps, map(str, beside))]
    )
    lists_shards = model.weights and model.weights.lower().endswith(".json")
    weights = os.path.dirname(model.weights or "") if lists_shards else model.weights
    return [code, _stamps(weights), _stamps(model.name)]


def _environment(side: Setup) -> list[Any]:
    # A backend under development may read kernels that it never imports.
    backends = [_package_stamps(name) for name in side.imports]
    search_path = [side.env.get("PYTHONPATH", os.environ.get("PYTHONPATH")), os.getcwd()]
    return [_installed(side.python), search_path, backends]


def _installed(python: str | None) -> list[Any]:
    """Each package's version, from the name of its metadata folder, and where the editable ones lie."""
    if python is None:
        folders = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    else:
        folders = list(Path(python).parent.parent.glob("lib/python*/site-packages"))
    versions = sorted({record.name for folder in folders for record in folder.glob("*.dist-info")})
    return [versions, _contents(file for folder in folders for file in folder.glob("*.pth"))]


def _package_stamps(dotted_name: str) -> list[Any]:
    """The files of a top-level package, found without importing it."""
    top = dotted_name.partition(".")[0]
    if not top or top in ("torch", "torchvision"):  # thousands of files, and their versions are recorded
        return []
    spec = importlib.util.find_spec(top)
    if spec is None:
        return []
    return [_stamps(spec.origin), *map(_stamps, spec.submodule_search_locations or ())]


def _contents(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _stamps(path: str | None) -> list[tuple[str, int, int]]:
    """Each file's size and time, for files too large to hash. Empty for a name that is not a path."""
    if path is None or not Path(path).is_absolute():
        return []
    root = Path(path)
    # The second pattern goes through the links that often stand for an image folder's classes.
    files = sorted({root, *root.rglob("*"), *root.glob("*/*")})
    return [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.is_file() and file.suffix != ".pyc"
    ]
