"""Any constructor, by its dotted path."""

from __future__ import annotations

import importlib.util
from typing import Any

from ..base import compat
from ..protocol.error_hints import as_setup_error, require, unknown_choice
from ..protocol.errors import SetupError
from ..protocol.schema import Model
from .data import Sample, sample_batch, sample_shape
from .functions import as_module
from .source import Batch, JobAtStep, Source


def load(model: Model, job: JobAtStep) -> Source:
    imports: list[str] = []
    built, expression = _instantiate({"_target_": model._target_, **model.args}, imports)

    def make_batch() -> Batch:
        if not (model.input_shape or job.image_size or job.data.source == "tensors"):
            raise SetupError(
                f"{model._target_} does not say what input it takes. Give the shape of one sample, "
                "as in model.input_shape=[3,32,32], or use data=tensors."
            )
        return sample_batch(Sample(sample_shape(model, job, (3, 0, 0))), job)

    lines = [f"import {module}" for module in sorted(set(imports))]
    recipe = "\n".join([*lines, f"model = {expression}"])
    return Source(as_module(built), make_batch, recipe=recipe)


def _instantiate(value: Any, imports: list[str]) -> tuple[Any, str]:
    """The value with every nested `_target_` called, as Hydra does, and Python source that gives the same."""
    if isinstance(value, list):
        items = [_instantiate(item, imports) for item in value]
        return [item for item, _ in items], f"[{', '.join(text for _, text in items)}]"
    if not isinstance(value, dict):
        return value, repr(value)

    entries = {key: _instantiate(item, imports) for key, item in value.items() if key != "_target_"}
    if "_target_" not in value:
        source = ", ".join(f"{key!r}: {text}" for key, (_, text) in entries.items())
        return {key: item for key, (item, _) in entries.items()}, f"{{{source}}}"

    target = value["_target_"]
    constructor = locate(target, imports, "model")
    if compat.is_op(constructor) and not entries:  # it is the model, and builds none
        return constructor, target
    args, args_text = entries.pop("_args_", ([], ""))
    arguments = [f"*{args_text}"] if args else []
    arguments += [f"{key}={text}" for key, (_, text) in entries.items()]
    with as_setup_error(f"Cannot build {target}"):
        built = constructor(*args, **{key: item for key, (item, _) in entries.items()})
    return built, f"{target}({', '.join(arguments)})"


def locate(target: str, imports: list[str], key: str) -> Any:
    """The object at a dotted path. The modules that had to be imported are added to `imports`."""
    path, *attributes = target.split(".")
    found = require(path, f"{key}._target_={target}")
    imports.append(path)
    for attribute in attributes:
        parent, path = path, f"{path}.{attribute}"
        with as_setup_error(f"Cannot import {path}"):
            if hasattr(found, attribute):
                found = getattr(found, attribute)
            elif hasattr(found, "__path__") and importlib.util.find_spec(path):
                found = importlib.import_module(path)
                imports.append(path)
            else:
                public = [name for name in dir(found) if not name.startswith("_")]
                raise unknown_choice(f"name in {parent}:", attribute, public)
    return found
