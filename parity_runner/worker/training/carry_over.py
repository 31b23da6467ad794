"""From one step to the next: the state that the candidate leaves becomes every side's start."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Iterator

import torch

from ..base.recording import Recording, Writer
from ..base.tensors import dtype_name, is_real, on_cpu, overwrite
from ..passes.replayer import Replayer
from ..protocol import thresholds, trace
from ..protocol.formats import FORMATS, Precision, narrowest
from ..protocol.keys import LOSS, Key, Role
from ..step import workload
from ..step.batches import scaled_batch, store_batch
from ..step.failure import failure_of
from ..step.placed_model import PlacedModel
from ..step.step import Stepper
from .trainer import Trainer
from .update_record import record_update

_ATTRIBUTE: Role = "attribute"  # a tensor that a module keeps as neither a parameter nor a buffer


def finish_step(placed: PlacedModel, trainer: Trainer | None, folder: str) -> None:
    """On the candidate: make the update, store the new state, and restore the weights for the experiments."""
    with Writer(os.path.join(folder, trace.UPDATE), placed.job.max_trace_gb) as writer:
        try:
            if trainer:
                record_update(trainer, writer, placed.device)
            for name, tensor in workload.state_of(placed.model).items():
                if workload.state_key(name) not in writer:
                    writer.add(
                        workload.state_key(name), tensor, is_parameter=isinstance(tensor, torch.nn.Parameter)
                    )
            dtype = narrowest(placed.dtype, placed.setup.autocast or placed.dtype)
            for key, tensor in _attributes(placed):
                writer.add(key, tensor, computed_in=dtype)
            placed.keep_for_next_step()
        finally:
            placed.restore_parameters()


def follow_step(stepper: Stepper) -> None:
    """On any other side: run the step once more, for the attributes that it leaves in its modules."""
    if stepper.followed:
        replayer = Replayer(stepper.followed, lambda pair: None)
        replayer.wants_results = False
        observer = stepper.observer(replayer, stepper.placed.layer_units())
        failure = failure_of(stepper, lambda: stepper.run_step(observer, with_state=False))
    if not stepper.followed or failure:
        failure_of(stepper, lambda: stepper.run_step(None, with_state=False))
    stepper.placed.keep_for_next_step()


def prepare_next(placed: PlacedModel, earlier: str, folder: str) -> None:
    """Write the next step's workload into the trace `folder`, from what the trace `earlier` left."""
    header = Recording(os.path.join(earlier, trace.WORKLOAD)).workload_header
    left = Recording(os.path.join(earlier, trace.UPDATE))
    with Writer(os.path.join(folder, trace.WORKLOAD)) as writer:
        writer.note(**vars(replace(header, step=header.step + 1)))
        for key, entry in left.entries.items():
            if key.role in ("state", _ATTRIBUTE):
                details = {name: entry[name] for name in ("is_parameter", "computed_in") if name in entry}
                writer.add(key, left[key], **details)
        store_batch(
            scaled_batch(placed.source, header.step + 1, placed.job.input_scale), header.dtypes, writer
        )


def go_on(placed: PlacedModel, folder: str, is_candidate: bool) -> None:
    stored = Recording(os.path.join(folder, trace.WORKLOAD))
    placed.resume()
    for name, parts in placed.shared_state().items():
        values = stored.get(workload.state_key(name))
        if values is not None:
            workload.load_into(name, parts, values)
    if not is_candidate and placed.job.has_optimizer:
        # Bump each weight's version counter as an update would, since a cache in the model may check it.
        with torch.no_grad():
            for parameter in filter(is_real, placed.model.parameters()):
                parameter.copy_(parameter.data)
    for key, own in _attributes(placed):
        if key in stored.entries and _differ_by_round_off(stored, key, own):
            overwrite(own, stored[key])
    placed.begin_step(stored)


def _attributes(placed: PlacedModel) -> Iterator[tuple[Key, torch.Tensor]]:
    for module_name, module in placed.modules.items():
        for name, value in vars(module).items() if module_name != LOSS else ():
            if is_real(value) and dtype_name(value) in FORMATS:
                yield Key(module_name, 0, _ATTRIBUTE, name), value


def _differ_by_round_off(stored: Recording, key: Key, own: torch.Tensor) -> bool:
    """Whether an attribute is near enough to take the candidate's. Taking a wrong one would hide a fault."""
    entry = stored.entries[key]
    if entry["shape"] != list(own.shape):
        return False
    precision = Precision.of(narrowest(entry["dtype"], entry["computed_in"]))
    ours = on_cpu(own).double()
    allowed = (
        thresholds.NARROW_ATTRIBUTE if precision.is_narrow else thresholds.WIDE_ATTRIBUTE
    ) * precision.unit
    return float((stored[key].double() - ours).norm()) <= allowed * float(ours.norm())
