"""Recording an update: the gradients, weights and optimizer state that go in, and all that comes out."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ..base import devices
from ..base.recording import Writer
from ..protocol.keys import Key, Role
from ..protocol.records import OptimizerClass
from ..step.workload import joined, state_key
from .choices import SeenChoices
from .masters import masters_outside_state
from .trainer import Trainer

# The roles of a weight's tensors: those that go in, and those that come out, named as in tensors.parquet.
GRADIENT: Role = "gradient"
CLIPPED: Role = "clipped_grad"
BEFORE: Role = "before"
AFTER: Role = "update"
STATE_BEFORE: Role = "state_before"
STATE_AFTER: Role = "optimizer_state"
OUTSIDE_MASTER = "<master>"  # a slot that no optimizer's own state has


def update_key(weight: str, role: Role, slot: str = "") -> Key:
    return Key(weight, 0, role, slot)


def record_update(trainer: Trainer, writer: Writer, device: torch.device) -> None:
    """Make the optimizer's step after a backward pass, and record what goes in and comes out."""
    write_start(trainer, writer)
    steps = trainer.prepare_gradients()
    if steps:
        if trainer.changes_gradients:
            _write_gradients(trainer, writer, CLIPPED)
        choices = SeenChoices()
        with choices.watching():
            trainer.optimizer.step()
        devices.of(device).finish_step()
        choices.write(writer)
    write_end(trainer, writer, is_skipped=not steps)
    trainer.advance_schedule()


def write_start(trainer: Trainer, writer: Writer) -> None:
    writer.note(optimizer=class_of(trainer.optimizer))
    _write_gradients(trainer, writer, GRADIENT)
    _write_state(trainer, writer, STATE_BEFORE)
    groups = {id(weight): group for group in trainer.optimizer.param_groups for weight in group["params"]}
    for name, parts in trainer.updated.items():
        settings = _plain_entries(groups.get(id(parts[0]), {}))
        numbers = _plain_entries(trainer.optimizer.state.get(parts[0], {}))
        writer.add(update_key(name, BEFORE), joined(name, parts), settings=settings, numbers=numbers)


def write_end(trainer: Trainer, writer: Writer, is_skipped: bool) -> None:
    _write_state(trainer, writer, STATE_AFTER)
    for name, parts in trainer.updated.items():
        writer.add(state_key(name), joined(name, parts), is_parameter=True)
        writer.alias(update_key(name, AFTER), state_key(name))
    writer.note(is_skipped=is_skipped, complete=True)


def class_of(optimizer: Any) -> OptimizerClass:
    kind = type(optimizer)
    code = getattr(inspect.unwrap(kind.step), "__code__", None)
    return OptimizerClass(
        kind.__module__, kind.__qualname__, code and f"{code.co_filename}:{code.co_firstlineno}"
    )


def _write_gradients(trainer: Trainer, writer: Writer, role: Role) -> None:
    for name, (weight,) in trainer.updated.items():
        gradient = trainer.gradient_of(weight)
        if gradient is not None:
            sparse_dims = 0 if gradient.layout == torch.strided else gradient.sparse_dim()
            writer.add(update_key(name, role), gradient, sparse_dims=sparse_dims)


def _write_state(trainer: Trainer, writer: Writer, role: Role) -> None:
    for name in trainer.updated:
        for slot, tensor in trainer.state_of(name).items():
            writer.add(update_key(name, role, slot), tensor)
    for name, master in masters_outside_state(trainer).items():
        writer.add(update_key(name, role, OUTSIDE_MASTER), master)


def _plain_entries(entries: dict[str, Any]) -> dict[str, Any]:
    """The entries that JSON can hold."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return all(map(is_plain, value))
        return value is None or isinstance(value, (bool, int, float, str))

    return {name: value for name, value in entries.items() if isinstance(name, str) and is_plain(value)}
