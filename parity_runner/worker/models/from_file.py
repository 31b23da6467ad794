"""The user's own model, from a Python file with build(), inputs() and perhaps loss() and others."""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import sys
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Mapping

import torch

from ..protocol.error_hints import as_setup_error, did_you_mean
from ..protocol.errors import SetupError
from ..protocol.schema import Model
from . import closure
from .data import DEFAULT_BATCH_SIZE, Sample, sample_batch, sample_shape, tensors_batch
from .functions import as_module, guarded_loss
from .seeding import seed_everything
from .source import Batch, JobAtStep, Source, copied_source, ignoring_targets
from .tensor_files import existing_path
from .text import tokenized_prompts

RECIPE = """\
import importlib.machinery
import sys
import types

sys.path.insert(0, {folder!r})
model_file = sys.modules["model_file"] = types.ModuleType("model_file")
model_file.__file__ = {path!r}
importlib.machinery.SourceFileLoader("model_file", model_file.__file__).exec_module(model_file)
model = model_file.build(**{args!r})"""

_model_folders: set[Path] = set()


def load(model: Model, job: JobAtStep) -> Source:
    path = existing_path(model.path, "model.path")
    file, built = _import_file(path), built_by(path, model.args, job.seed)
    if built is None:
        raise SetupError(f"build() in {path} returned None. It must return a module or a function.")

    loss = _function(file, "loss") if hasattr(file, "loss") else None
    takes_labels = loss is not None and _required_arguments(loss) > 1
    module = as_module(built)
    return Source(
        model=module,
        make_batch=lambda: _batch(file, module, model, job, takes_labels),
        loss=loss if loss is None or takes_labels else ignoring_targets(loss),
        recipe=RECIPE.format(folder=str(path.parent), path=str(path), args=model.args)
        + _closure_recipe(module, built),
        make_optimizer=lambda spread, args: _call(
            file, "optimizer", (module if spread is None else spread,), args
        ),
        parallelize=_function(file, "parallelize") if hasattr(file, "parallelize") else None,
    )


def built_by(path: Path, args: Mapping[str, Any], seed: int) -> Any:
    file = _import_file(path)
    seed_everything(seed)  # whether or not the import ran just now, and whatever it drew
    return _call(file, "build", (), args)


def with_weights_of_loss(source: Source) -> Source:
    """Add the weights of a model file's loss. It may rename weights, so load any checkpoint first."""
    if source.loss is None:
        return source
    model, loss = closure.with_weights_of(source.loss, source.model)
    recipe = source.recipe
    if model is not source.model:
        recipe = f"""{recipe}
{copied_source(closure)}
model = model if isinstance(model, torch.nn.Module) else Closure(getattr(model, "apply", model))
model = with_weights_of(model_file.loss, model)[0]"""
    return replace(source, model=model, loss=guarded_loss(loss, model), recipe=recipe)


def _closure_recipe(module: torch.nn.Module, built: Any) -> str:
    if module is built or not [*module.children(), *closure.state_in(module)]:
        return ""
    return f"\n{copied_source(closure)}\nmodel = Closure(model).adopting()"


def takes_batch_size(path: str) -> bool:
    inputs = _function(_import_file(existing_path(path, "model.path")), "inputs")
    return "batch_size" in inspect.signature(inputs).parameters


def _call(file: ModuleType, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Call one of the file's functions. An error in it is reported with its line there."""
    with as_setup_error(f"{name}() of {Path(str(file.__file__)).name} failed", file.__file__):
        return _function(file, name)(*args, **kwargs)


def _import_file(path: Path) -> ModuleType:
    with as_setup_error(f"Cannot load the model file {path.name}", str(path)):
        text = path.read_bytes()
        # Named by place and content: files often register kernels, which must happen once.
        name = "model_file_" + hashlib.sha256(bytes(path) + text).hexdigest()[:12]
        if name in sys.modules:
            return sys.modules[name]
        _make_importable(path.parent)
        spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
        assert spec is not None
        # TorchScript and dataclasses look a class's module up by name.
        file = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Not through the loader, which would leave a __pycache__ in the user's folder.
            exec(compile(text, str(path), "exec", dont_inherit=True), vars(file))
        except BaseException:
            del sys.modules[name]
            raise
        return file


def _make_importable(folder: Path) -> None:
    """Puts the folder first, and forgets an earlier model file's neighbours that have namesakes in it."""
    for earlier in _model_folders - {folder}:
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            origin = str(getattr(module, "__dict__", {}).get("__file__"))
            is_neighbour = origin.startswith(str(earlier / top))
            if is_neighbour and ((folder / f"{top}.py").exists() or (folder / top).is_dir()):
                del sys.modules[name]
    _model_folders.add(folder)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def _function(file: ModuleType, name: str) -> Callable[..., Any]:
    function = getattr(file, name, None)
    if not callable(function):
        functions = [other for other, value in vars(file).items() if inspect.isfunction(value)]
        raise SetupError(f"{file.__file__} must define a function {name}().{did_you_mean(name, functions)}")
    return function


def _required_arguments(function: Callable[..., Any]) -> int:
    signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    return sum(
        parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        for parameter in signature.parameters.values()
    )


def _batch(file: ModuleType, net: torch.nn.Module, model: Model, job: JobAtStep, takes_labels: bool) -> Batch:
    source = job.data.source
    if source == "tensors":
        batch = tensors_batch(job, takes_labels)
    elif source == "text":
        inputs = tokenized_prompts(_call(file, "tokenizer", (), {}), net, job)
        batch = Batch((), inputs, size=len(inputs["input_ids"]))
    elif model.input_shape:
        batch = sample_batch(Sample(sample_shape(model, job, ())), job)
    elif source == "random":
        batch = _own_batch(file, job.batch_size, job.step)
    else:
        own = _own_batch(file, None, job.step)
        if own.kwargs or len(own.args) != 1 or not isinstance(own.args[0], torch.Tensor):
            raise SetupError(f"data={source} needs a model of one input, but inputs() gives it others.")
        batch = sample_batch(Sample(sample_shape(model, job, tuple(own.args[0].shape[1:]))), job)
    if takes_labels and batch.targets is None:
        raise SetupError(
            f"loss() in {file.__file__} takes labels, which only data=tensors with a tensor named "
            "'labels' supplies. Otherwise define loss(output)."
        )
    return batch


def _own_batch(file: ModuleType, size: int | None, step: int) -> Batch:
    taken = inspect.signature(_function(file, "inputs")).parameters
    parameter = taken.get("batch_size")
    if parameter is None and size is not None:
        raise SetupError(
            f"batch_size={size} cannot be applied: inputs() in {file.__file__} takes no batch_size. "
            "Leave batch_size out, or define inputs(batch_size)."
        )
    if parameter is not None and size is None:
        size = parameter.default if isinstance(parameter.default, int) else DEFAULT_BATCH_SIZE
    offered = {"batch_size": size, "step": step}
    arguments = _call(file, "inputs", (), {name: value for name, value in offered.items() if name in taken})

    if isinstance(arguments, Mapping):
        return Batch((), dict(arguments), size=size)
    if isinstance(arguments, (tuple, list)):
        return Batch(tuple(arguments), size=size)
    if isinstance(arguments, torch.Tensor):
        return Batch((arguments,), size=size)
    raise SetupError(
        f"inputs() in {file.__file__} must return a tuple or a dict of arguments, "
        f"not {type(arguments).__name__}."
    )
