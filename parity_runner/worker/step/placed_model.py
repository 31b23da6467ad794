"""A model made ready under one set-up, and put back as it was before each pass."""

from __future__ import annotations

import contextlib
import random
from typing import Any, Iterable, Iterator, Mapping

import numpy as np
import torch

from ..base import compat, nest
from ..base.recording import Recording
from ..base.tensors import is_complex, is_strided, laid_out, on_cpu
from ..models import Source
from ..protocol.errors import SetupError
from ..protocol.executions import EXECUTIONS
from ..protocol.keys import LOSS, ROOT
from ..protocol.records import Loaded
from . import placement, workload
from .loss import Loss
from .program import Program
from .randomness import Rate, switch_dropout_off
from .snapshot import Snapshot


class PlacedModel:
    def __init__(
        self,
        source: Source,
        setup: dict[str, Any],
        job: dict[str, Any],
        device: torch.device,
        rename: Mapping[str, str],
    ) -> None:
        """`rename` maps the candidate's names to this model's. Everything is known by the candidate's."""
        self.source, self.model, self.setup, self.job, self.device = source, source.model, setup, job, device
        self.dtype, self.execution = getattr(torch, setup["dtype"]), EXECUTIONS[setup["execution"]]
        if any(type(p).__name__ == "UninitializedParameter" for p in self.model.parameters()):
            raise SetupError("The model has lazy layers with no weights yet. Run it once on a batch first.")
        self.loss = Loss(source.loss, job["seed"])
        self._rename = sorted(rename.items(), key=lambda pair: -len(pair[1]))
        self.modules = {self.shared_name(name): module for name, module in self.model.named_modules()}
        self.modules[LOSS] = self.loss
        self.names = {id(module): name for name, module in self.modules.items()}
        self.draws = "replayed"
        self.own_input_gradients: list[str] = []  # the inputs that required one as the user gave them
        self.batch: Any = None
        self.inputs_on_cpu: set[str] = set()
        self.notes: list[str] = []  # on what was changed to make the model run
        self.is_first_pass = True
        self.dropout_rates: list[Rate] = []  # that were switched off
        self._programs: dict[str, Program] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._parameter_names: dict[int, str] = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def shared_name(self, own_name: str) -> str:
        for theirs, ours in self._rename:
            if own_name == ours or own_name.startswith(ours + "."):
                return (theirs + own_name[len(ours) :]).lstrip(".")
        return own_name

    def parameters_in(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        return {
            self._parameter_names[id(p)]: p for p in module.parameters() if id(p) in self._parameter_names
        }

    def load(self, folder: str) -> Loaded:
        stored = Recording(folder)
        header = stored.workload_header
        draws = self.draws = header.draws
        self._workload, self.own_input_gradients = stored, header.input_gradients
        switched_off = [] if draws == "replayed" else switch_dropout_off(self.model, draws == "unfused")
        state = workload.state_of(self.model)
        for tensor in state.values():
            tensor.data = self._converted(tensor.data)
        unmatched = workload.load_state({self.shared_name(name): t for name, t in state.items()}, stored)
        untied = placement.move_keeping_ties(self.model, self.device)
        if untied:
            self.note(
                f"Module.to() unties shared weights on {self.device.type}, so `{untied[0]}` was tied again. "
                "Your own code must do the same."
            )
        if self.model.training != (self.job["mode"] == "train"):  # or a frozen BatchNorm would thaw
            self.model.train(not self.model.training)
        self.dropout_rates = [rate for rate in switched_off if rate[0].training]
        if header.trains_rnns and placement.let_rnns_run_backward(self.model):
            self.note("RNNs ran in training mode without dropout: cuDNN has no backward pass in eval mode.")
        self.batch = workload.load_batch(stored, self.source)
        self._snapshots = {id(module): Snapshot(module) for module in self.model.modules()}
        self._parameter_names = {id(p): self.shared_name(name) for name, p in self.model.named_parameters()}
        return Loaded(unmatched, len(self.dropout_rates), header.batch_size, header.notes, header.trains_rnns)

    def _converted(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_complex(tensor):
            return tensor.to(torch.complex128 if self.dtype == torch.float64 else torch.complex64)
        tensor = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        if self.setup["memory_format"] != "channels_last" or tensor.dim() not in (4, 5):
            return tensor
        if not hasattr(torch, "channels_last_3d"):
            raise SetupError(f"torch {torch.__version__} has no channels_last memory format.")
        return tensor.contiguous(
            memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        )

    def fresh_batch(self) -> Any:
        """(args, kwargs, targets) on the device. A pass may overwrite them."""

        def placed(name: str, tensor: torch.Tensor) -> torch.Tensor:
            converted = self._converted(tensor)
            device = torch.device("cpu") if name in self.inputs_on_cpu else self.device
            if not is_strided(tensor) or is_complex(tensor):
                return converted.clone().to(device)
            keeps_layout = self.setup["memory_format"] == "contiguous"
            return laid_out(
                converted, (tensor if keeps_layout else converted).stride(), converted.dtype, device
            )

        return nest.mapped(self.batch, placed)

    def reset(self, within: torch.nn.Module) -> None:
        """Undo what earlier passes did to a module and all inside it, and to the random state."""
        with compat.unobserved():
            for module in within.modules():
                if id(module) in self._snapshots:
                    self._snapshots[id(module)].restore()
        for module, name, rate in self.dropout_rates if self.draws == "own" else ():
            setattr(module, name, rate)
        torch.manual_seed(self.job["seed"])
        random.seed(self.job["seed"])
        np.random.seed(self.job["seed"] % 2**32)

    def initial_parameter(self, name: str) -> torch.Tensor | None:
        return self._workload.get(workload.state_key(name))

    def changed_parameters(self) -> dict[str, torch.Tensor]:
        changed: dict[str, torch.Tensor] = {}
        for own_name, parameter in self.model.named_parameters():
            name = self.shared_name(own_name)
            initial, now = self.initial_parameter(name), on_cpu(parameter)
            if initial is not None and not torch.equal(now.reshape(-1), initial.to(now.dtype).view(-1)):
                changed[name] = parameter
        return changed

    def restore_after_each_pass(self, changed: Mapping[str, torch.Tensor]) -> None:
        """Few models change a parameter, so `reset` keeps no copy of one until a pass has."""
        self.is_first_pass = False
        names = {id(parameter): name for name, parameter in changed.items()}
        for module in self.model.modules() if names else ():
            for parameter in module.parameters(recurse=False):
                initial = self.initial_parameter(names.get(id(parameter), ""))
                if initial is not None and id(module) in self._snapshots:
                    self._snapshots[id(module)].also_restore(parameter, initial.clone())

    @contextlib.contextmanager
    def dropout_on(self) -> Iterator[None]:
        """As the model was built, for passes that no reference has to follow."""
        kept = self.draws, self._programs
        self.draws, self._programs = "own", {}
        try:
            yield
        finally:
            self.draws, self._programs = kept

    def programs(self, names: Iterable[str]) -> dict[str, Program]:
        for name in names:
            self._programs.setdefault(name, Program(self.modules[name], self.setup, name == ROOT))
        return {name: self._programs[name] for name in names}

    def layer_units(self) -> list[str]:
        """What is converted for a recording by layer: nothing, or each module that has no children."""
        if self.execution.sees_ops:
            return []
        return [name for name, module in self.modules.items() if name != LOSS and not list(module.children())]
