"""The experiments that the reference does alone, by the names under which the judge asks for them."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Callable, Optional, Sequence

from ..passes.single_call import SingleCall
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment

# Gives a result for each of the request's targets, or None for one that it could not measure.
Procedure = Callable[[SingleCall, RunExperiment], Sequence[Optional[Figures]]]

_PROCEDURES: dict[tuple[str, bool], Procedure] = {}


def experiment(*names: str, unanchored: bool = False) -> Callable[[Procedure], Procedure]:
    """Registers a function in any file of this folder. An `unanchored` one runs on the whole step."""

    def register(procedure: Procedure) -> Procedure:
        _PROCEDURES.update({(name, unanchored): procedure for name in names})
        return procedure

    return register


def find(name: str, unanchored: bool) -> Procedure | None:
    """The experiment of that name. None if it has no unanchored form and that was asked for."""
    _import_all()
    return _PROCEDURES.get((name, True)) if unanchored else _PROCEDURES[name, False]


@functools.lru_cache(maxsize=None)
def _import_all() -> None:
    folder = importlib.import_module(".", __package__)
    for module in pkgutil.iter_modules(folder.__path__):
        importlib.import_module(f".{module.name}", __package__)
