"""On the first rank: making the ranks' calls of the model on one device, and comparing the two."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ....comparison.findings import Findings
from ....comparison.result import Result
from ....job import compared
from ....judge.gaps import gap
from ....judge.policy import is_exempt
from ....worker.base import compat, nest
from ....worker.base.recording import Writer
from ....worker.protocol import thresholds, trace
from ....worker.protocol.keys import ANY_NAME, PART, CallId, module_of
from ....worker.protocol.ports import seed_key
from ....worker.protocol.ranks import SEEDS, RanksAtFault, is_collective
from ....worker.protocol.schema import Job, Model
from ....worker.ranks.recordings import RankRecordings
from ....worker.step.workload import state_key
from ...copying import model_copy
from ...live import Arguments, source_of
from ...local_worker import LocalWorker
from .live_step import ModelCall

_SUMMED = (
    "The ranks' gradients are added up, and not averaged. That is right if each loss is divided to suit."
)
_ANY_SCALE = (
    "The loop edits its gradients itself, and all end {:.4g} times one device's. That may be its own "
    "clipping, or a wrong divisor."
)


class InTurn(torch.nn.Module):
    """Calls the model once for each set of arguments. Its layers keep their names."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._parameters, self._buffers = model._parameters, model._buffers
        self._modules = {**model._modules, PART: model}
        self.training = model.training

    def forward(self, *calls: dict[Any, Any]) -> dict[str, torch.Tensor]:
        outputs = (self.get_submodule(PART)(*args, **kwargs) for args, kwargs in map(nest.unpacked, calls))
        return _in_one_dict(dict(nest.tensors_in(output)) for output in outputs)


def _in_one_dict(of_calls: Iterable[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {
        f"{number}.{name}": tensor for number, each in enumerate(of_calls) for name, tensor in each.items()
    }


@dataclass
class SharedStep:
    """What the ranks did in one step, without their recordings."""

    calls: Sequence[ModelCall]  # each once, however many ranks made it
    groups: int  # of ranks with their own samples
    modes: dict[str, bool]
    is_edited: bool  # the gradients, by more than a common factor


class OneDevice:
    def __init__(self, job: Job, plain: torch.nn.Module, step: SharedStep, folder: Path) -> None:
        """`folder` has a subfolder for each rank."""
        self._job, self._step, self._folder = job, step, folder
        self._ranks = RankRecordings(str(folder), job.ranks, trace.LAYERS)
        self._model = InTurn(self._as_on_the_ranks(plain))

    def _as_on_the_ranks(self, plain: torch.nn.Module) -> torch.nn.Module:
        model = model_copy(plain)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name in self._ranks.held:
                tensor.data = self._ranks.whole(self._ranks.held[name], state_key(ANY_NAME), tensor.detach())
        for name, module in model.named_modules():
            module.training = self._step.modes.get(name, module.training)
        return model

    def unequal_weights(self) -> list[RanksAtFault]:
        """The weights whose copies differed before the step. A GPU's round-off may part them a little."""
        trained = (name for name, weight in self._model.named_parameters() if weight.requires_grad)
        tolerance = thresholds.SAME_IN_PIECES["float32"]
        found = (
            RanksAtFault(
                state_key(name),
                self._ranks.unequal_copies(self._ranks.held[name], state_key(ANY_NAME), tolerance),
            )
            for name in trained
            if not is_exempt(self._job.tolerance, CallId(module_of(name), 0))
        )
        return [each for each in found if each.ranks]

    def compare(self, output_dir: Path | None) -> Result:
        """DDP and FSDP average the ranks' gradients. A loop may add them up, and divide its loss to suit."""
        groups = self._step.groups
        result = self._compared(1 / groups, output_dir)
        factor, slack = result.gradient_factor, thresholds.SAME_IN_PIECES[self._ranks.narrowest]
        if not (result.has_fault and factor and factor > 0) or abs(factor - 1) <= slack:
            return result
        is_sum = abs(factor / groups - 1) <= slack
        other = (
            self._compared(1.0 if is_sum else factor / groups, output_dir)
            if is_sum or self._step.is_edited
            else result
        )
        if other.has_fault:
            return result
        unknown = gap("backward", "unchecked", _ANY_SCALE.format(factor))
        other.take(Findings(lead_note=_SUMMED) if is_sum else Findings([unknown]))
        return other

    def _compared(self, scale: float, output_dir: Path | None) -> Result:
        with Writer(str(self._folder / SEEDS)) as writer:
            for name, seed in _in_one_dict(call.seeds for call in self._step.calls).items():
                writer.add(seed_key(name), seed.double() * scale)
        inputs: Arguments = tuple(call.arguments for call in self._step.calls), {}

        def side(wanted: Model) -> LocalWorker:
            return LocalWorker(replace(source_of(self._model, inputs, None), keeps_mode=True))

        job = replace(self._job, model=replace(self._job.model, path=str(self._folder)))
        with compat.handling_ops([_refuse_collectives], inside_wrappers=True):
            return compared(job, output_dir, None, side)[1].latest


def _refuse_collectives(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """The other ranks would never join one."""
    if is_collective(compat.op_name(op)):
        raise RuntimeError("The model talks to other ranks. Give watch a reference_model that does not.")
    return proceed(op, args, kwargs)
