"""Giving the reference the candidate's epsilons and thresholds. Float64's would be another function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from types import ModuleType
from typing import Any, Callable, Iterator, Sequence
from unittest.mock import patch

import torch
from torch.nn import functional

from ..base import compat
from ..base.patching import wrapping
from .observer import Observer

_ROUNDS_ITS_THRESHOLD = {
    *("gt", "ge", "lt", "le", "eq", "ne", "clamp", "clamp_min", "clamp_max"),
    *("softshrink", "hardshrink", "softshrink_backward", "hardshrink_backward"),
}
_THRESHOLD_IN_FLOAT32 = {"hardtanh", "hardtanh_backward", "threshold", "threshold_backward"}


def with_candidates_thresholds(family: str, args: Sequence[Any], dtype: str) -> Sequence[Any]:
    """Round the 0.3 of `x > 0.3` to the candidate's dtype, as an element may equal the rounded number."""
    if family in _THRESHOLD_IN_FLOAT32:
        dtype = "float64" if dtype == "float64" else "float32"
    elif family not in _ROUNDS_ITS_THRESHOLD:
        return args
    if not isinstance(args[0], torch.Tensor) or args[0].dtype != torch.float64:
        return args
    return [float(torch.tensor(a, dtype=getattr(torch, dtype))) if type(a) is float else a for a in args]


_LOBPCG_IN_FLOAT32 = 1.2e-7**0.5  # its default tolerance
_finfo = torch.finfo
# The last of these turns the dtype that is asked for into the one to answer with.
_substitutes: list[Callable[[str], str]] = []


class _ObservedFinfo(type):
    """The metaclass of our `torch.finfo`. Code that imports that during a pass can go on using it."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _finfo)

    def __eq__(cls, other: object) -> bool:
        """If a pass imports Dynamo, its sets of constant types hold ours, and must still find torch's."""
        return other is _finfo or isinstance(other, _ObservedFinfo)

    def __hash__(cls) -> int:
        return hash(_finfo)

    def __call__(cls, dtype: Any = None) -> Any:
        name = str(dtype or torch.get_default_dtype()).split(".")[-1]
        if _substitutes and not compat.asks_for_an_element_size(sys._getframe(1)):
            name = _substitutes[-1](name)
        return _finfo(getattr(torch, name, dtype))


@contextlib.contextmanager
def substituting_finfo(substitute: Callable[[str], str]) -> Iterator[None]:
    ours = _ObservedFinfo("finfo", (), {})
    with contextlib.ExitStack() as undo:
        _substitutes.append(substitute)
        undo.callback(_substitutes.pop)
        # A notebook may import it at any time.
        for module in filter(_has_finfo, {torch, sys.modules["__main__"], *_importers(len(sys.modules))}):
            undo.enter_context(patch.object(module, "finfo", ours))
        yield


@functools.lru_cache(maxsize=1)
def _importers(module_count: int) -> list[Any]:
    """The modules that imported `finfo` by name. The search is made again once there are more modules."""
    modules = list(sys.modules.items())
    return [module for name, module in modules if _has_finfo(module) and not name.startswith("torch.")]


def _has_finfo(module: Any) -> bool:
    # A lazy module has a class of its own, and would load if we looked into it.
    found = vars(module).get("finfo") if type(module) is ModuleType or module is torch else None
    return found is _finfo or isinstance(found, _ObservedFinfo)


@contextlib.contextmanager
def shared_epsilons(observer: Observer, candidate_dtype: str | None) -> Iterator[None]:
    """Note the dtypes whose `finfo` a call asks for. Given `candidate_dtype`, give the candidate's values."""
    norms = {} if candidate_dtype in (None, "float64") else {"rms_norm": _rms_norm_as_float32}
    solvers, lobpcg = compat.lobpcg_site()

    def as_candidate(name: str) -> str:
        if observer.current:
            observer.current.epsilons.append(name)
            if candidate_dtype and name == "float64":
                return observer.listener.epsilon_dtype(observer.current) or candidate_dtype
        return name

    solving = wrapping(solvers, {lobpcg: _lobpcg_as_candidate})
    with substituting_finfo(as_candidate), wrapping(functional, norms), solving:
        yield


def _lobpcg_as_candidate(lobpcg: Any, *args: Any, **kwargs: Any) -> Any:
    """By default it stops at a tolerance that follows its matrix's dtype."""
    given = inspect.signature(lobpcg).bind(*args, **kwargs).arguments
    if (
        given.get("tol") is None
        and given["A"].is_floating_point()
        and torch.finfo(given["A"].dtype).bits < 64
    ):
        given["tol"] = _LOBPCG_IN_FLOAT32
    return lobpcg(**given)


def _rms_norm_as_float32(
    rms_norm: Any, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    return rms_norm(input, normalized_shape, weight, _finfo(torch.float32).eps if eps is None else eps)
