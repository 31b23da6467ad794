"""Which layers' errors make the KL divergence, from one backward pass.

Anchored, the reference gives the candidate's scores, and knows each tensor's own error. That error times the
divergence's gradient is the tensor's part in the divergence, to first order.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from typing import Iterator

import torch

from ..base import nest
from ..base.recording import Recording
from ..base.tensors import is_real
from ..observe.calls import Call
from ..protocol.keys import Key, module_name
from ..protocol.tokens import LayerShare
from ..step.step import Stepper
from .pair import Pair
from .replayer import Replayer
from .scores import Scores, find_scores
from .shared_draws import SharedChoices


class _Errors(Replayer):
    """Keeps each tensor's own error until its gradient arrives."""

    wants_gradients = False

    def __init__(self, recording: Recording, undo: contextlib.ExitStack) -> None:
        super().__init__(recording, self._note)
        self.wants_results = self.wants_inner_gradients = False
        self.parts: dict[str, float] = defaultdict(float)  # by module
        self.tensors: list[torch.Tensor] = []
        self._compared: list[tuple[str, torch.Tensor]] = []
        self._undo = undo

    def _note(self, pair: Pair) -> None:
        if pair.recorded is not None and not pair.problem and is_real(pair.computed):
            error = pair.recorded.to(pair.computed.device) - pair.computed.detach()
            self._compared = [(module_name(pair.owner), error.nan_to_num(0, 0, 0).float())]

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        self._compared = []
        super().value(key, tensor, owner, call, seen_as)
        for module, error in self._compared if key.role != "buffer" else ():
            if bool(error.any()):
                self._follow(tensor, module, error)

    def _follow(self, tensor: torch.Tensor, module: str, error: torch.Tensor) -> None:
        if not tensor.requires_grad:  # such as a table of positions
            tensor.requires_grad_()
            self._undo.callback(tensor.requires_grad_, False)
        self._undo.callback(tensor.register_hook(functools.partial(self._add, module, error)).remove)
        self.tensors.append(tensor)

    def _add(self, module: str, error: torch.Tensor, gradient: torch.Tensor) -> None:
        self.parts[module] += float((gradient.nan_to_num(0, 0, 0) * error).sum())


def shares_of_divergence(stepper: Stepper, recording: Recording) -> list[LayerShare]:
    """The largest first. Empty if the model scores no vocabulary."""
    free = stepper.run_step(stepper.observer(SharedChoices(recording), ()), with_state=False).for_end_to_end()
    scores = find_scores(stepper.placed, free, recording.header.continuations)
    if scores is None:
        return []
    with contextlib.ExitStack() as undo:
        errors = _Errors(recording, undo)
        with _forward_pass(stepper, errors, scores) as output:
            seed = _gradient_of_divergence(scores, output.detach(), free[scores.key])
            if errors.tensors:
                torch.autograd.grad(output, errors.tensors, seed, allow_unused=True)
    total = sum(errors.parts.values())
    shares = [LayerShare(module, part / total) for module, part in errors.parts.items()] if total > 0 else []
    return sorted(shares, key=lambda each: -each.share)


@contextlib.contextmanager
def _forward_pass(stepper: Stepper, errors: _Errors, scores: Scores) -> Iterator[torch.Tensor]:
    """With gradients, whatever the job asks. Every weight takes one, so that no layer's output is a leaf."""
    placed, observer = stepper.placed, stepper.observer(errors, ())
    args, kwargs, _ = placed.fresh_batch()
    placed.reset(placed.model)
    with contextlib.ExitStack() as stack:
        for weight in (each for each in placed.model.parameters() if is_real(each)):
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_()
        stack.enter_context(stepper.conditions(placed.model, observer))
        stack.enter_context(torch.enable_grad())
        yield dict(nest.tensors_in(placed.model(*args, **kwargs)))[scores.key.name]


def _gradient_of_divergence(scores: Scores, output: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    gaps = [theirs.softmax(1) - ours.softmax(1) for theirs, ours in zip(scores.of(output), scores.of(true))]
    gradient = output.new_zeros(output.shape)
    gradient.view(-1, output.size(-1))[scores.rows] = torch.cat(gaps).nan_to_num(0, 0, 0).to(output.dtype)
    return gradient
