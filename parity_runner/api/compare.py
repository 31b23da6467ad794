"""Comparing a live module with its own float64 copy, or with another implementation."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ..config.validate import ConfigError
from ..job import run_job
from ..views.files import write_report
from ..worker.base import compat
from ..worker.models import as_module
from ..worker.models.functions import FunctionModule
from ..worker.protocol.errors import SetupError
from ..worker.protocol.schema import Job, Model
from .live import arguments_of, callers_state_kept, own_setup, run_eagerly_once, source_of
from .local_worker import LocalWorker
from .options import job_from
from .report import Report
from .two_models import names_between


def compare(
    model: Callable[..., Any] | str | PathLike[str],
    inputs: Any,
    *,
    loss: Callable[[Any], torch.Tensor] | None = None,
    reference_model: Callable[..., Any] | None = None,
    output_dir: str | PathLike[str] | None = None,
    **keys: Any,
) -> Report:
    """Run one batch through copies of `model`, a module or a function, and judge each layer.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. `keys` are the config's keys, with
    dicts for its sections: `dtype="bfloat16", reference={"device": "cuda"}`. `device`, `dtype` and `mode`
    default to the model's own; for one that mixes dtypes, that is `as_built`.
    With `output_dir`, the tables, pages and reproducers are written there.
    `model` may also be the path of an ONNX file or of an engine's arrays, to hold against `reference_model`.
    Raises ValueError for a bad argument; all that goes wrong later is in the verdict.
    """
    folder = None if output_dir is None else Path(output_dir)
    if isinstance(model, str | PathLike):
        return _compare_file(Path(model), inputs, reference_model, folder, keys)
    model = _owner_of_forward(model)
    try:
        module = as_module(model)
        other = None if reference_model is None else as_module(_owner_of_forward(reference_model))
    except SetupError as error:
        raise ConfigError(str(error)) from None
    job = job_from(
        {**own_setup(module, arguments_of(inputs)), **keys}, compat.name_of(model), other is not None
    )
    if other is not None and job.reference.model:
        job.reference.model.rename = names_between(module, other, loss, job.reference.model.rename)

    def live(wanted: Model) -> LocalWorker:
        chosen = other if other is not None and wanted is job.reference.model else module
        if isinstance(chosen, FunctionModule) and {job.execution, job.reference.execution} != {"eager"}:
            run_eagerly_once(chosen, inputs)
        has_own_mode = (
            "mode" not in keys
            and job.generate.tokens is None
            and not (isinstance(chosen, FunctionModule) or isinstance(module, FunctionModule))
        )
        return LocalWorker(replace(source_of(chosen, arguments_of(inputs), loss), keeps_mode=has_own_mode))

    return _report_of(job, folder, live)


def _compare_file(
    path: Path, inputs: Any, original: Any, folder: Path | None, keys: dict[str, Any]
) -> Report:
    if original is None:
        raise ConfigError(f"To check {path}, give the torch original as reference_model.")
    try:
        module = as_module(_owner_of_forward(original))
    except SetupError as error:
        raise ConfigError(str(error)) from None
    port = Model(source="onnx" if path.suffix.lower() == ".onnx" else "arrays", path=str(path))
    job = job_from({"mode": "eval", **keys}, port, True)

    def live(wanted: Model) -> LocalWorker:
        model = module if wanted.source == "live" else torch.nn.Identity()  # a port brings its own
        return LocalWorker(source_of(model, arguments_of(inputs), None))

    return _report_of(job, folder, live)


def _report_of(job: Job, folder: Path | None, live: Callable[[Model], LocalWorker]) -> Report:
    with callers_state_kept():
        tables = run_job(job, folder, live=live)
    if folder:
        write_report(tables, folder)
    return Report(tables, folder)


def _owner_of_forward(model: Any) -> Any:
    owner = getattr(model, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) and model.__name__ == "forward" else model


def assert_parity(model: Callable[..., Any] | str | PathLike[str], inputs: Any, **arguments: Any) -> Report:
    """As `compare`, but raises AssertionError with the summary unless the verdict passes."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    report = compare(model, inputs, **arguments)
    if not report.passed:
        raise AssertionError(repr(report))
    return report
