"""How large a model and its step are, found without taking the memory for them."""

from __future__ import annotations

import contextlib
import resource
from dataclasses import replace
from typing import Any, Iterator

import torch

from ..base import compat, nest
from ..base.tensors import is_real
from ..models import Source, load_source
from ..protocol import footprint
from ..protocol.journal import Journal
from ..protocol.records import Size
from ..protocol.schema import Job, Model
from .placement import set_mode

_MOST_BYTES = 4 << 30  # for a rehearsal, whose model file may read a checkpoint all the same


def size_of(model: torch.nn.Module) -> Size:
    weights = [p for p in model.parameters() if p.is_floating_point() and not compat.inner_tensors(p)]
    counts = [p.numel() for p in weights]
    return Size(
        weights=sum(counts),
        trained=sum(p.numel() for p in weights if p.requires_grad),
        paged=sum(count for count, is_paged in zip(counts, footprint.is_worth_paging(counts)) if is_paged),
        largest=max(counts, default=0),
    )


def is_large_batch(batch: Any) -> bool:
    counts = (
        t.numel() * (1 if is_real(t) else footprint.VALUES_PER_TOKEN) for _, t in nest.tensors_in(batch)
    )
    return sum(counts) >= footprint.LARGE_BATCH


@contextlib.contextmanager
def announcing_large_model(journal: Journal) -> Iterator[None]:
    """Tell the driver as soon as the model that is being built has proved large."""
    weights = 0

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        nonlocal weights
        weights += parameter.numel() if type(parameter) is torch.nn.Parameter else 0
        if weights >= footprint.LARGE_MODEL and footprint.IS_LARGE not in journal.position:
            journal.write(**{footprint.IS_LARGE: True})

    with compat.on_each_new_parameter(count):
        yield


def rehearse(model: Model, job: Job) -> Size | None:
    """Build and run the model on the meta device. This caps the process's memory for good."""
    with contextlib.suppress(Exception), torch.device("meta"):
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        source = load_source(replace(model, weights=None, pretrained=False), job)
        size = size_of(source.model)
        if not (model.source == "hf" and model.pretrained):  # whose weights stay in their file
            size.built_bytes = sum(p.numel() * p.element_size() for p in source.model.parameters())
        _count_activations(source, job, size)
        return size
    return None


def _count_activations(source: Source, job: Job, size: Size) -> None:
    """Only the modules' outputs count: what an op keeps besides depends on its device's kernel."""
    outputs: dict[int, torch.Tensor] = {}
    saved: dict[int, torch.Tensor] = {}

    def note(tensor: torch.Tensor, among: dict[int, torch.Tensor]) -> torch.Tensor:
        base = compat.view_base(tensor)
        whole = tensor if base is None else base
        return among.setdefault(id(whole), whole)

    def note_outputs(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        for _, tensor in nest.tensors_in(output):
            if tensor.is_floating_point() and not isinstance(tensor, torch.nn.Parameter):
                note(tensor, outputs)

    # A model that reads a value stops there, and what came before still counts.
    noting_saved = torch.autograd.graph.saved_tensors_hooks(lambda t: note(t, saved), lambda t: t)
    with contextlib.suppress(Exception), noting_saved:
        set_mode(source.model, job.mode == "train")
        for module in source.model.modules():
            module.register_forward_hook(note_outputs)
        batch = source.make_batch()
        size.batch_size = batch.size
        args, kwargs = nest.mapped((batch.args, batch.kwargs), lambda name, tensor: tensor.to("meta"))
        source.model(*args, **kwargs)
    size.activations = sum(tensor.numel() for tensor in outputs.values())
    size.saved = sum(tensor.numel() for key, tensor in outputs.items() if key in saved)
