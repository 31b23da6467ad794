"""`assert_kernel`: the sweep of `experiment=kernel`, for a function or module in the caller's process."""

import itertools
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from ..config.axes import combinations
from ..config.catalog import PRESETS
from ..config.validate import ConfigError
from ..tables.blind_samples import excusing_blind_samples
from ..tables.store import concat
from ..views.breaking import what_breaks_it
from ..views.files import write_report
from ..views.run import runs_of
from ..views.sweep import Sweep
from ..worker.models.data import DEFAULT_BATCH_SIZE
from ..worker.protocol.layout_names import for_each, is_for_each
from ..worker.step.layouts import ranks_of_inputs
from .compare import compare
from .live import arguments_of, callers_state_kept
from .report import Report


def assert_kernel(
    model: Callable[..., Any], inputs: Any, *, output_dir: str | PathLike[str] | None = None, **arguments: Any
) -> Report:
    """As `assert_parity`, over small and large values, strides, batch sizes, dtypes and a second call.

    Batch sizes are tried only if `inputs` is a function that makes the inputs for one.
    `dtype`, `input_scale`, `input_layout`, `gradient_layout`, `batch_size` and `check_overwrites` each take
    a value, or a list to try.
    Raises AssertionError with a sentence on what breaks the model.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    axes: Any = OmegaConf.to_container(OmegaConf.load(PRESETS / "experiment" / "kernel.yaml"))
    one_at_a_time, folder = axes.pop("one_at_a_time"), None if output_dir is None else Path(output_dir)
    arguments = {key: axes.pop(key) for key in list(axes) if not isinstance(axes[key], list)} | arguments
    if not arguments.get("backward", True):
        del axes["gradient_layout"][1:]
    if "batch_size" in arguments and not callable(inputs):
        raise ConfigError(
            "batch_size needs a function as inputs, such as lambda size: torch.randn(size, 64)."
        )
    axes["batch_size"] = [DEFAULT_BATCH_SIZE, *axes["batch_size"][1:]] if callable(inputs) else [None]
    for key in axes.keys() & arguments.keys():
        given = arguments.pop(key)
        axes[key] = list(given) if isinstance(given, list | tuple | range) else [given]
        if not axes[key]:
            raise ConfigError(f"{key} has no values.")

    def batch_of(size: int | None) -> Any:
        with callers_state_kept():
            torch.manual_seed(arguments.get("seed", 0))
            return inputs(size) if callable(inputs) else inputs

    ranks = ranks_of_inputs(*arguments_of(batch_of(axes["batch_size"][0])))
    layouts = [for_each(each, ranks) if is_for_each(str(each)) else [each] for each in axes["input_layout"]]
    axes["input_layout"] = list(dict.fromkeys(itertools.chain(*layouts)))

    parts = []
    for number, values in enumerate(combinations(axes, one_at_a_time)):
        keys = dict(zip(axes, values, strict=True))
        overrides = [f"{key}={_as_typed(value)}" for key, value in keys.items()]
        size = keys.pop("batch_size")
        report = compare(
            model, batch_of(size), output_dir=folder and folder / str(number), **arguments, **keys
        )
        parts.append(report._tables.with_run_columns(overrides=overrides, batch_size=size))

    tables = excusing_blind_samples(concat(parts))
    if folder:
        write_report(tables, folder)
    report = Report(tables, folder)
    if not report.passed:
        raise AssertionError(f"{what_breaks_it(Sweep(runs_of(tables)))}\n\n{report!r}".strip())
    return report


def _as_typed(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removeprefix("torch.")
