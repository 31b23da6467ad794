"""One rank's share of a model."""

from __future__ import annotations

import datetime
import os
import random
import sys
from dataclasses import replace
from typing import Any, Mapping

import numpy as np
import torch

from ..base import compat, devices
from ..base.recording import Recording
from ..base.tensors import is_readable, on_cpu, overwrite
from ..models import Source
from ..protocol.errors import SetupError
from ..protocol.keys import LOSS
from ..protocol.ranks import SPLIT_THE_BATCH, RankHeader, Spread
from ..protocol.schema import Job, Setup
from ..step import workload
from ..step.batches import load_batch
from ..step.placed_model import PlacedModel
from ..step.randomness import switch_dropout_off
from .collectives import from_each_rank
from .holdings import holdings_of
from .names import named_tensors, names_in
from .schemes import SPREAD_BY, Parallel

_NEVER = datetime.timedelta(days=30)  # the driver finds a hang, and says where each rank stood
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def on_rank(setup: Setup, rank: int) -> Setup:
    """One rank's set-up: its own device, counted from the job's, and its share of the cores."""
    if not compat.CAN_SPREAD:
        raise SetupError(f"ranks needs torch 2.4 or later with torch.distributed, not {torch.__version__}.")
    kind, _, first = setup.device.partition(":")
    device = kind if kind == "cpu" else f"{kind}:{int(first or 0) + rank}"
    return replace(
        setup, device=device, threads=setup.threads or max(1, torch.get_num_threads() // setup.ranks)
    )


class RankModel(PlacedModel):
    """It loads as on one device, and is then spread.

    FSDP swaps a module's weights as it runs, so from then on nothing watches or restores a weight.
    """

    def __init__(self, source: Source, setup: Setup, job: Job, device: torch.device, rank: int) -> None:
        super().__init__(source, setup, job, device)
        self.rank, self.parallel, self.splits_batch = rank, Parallel(self.model), False
        self.weights: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        self.header, self.has_dropout = RankHeader(), False

    def join_group(self, store: str) -> None:
        count, rank = str(self.setup.ranks), str(self.rank)
        os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
        os.environ.update(RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
        os.environ.update(LOCAL_RANK=rank if self.device.index is None else str(self.device.index))
        backend = torch.distributed.Backend.default_device_backend_map.get(self.device.type)
        if backend is None:
            raise SetupError(f"torch.distributed has no backend for device={self.device.type}.")
        torch.distributed.init_process_group(
            backend,
            store=torch.distributed.FileStore(store, self.setup.ranks),
            rank=self.rank,
            world_size=self.setup.ranks,
            timeout=_NEVER,
        )

    def spread(self, request: Spread) -> None:
        before = {name: module for name, module in self.modules.items() if name != LOSS}
        self._originals = list(before.values())  # or a new module could take the id of one that is dropped
        first_names = {id(weight): name for name, weight in self.model.named_parameters()}
        tied = {name: first_names[id(w)] for name, w in self.model.named_parameters(remove_duplicate=False)}
        had_dropout = bool(self.dropout_rates)
        for module, name, rate in self.dropout_rates:  # `parallelize` may read, copy or change a rate
            setattr(module, name, rate)
        self.reseed()
        self.parallel = SPREAD_BY[request.scheme](self.source, self.device)
        self.splits_batch = request.scheme in SPLIT_THE_BATCH
        if self.parallel.step and (self.job.loss_scale or not self.job.backward):
            key = "loss_scale" if self.job.loss_scale else "backward=false"
            raise SetupError(
                f"The step that parallelize() returns calls backward itself, so {key} cannot apply."
            )
        self.names = {**names_in(self.parallel.module, before), id(self.loss): LOSS}
        self.weights = named_tensors(self.parallel.module, self.names, compat.own_parameters)
        buffers = named_tensors(self.parallel.module, self.names, compat.own_buffers)
        self.buffers = {name: buffer for name, buffer in buffers.items() if is_readable(buffer)}
        self.header = self._placed_weights(tied)
        self.dropout_rates = [
            rate for rate in switch_dropout_off(self.parallel.module, False) if rate[0].training
        ]
        self.has_dropout = any(from_each_rank(had_dropout or bool(self.dropout_rates)))
        self._keep_start()

    def _placed_weights(self, tied: Mapping[str, str]) -> RankHeader:
        """`tied` has the stored name for each name of a weight."""
        stored, header = self._workload, RankHeader(has_own_step=self.parallel.step is not None)
        for tensors, is_parameter in ((self.weights, True), (self.buffers, False)):
            whole = {
                key.name: stored[key]
                for key, entry in stored.entries.items()
                if key.role == "state" and entry["is_parameter"] == is_parameter
            }
            for name, tensor in tensors.items():
                # Buffers are often constants, which only their names tell apart.
                among = whole if is_parameter else {each: whole[each] for each in whole.keys() & {name}}
                found = holdings_of(tied.get(name, name), tensor, among, self.rank, header.holdings)
                header.holdings += [
                    replace(each, local=name, is_moved=each.local != each.weight) for each in found
                ]
                if not found and tensor.requires_grad and bool(on_cpu(tensor).any()):
                    header.unplaced.append(name)
        return header

    def _keep_start(self) -> None:
        """Note what each pass of this step starts from. `parallelize` may have seeded each rank anew."""
        self._start_buffers = {
            name: on_cpu(buffer).clone() for name, buffer in self._current_buffers().items()
        }
        self._start_numbers = [
            (module, {name: value for name, value in vars(module).items() if type(value) in (int, float)})
            for module in self._originals
        ]
        self._start_draws: Any = (random.getstate(), np.random.get_state(), torch.get_rng_state())

    def _current_buffers(self) -> dict[str, torch.Tensor]:
        """A module may replace its buffer, and not only write to it."""
        now = named_tensors(self.parallel.module, self.names, compat.own_buffers)
        return {name: now[name] for name in self.buffers if name in now}

    def reset(self, within: torch.nn.Module) -> None:
        for weight in self.weights.values():
            weight.grad = None
        for name, buffer in self._current_buffers().items():
            if on_cpu(buffer).shape == self._start_buffers[name].shape:
                overwrite(buffer, self._start_buffers[name])
        for module, numbers in self._start_numbers:
            vars(module).update(numbers)
        for module, name, rate in self.dropout_rates:
            setattr(module, name, rate if self.draws == "own" else 0.0)
        self.reseed()
        random.setstate(self._start_draws[0])
        np.random.set_state(self._start_draws[1])
        torch.set_rng_state(self._start_draws[2])
        devices.of(self.device).finish_step()

    def parameters_in(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        return {}

    def gradients(self) -> dict[str, torch.Tensor | None]:
        return {name: as_the_optimizer_gets_it(weight) for name, weight in self.weights.items()}

    def compared_buffers(self) -> dict[str, torch.Tensor]:
        return self._current_buffers()

    def state(self) -> Mapping[str, torch.Tensor]:
        return {**self.weights, **self._current_buffers()}

    def go_on(self, stored: Recording, state: Recording | None) -> None:
        """Take the next step's batch, and with `state` the weights of the same rank in another group."""
        for name, tensor in self.state().items() if state else ():
            values = state.get(workload.state_key(name)) if state else None
            if values is not None and values.shape == on_cpu(tensor).shape:
                overwrite(tensor, values)
        self._workload, self.batch = stored, load_batch(stored, self.source, as_given=self._cast_to is None)
        self._keep_start()


def as_the_optimizer_gets_it(weight: Any) -> torch.Tensor | None:
    """A DTensor's gradient may be a pending sum, which the first op that needs it completes."""
    gradient = weight.grad
    if hasattr(gradient, "placements") and gradient.placements != getattr(weight, "placements", None):
        return gradient.redistribute(placements=weight.placements)
    return gradient
