"""What every kind of model offers to the rest of the worker."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Callable

import torch

from ..protocol.keys import Key
from ..protocol.schema import Job


@dataclass
class JobAtStep(Job):
    """A loader's own copy of the job, in which it finds the step whose batch is wanted."""

    step: int = 1


@dataclass
class Batch:
    """CPU tensors and plain values, nested in tuples, lists and dicts."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    targets: Any = None
    size: int | None = None  # None where the model's own inputs() decides


@dataclass
class SeenStep:
    """What a program did in the user's own loop. It is checked as it is, with no weight varied."""

    results: dict[Key, torch.Tensor]
    drew_alike: Callable[[Any], bool]  # whether a copy's last pass drew the loop's random numbers
    rewind: Callable[[], None]  # what the copies share with the loop, before each pass
    is_compared: bool = False  # its results were compared with a copy's
    is_unmatched: bool = False  # the copy drew other numbers, though we had switched none off


@dataclass
class Source:
    model: torch.nn.Module
    make_batch: Callable[..., Batch]  # it may be given the step, counted from 1
    # From the output and the targets. None asks for a random projection of every output.
    loss: Callable[[Any, Any], torch.Tensor] | None = None
    # Lines of Python that set `model` in a fresh interpreter, for reproducers. Weights are loaded later.
    recipe: str | None = None
    make_optimizer: Callable[..., Any] | None = None  # a model file's: see `build_optimizer`
    parallelize: Callable[[Any], Any] | None = None  # a model file's own
    seen: SeenStep | None = None
    has_backward: bool = True  # or else it is known to have no gradient, and none is missed
    keeps_mode: bool = False  # it stays in train or eval, as a live reference does by default
    drawn: dict[int, bool | None] = field(default_factory=dict)  # by each tensor's id: see `drawn.py`
    # From a side's dtype: the parameters and buffers that are not cast to it, with the dtypes that they keep.
    kept_wide: Callable[[str], dict[str, str]] = field(default=lambda dtype: {})


def copied_source(module: ModuleType) -> str:
    """A module's text for a reproducer, without its `__future__` import, which would come too late there."""
    return inspect.getsource(module).replace("from __future__ import annotations\n", "")


def ignoring_targets(loss: Callable[[Any], torch.Tensor]) -> Callable[[Any, Any], torch.Tensor]:
    def with_targets(output: Any, targets: Any) -> torch.Tensor:
        return loss(output)

    return functools.update_wrapper(with_targets, loss, assigned=(), updated=())  # for its source line
