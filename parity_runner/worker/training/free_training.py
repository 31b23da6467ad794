"""Training with nothing anchored, on the candidate's batches and draws, to see how far the weights drift."""

from __future__ import annotations

import math
import os

import torch

from ..arithmetic.jitter import Jitter
from ..arithmetic.rounding import rounded
from ..base import memory
from ..base.recording import Recording, Writer
from ..base.tensors import dense, dtype_name, is_real, on_cpu, overwrite
from ..passes.end_to_end import for_free_run
from ..passes.shared_draws import SharedChoices
from ..protocol import trace
from ..protocol.messages import Trained, TrainFreely
from ..step.failure import failure_of
from ..step.step import Stepper
from ..step.workload import joined, state_key
from .recorded_update import RecordedUpdate
from .trainer import Trainer


def train_freely(stepper: Stepper, trainer: Trainer, request: TrainFreely) -> Trained:
    """One step, from where this side's last one ended."""
    placed, setting = stepper.placed, request.setting
    placed.begin_step(Recording(os.path.join(setting.trace, trace.WORKLOAD)))
    placed.is_first_pass = False  # its weights are not the workload's, and are never put back
    stepper, draws = for_free_run(stepper, setting)
    reply, update = Trained(), RecordedUpdate(os.path.join(setting.trace, trace.UPDATE))

    def step() -> None:
        observer = stepper.observer(SharedChoices(draws), ()) if placed.execution.sees_ops else None
        handlers = []
        if request.jitter and observer:
            seed = (placed.seed + request.twin) % 2**32
            handlers.append(
                Jitter(None, request.jitter, request.jitter.unit, seed).sparing().within(observer)
            )
        loss = stepper.run_step(observer, handlers=handlers, with_state=False).loss
        reply.loss = None if loss is None else float(on_cpu(loss))
        if trainer.prepare_gradients():
            trainer.step_as_reference()
        trainer.advance_schedule()

    reply.failure = failure_of(stepper, step)
    if request.jitter:
        _round_as_candidate(trainer, update)
    reply.distance = _distance(trainer, Recording(request.apart_from))
    if request.keep_in:
        with Writer(request.keep_in) as writer:
            for name, parts in trainer.updated.items():
                writer.add(state_key(name), joined(name, parts))
    memory.give_back(placed.device)
    return reply


def _round_as_candidate(trainer: Trainer, update: Recording) -> None:
    for name, parts in trainer.updated.items():
        dtype = update.entries.get(state_key(name), {}).get("dtype", "float64")
        for tensor in (*parts, *(each for each in trainer.state_of(name).values() if each.dim())):
            if is_real(tensor) and dtype_name(tensor) == "float64":
                overwrite(tensor, rounded(tensor, dtype))


def _distance(trainer: Trainer, other: Recording) -> float:
    """The relative distance between our trained weights and `other`'s, each taken as one long vector."""
    apart = length = 0.0
    for name, parts in trainer.updated.items():
        theirs = other.get(state_key(name))
        if theirs is not None:
            ours: torch.Tensor = dense(joined(name, parts)).cpu().double().reshape(-1)
            apart += float((theirs.double().reshape(-1) - ours).norm()) ** 2
            length += float(ours.norm()) ** 2
    return math.sqrt(apart / length) if length else 0.0
