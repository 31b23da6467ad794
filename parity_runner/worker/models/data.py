"""Makes a step's batch: seeded random numbers, images, MNIST digits, or the tensors in a file."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any, Callable, Mapping

import torch

from ..base.tensors import dtype_name
from ..protocol.errors import SetupError
from ..protocol.schema import Model
from .images import read_image_folder, read_mnist
from .source import Batch, JobAtStep
from .tensor_files import existing_path, read_tensors

DEFAULT_BATCH_SIZE = 4
IGNORED_LABEL = -100  # cross-entropy's ignore_index
LABEL_NAMES = ("labels", "label", "targets", "target", "y", "Y")
IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MNIST_MEAN_STD = (0.1307,), (0.3081,)


@dataclass(frozen=True)
class Sample:
    """What a model with one float input expects of each sample."""

    shape: tuple[int, ...]
    classes: int | None = None  # None where the loss takes no labels
    mean_std: tuple[Any, Any] | None = None  # by channel; None takes ImageNet's for colour, else MNIST's


def batch_size_of(job: JobAtStep) -> int:
    return job.batch_size or DEFAULT_BATCH_SIZE


def rows_for(job: JobAtStep, available: int) -> list[int]:
    """Each step takes the next `batch_size` rows of a file, and starts over at its end."""
    size = job.batch_size or available
    return [((job.step - 1) * size + row) % available for row in range(size)]


def sample_shape(model: Model, job: JobAtStep, own: tuple[int, ...]) -> tuple[int, ...]:
    """The model's own shape, unless `model.input_shape` or `image_size` says otherwise."""
    shape = tuple(model.input_shape or own)
    if job.image_size and len(shape) >= 3:
        return (*shape[:-2], job.image_size, job.image_size)
    return shape


def sample_batch(sample: Sample, job: JobAtStep) -> Batch:
    source = job.data.source
    if source == "tensors":
        batch = tensors_batch(job, takes_labels=bool(sample.classes))
    elif source == "random":
        size = batch_size_of(job)
        batch = Batch((torch.randn(size, *sample.shape),), size=size)
    else:
        pixels, labels = read_pixels(sample.shape, job)
        # A folder's classes are not the model's, and any valid label exercises the same kernels.
        targets = labels % sample.classes if sample.classes and labels is not None else None
        batch = Batch((_normalised(pixels, sample),), targets=targets, size=len(pixels))
    if sample.classes:
        batch.targets = class_labels(batch.targets, (rows_of(batch),), sample.classes)
    return batch


def read_pixels(shape: tuple[int, ...], job: JobAtStep) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Real images with values from 0 to 1, and their labels where they have any."""
    source = job.data.source
    if source == "text":
        raise SetupError(
            "data=text needs a tokenizer: use model=hf, or a model file that defines tokenizer()."
        )
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise SetupError(
            f"data={source} gives images of 1 or 3 channels, but a sample for this model has the shape "
            f"{list(shape)}. Use data=random or data=tensors."
        )
    read = read_mnist if source == "mnist" else read_image_folder
    return read(existing_path(job.data.path, "data.path"), shape, batch_size_of(job))


def _normalised(pixels: torch.Tensor, sample: Sample) -> torch.Tensor:
    mean, std = sample.mean_std or (IMAGENET_MEAN_STD if sample.shape[0] == 3 else MNIST_MEAN_STD)
    return (pixels - pixels.new_tensor(mean).view(-1, 1, 1)) / pixels.new_tensor(std).view(-1, 1, 1)


def class_labels(given: torch.Tensor | None, shape: tuple[int, ...], classes: int) -> torch.Tensor:
    """The user's labels, checked here since a GPU answers a bad one by dying; or else random ones."""
    if given is None:
        return torch.randint(classes, shape, dtype=torch.int64)
    if given.is_floating_point() or tuple(given.shape) != shape:
        raise SetupError(
            f"The labels must be integers of shape {list(shape)}, "
            f"not {given.dtype} of shape {list(given.shape)}."
        )
    labels = given.long()
    counted = labels[labels != IGNORED_LABEL]
    if bool(((counted < 0) | (counted >= classes)).any()):
        raise SetupError(
            f"The labels run from {int(counted.min())} to {int(counted.max())}, "
            f"but the model's classes are 0 to {classes - 1}."
        )
    return labels


def rows_of(batch: Batch) -> int:
    return len([*batch.args, *batch.kwargs.values()][0])


def tensors_batch(job: JobAtStep, takes_labels: bool) -> Batch:
    """The file's tensors as arguments: all of each, or `batch_size` rows where that is set."""
    path = existing_path(job.data.path, "data.path")
    content = read_tensors(path)
    if not isinstance(content, Mapping):
        items = content if isinstance(content, (tuple, list)) else [content]
        content = {str(position): item for position, item in enumerate(items)}
    tensors = {name: _computable(value, f"{name!r} in {path}") for name, value in content.items()}

    size = job.batch_size
    rows = {name: len(tensor) for name, tensor in tensors.items() if tensor.dim()}
    if size:
        for name, count in rows.items():
            if count < size:
                raise SetupError(f"batch_size={size}, but {name!r} in {path} has only {count} rows.")
            tensors[name] = tensors[name][rows_for(job, count)]
    elif len(set(rows.values())) == 1:
        size = max(rows.values())

    label_name = next((name for name in LABEL_NAMES if takes_labels and name in tensors), None)
    labels = tensors.pop(label_name) if label_name else None
    if not any(tensor.dim() for tensor in tensors.values()):
        raise SetupError(f"{path} holds no input for the model.")
    return _as_arguments(tensors, labels, size)


def without_unused_labels(batch: Batch, function: Callable[..., Any]) -> Batch:
    """Drop a data file's labels from the arguments, if neither the loss nor `function` takes them."""
    try:
        taken = inspect.signature(function).parameters
    except ValueError:  # one of torch's builtins
        return batch
    kept = {name: value for name, value in batch.kwargs.items() if name in taken or name not in LABEL_NAMES}
    if len(kept) in (0, len(batch.kwargs)) or any(each.kind == each.VAR_KEYWORD for each in taken.values()):
        return batch
    return _as_arguments(kept, batch.targets, batch.size)


def _computable(value: Any, label: str) -> torch.Tensor:
    """The tensor in a dtype that torch has kernels for: float8 and wide unsigned integers are converted."""
    if not isinstance(value, torch.Tensor):
        raise SetupError(f"{label} is a {type(value).__name__}, not a tensor.")
    if dtype_name(value).startswith("float8"):
        return value.float()
    if dtype_name(value) not in ("uint16", "uint32", "uint64"):
        return value
    if bool((value.long() < 0).any()):
        raise SetupError(f"{label} has values that are too large for int64.")
    return value.long()


def _as_arguments(tensors: dict[str, torch.Tensor], labels: Any, size: int | None) -> Batch:
    if len(tensors) == 1 or all(re.fullmatch(r"(arr_)?\d+", str(name)) for name in tensors):
        in_order = sorted(tensors, key=lambda name: (len(str(name)), name))
        return Batch(tuple(tensors[name] for name in in_order), targets=labels, size=size)
    return Batch((), tensors, labels, size)
