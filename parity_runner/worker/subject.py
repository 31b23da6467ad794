"""A model made ready under one set-up, and put back as it was before each pass."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import torch

from . import compat, nest, placement, workload
from .errors import SetupError
from .execution import Program
from .keys import LOSS, ROOT
from .loss import Loss
from .models import Source
from .randomness import switch_dropout_off
from .snapshot import Snapshot
from .store import Recording
from .tensors import is_complex, is_strided, laid_out, on_cpu


class Subject:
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
        self.dtype = getattr(torch, setup["dtype"])
        if any(type(p).__name__ == "UninitializedParameter" for p in self.model.parameters()):
            raise SetupError("The model has lazy layers with no weights yet. Run it once on a batch first.")
        self.loss = Loss(source.loss, job["seed"])
        self._rename = sorted(rename.items(), key=lambda pair: -len(pair[1]))
        self.modules = {self.shared_name(name): module for name, module in self.model.named_modules()}
        self.modules[LOSS] = self.loss
        self.names = {id(module): name for name, module in self.modules.items()}
        self.draws = "replayed"
        self.input_gradients = True
        self.batch: Any = None
        self.inputs_on_cpu: set[str] = set()
        self.notes: list[str] = []  # on what was changed to make the model run
        self._unchecked_workload: Recording | None = None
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

    def load(self, folder: str) -> dict[str, Any]:
        stored = Recording(folder)
        draws = self.draws = stored.facts["draws"]
        self._unchecked_workload = stored
        switched_off = 0 if draws == "replayed" else switch_dropout_off(self.model, draws == "unfused")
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
        if stored.facts.get("trains_rnns") and placement.let_rnns_run_backward(self.model):
            self.note("RNNs ran in training mode without dropout: cuDNN has no backward pass in eval mode.")
        self.batch = workload.load_batch(stored, self.source)
        self._snapshots = {id(module): Snapshot(module) for module in self.model.modules()}
        self._parameter_names = {id(p): self.shared_name(name) for name, p in self.model.named_parameters()}
        return {
            "unmatched": unmatched,
            "dropouts_off": switched_off if self.model.training else 0,
            "trains_rnns": stored.facts.get("trains_rnns", False),
            "batch_size": stored.facts["batch_size"],
            "workload_notes": stored.facts["notes"],
        }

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
        torch.manual_seed(self.job["seed"])

    def note_changed_parameters(self) -> None:
        """After the first pass, find the parameters that it changed, so that `reset` puts them back."""
        stored, self._unchecked_workload = self._unchecked_workload, None
        if stored is None:
            return
        for module in self.model.modules():
            for parameter in module.parameters(recurse=False):
                initial = stored.get(workload.state_key(self._parameter_names.get(id(parameter), "")))
                now = on_cpu(parameter)
                if initial is not None and not torch.equal(now, initial.to(now.dtype).view(now.shape)):
                    self._snapshots[id(module)].also_restore(parameter, initial.view(now.shape).clone())

    def programs(self, names: Iterable[str]) -> dict[str, Program]:
        for name in names:
            self._programs.setdefault(name, Program(self.modules[name], self.setup, name == ROOT))
        return {name: self._programs[name] for name in names}

    def layer_units(self) -> list[str]:
        """What is converted for a recording by layer: nothing, or each module that has no children."""
        if self.setup["execution"] == "eager":
            return []
        return [name for name, module in self.modules.items() if name != LOSS and not list(module.children())]
