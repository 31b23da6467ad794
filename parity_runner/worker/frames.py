"""Finding the user's code on the stack and in tracebacks."""

from __future__ import annotations

import os
import sys
import traceback
from types import FrameType

import torch

_OURS = os.path.dirname(os.path.abspath(__file__)) + os.sep
_OUR_MODELS = os.path.join(_OURS, "models", "builtin")
_TORCH = os.path.dirname(os.path.abspath(torch.__file__)) + os.sep
_TORCH_LAYERS = os.path.join(_TORCH, "nn", "modules") + os.sep


def _is_ours(path: str) -> bool:
    return path.startswith(_OURS) and not path.startswith(_OUR_MODELS)


def source_line() -> str | None:
    """The innermost line of model code that is running: the user's if there is one, else torch.nn's."""
    frame: FrameType | None = sys._getframe(1)
    layer_line = None
    while frame is not None and frame.f_code.co_name != "run_step":
        path = frame.f_code.co_filename
        if path.startswith(_TORCH_LAYERS) and frame.f_code.co_name == "forward":
            layer_line = layer_line or f"{path}:{frame.f_lineno}"
        elif not _is_ours(path) and not path.startswith(_TORCH) and not path.startswith("<frozen"):
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return layer_line


def describe_error(error: BaseException) -> str:
    """The error, under the frames of its traceback that are the user's."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not _is_ours(f.filename) and not f.filename.startswith(_TORCH)]
    return "".join(traceback.format_list(theirs[-4:])) + f"{type(error).__name__}: {str(error).strip()}"
