"""The loop's update, with each DTensor made whole, so that it is checked as on one device."""

from typing import Any

import torch

from ....comparison.result import Result
from ....judge.updates import UPDATE
from ....worker.base import nest
from ....worker.base.frames import describe_error
from ....worker.protocol.schema import Job
from ....worker.training.optimizer_copies import copy_of
from ....worker.training.optimizers import parts_of, weights_of
from ..findings import StepFindings
from ..seen_update import SeenUpdate
from ..update_check import check_update
from .weights import LiveWeights


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU. For a DTensor this is a collective."""
    values = tensor.detach()
    return (values.full_tensor() if hasattr(values, "full_tensor") else values).to("cpu", copy=True)


class WholeUpdate:
    """`before` and `after` make collectives, and nothing else that could fail on one rank alone."""

    def __init__(self, optimizer: Any, live: LiveWeights) -> None:
        self._optimizer, self._live = optimizer, live
        self._seen = SeenUpdate()
        self._failure: str | None = None

    def before(self) -> None:
        tensors = self._whole_tensors()
        try:
            self._seen.keep_start(copy_of(self._optimizer, tensors, shares_modules=True), with_gradients=True)
        except Exception as error:
            self._failure = describe_error(error)

    def after(self) -> None:
        self._left = self._whole_tensors()

    def _whole_tensors(self) -> dict[int, torch.Tensor]:
        copies: dict[int, torch.Tensor] = {}
        for weight in weights_of(self._optimizer):
            copies[id(weight)] = torch.nn.Parameter(whole(weight))
            copies[id(weight)].grad = None if weight.grad is None else whole(weight.grad)
            for part in parts_of(self._optimizer):
                copies |= {id(t): whole(t) for _, t in nest.tensors_in(part.state.get(weight, {}))}
        return copies

    def checked(self, job: Job, step: int) -> Result:
        findings = StepFindings(torch.nn.Module(), step, job.tolerance)
        findings.take_names(
            {self._left[id(w)]: name for name, w in self._live.weights.items() if id(w) in self._left}
        )
        obstacle = self._failure or self._seen.obstacle
        if len(parts_of(self._optimizer)) > 1:
            obstacle = "It wraps another, as a sharded one does. Check it with a model file and `ranks`."
        try:
            if not obstacle:
                left = copy_of(self._optimizer, self._left, shares_modules=True)
                check_update(self._seen, left, findings, job, list(self._live.modes), None)
        except Exception as error:
            obstacle = describe_error(error)
        if obstacle:
            findings.gap(f"The optimizer's update was not checked. {obstacle}", UPDATE)
        return findings.result
