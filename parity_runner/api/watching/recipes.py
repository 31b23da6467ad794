"""Pickles a model or an optimizer's class for a reproducer, since a watched loop has no model file.

cloudpickle stores the classes that the user's script defines by value.
"""

import contextlib
import os
import pickle
import sys
import types
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch

from ...worker.base import compat, nest
from ...worker.protocol.errors import SetupError
from .. import random_state
from ..copying import model_copy
from . import holders
from . import program as programs

_RECIPE = """sys.path += {folders!r}
pickled = os.path.join(os.path.dirname(os.path.abspath(__file__)), {file!r})
{name} = torch.load(pickled, weights_only=False)"""


def recipe_of_program(program: torch.nn.Module, output_dir: Path) -> str | None:
    """Pickle the program with the code that runs it, so that its reproducer needs no parity_runner."""
    with contextlib.ExitStack() as stack, contextlib.suppress(SetupError):  # the job will say why not
        duplicate = model_copy(program)
        # Trainers wrap a model's `forward` for autocast, in ways that cannot be pickled.
        for layer in duplicate.children():
            if isinstance(vars(layer).get("forward"), types.MethodType):
                del layer.forward
        for module in (holders, nest, programs, random_state):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return recipe_for("model", duplicate, output_dir)
    return None


def recipe_for(name: str, value: Any, output_dir: Path) -> str | None:
    """Lines that set `name` in a reproducer. None if the value cannot be pickled."""
    path = output_dir / "reproducers" / f"{name}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # torch's wrapper of `step` refers to the global hooks, and pickling ours would pull in the watch.
        with patch.dict(compat.global_step_pre_hooks(), clear=True):
            torch.save(value, path, pickle_module=cloudpickle)
    except (pickle.PicklingError, TypeError, RuntimeError, AttributeError):
        return None
    folders = [
        os.path.abspath(entry) for entry in sys.path if not entry.startswith((sys.prefix, sys.base_prefix))
    ]
    return _RECIPE.format(folders=folders, file=path.name, name=name)


def drop_unused_pickles(output_dir: Path) -> None:
    folder = output_dir / "reproducers"
    scripts = "".join(script.read_text(encoding="utf-8") for script in folder.glob("*.py"))
    for path in folder.glob("*.pt"):
        if repr(path.name) not in scripts:
            path.unlink()
    for empty in (folder, output_dir):
        if empty.is_dir() and not any(empty.iterdir()):
            empty.rmdir()
