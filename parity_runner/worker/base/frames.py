"""Finding the user's code on the stack and in tracebacks."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import sys
import traceback
from types import CodeType, FrameType, ModuleType
from typing import Any, ContextManager

import numpy as np
import torch

from ..protocol.errors import without_the_middle
from .patching import wrapping

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_OUR_API = os.path.join(os.path.dirname(os.path.dirname(_OURS)), "api", "watching") + os.sep
_OUR_MODELS = os.path.join(_OURS, "models", "small_nets")
_TORCH = os.path.dirname(os.path.abspath(torch.__file__)) + os.sep
# The frames above these are our caller's.
_MODEL_ENTRIES = ("run_step", "run_forward", "_call_again", "load_source")

# These only keep books. They never call the model, and reach its device only through other files.
_BOOKKEEPING = {
    os.path.join(_OURS, folder, f"{name}.py")
    for folder, names in {
        "base": ("statistics", "recording", "shorthand", "frames"),
        "experiments": ("recurrence",),
        "observe": ("results", "outputs", "graph", "calls"),
        "passes": (
            "pair",
            "replay_rows",
            "replayer",
            "recorder",
            "ledger",
            "non_finite",
            "end_to_end",
            "shared_draws",
            "own_step",
        ),
        "protocol": ("journal",),
        "training": ("allowance", "clipping", "recorded_update", "update_script"),
    }.items()
    for name in names
}
_SLIPS = (KeyError, AttributeError, NameError, AssertionError)  # no kernel raises these
_LIBRARIES = (_TORCH, os.path.dirname(np.__file__) + os.sep, "<")
_LIST_OF_KERNELS = re.compile(r"This could be because the operator doesn't exist")  # a hundred lines follow

_built_at: dict[int, str | None] = {}


def _is_ours(path: str) -> bool:
    return path.startswith((_OURS, _OUR_API)) and not path.startswith(_OUR_MODELS)


def is_called_by_us() -> bool:
    """Whether the function that asks was called by our code, and not by the model's."""
    return _is_ours(sys._getframe(2).f_code.co_filename)


def is_called_by(module: ModuleType) -> bool:
    """Whether any of that module's code is on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != module.__file__:
        frame = frame.f_back
    return frame is not None


def _is_library(path: str) -> bool:
    return _is_ours(path) or path.startswith((_TORCH, "<frozen")) or path == contextlib.__file__


def _only_passes_on(code: CodeType) -> bool:
    """Whether it looks like a decorator's wrapper: a closure or `__call__` that takes any arguments."""
    takes_anything = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
    is_wrapper = code.co_name == "__call__" or (code.co_freevars not in ((), ("__class__",)))
    return bool(takes_anything) and is_wrapper


def source_line() -> str | None:
    """The innermost line of the model's own code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in _MODEL_ENTRIES and _is_ours(frame.f_code.co_filename):
            break
        if not _is_library(frame.f_code.co_filename) and not _only_passes_on(frame.f_code):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def home_of(module: torch.nn.Module, function: Any) -> str | None:
    """A source line for a module that only torch's containers call: `function`, or the line that built it."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or _is_ours(code.co_filename) or _only_passes_on(code):
        return _built_at.get(id(module))
    return (_built_at.get(id(module)) if _is_library(code.co_filename) else None) or first_line_of(code)


def definition_of(function: Any) -> str | None:
    """The line at which a module's own code begins, unless that is torch's or ours."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (
        None
        if code is None or _is_library(code.co_filename) or _only_passes_on(code)
        else first_line_of(code)
    )


def first_line_of(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"


def noting_construction() -> ContextManager[None]:
    """Remember the source line that builds each module, for `home_of`."""

    def noted(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        _built_at[id(module)] = source_line()
        original(module, *args, **kwargs)

    return wrapping(torch.nn.Module, {"__init__": noted})


def is_our_failure(error: BaseException) -> bool:
    """Whether parity_runner raised, and not the model. Their frames alternate, so the innermost decides."""
    paths = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    if paths and _is_ours(paths[-1]) and isinstance(error, _SLIPS):
        return True
    return next((path for path in reversed(paths) if not path.startswith(_LIBRARIES)), None) in _BOOKKEEPING


def describe_error(error: BaseException) -> str:
    """The error, under the frames of its traceback that are the user's."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not _is_ours(f.filename) and not f.filename.startswith(_TORCH)]
    message = without_the_middle(_LIST_OF_KERNELS.split(str(error))[0].strip())
    return "".join(traceback.format_list(theirs[-4:])) + f"{type(error).__name__}: {message}"
