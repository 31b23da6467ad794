"""An optimizer as it was before its step, so that the step can be made again."""

from collections.abc import Callable
from typing import Any

import torch

from ...worker.base import nest
from ...worker.base.tensors import dense, dtype_name, is_inexact, is_wrapper
from ...worker.protocol.formats import FORMATS
from ...worker.training.choices import SeenChoices
from ...worker.training.epsilons import Epsilons
from ...worker.training.optimizer_copies import copy_of, tensors_held_by
from ...worker.training.optimizers import make_plain, weights_of
from .shared_memory import in_one_memory, overlapping


class SeenUpdate:
    def __init__(self) -> None:
        self.obstacle: str | None = None  # why the step cannot be made again
        self.choices = SeenChoices()  # of the step's decompositions
        self._originals: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []  # used again at each step: new memory costs more than copying

    def keep_start(self, optimizer: Any, with_gradients: bool) -> None:
        """Copy the optimizer's weights and state before its step.

        Without `with_gradients`, the gradients are not copied, and a check reads `.grad` after the step.
        Nor is a module that the optimizer holds.
        """
        self._attributes = [_attributes_of(weight) for weight in weights_of(optimizer)]
        self._originals = tensors_held_by([optimizer, self._attributes])
        if any(map(is_wrapper, self._originals)):
            self.obstacle = (
                "It holds tensor subclasses, such as quantised state. Watch a step of its plain form."
            )
            return
        same = {id(tensor): tensor for tensor in self._originals}
        self._start, self.obstacle = copy_of(optimizer, same, shares_modules=not with_gradients), None
        # GradScaler leaves unscaling and skipping to a fused optimizer.
        self._scale = vars(self._start).pop("grad_scale", None)
        self._overflowed = vars(self._start).pop("found_inf", None)
        weights = weights_of(optimizer) if with_gradients else []
        self._gradients = [None if w.grad is None else w.grad.clone() for w in weights]
        with torch.no_grad():
            if _forms_of(self._copies) != _forms_of(self._originals):
                self._copies = [torch.empty_like(tensor) for tensor in self._originals]
            for copy, original in zip(self._copies, self._originals, strict=True):
                copy.copy_(original)

    @property
    def is_skipped(self) -> bool:
        return not self.obstacle and self._overflowed is not None and bool(self._overflowed)

    @property
    def unscales_by(self) -> float | None:
        return None if self.obstacle or self._scale is None else float(self._scale)

    def as_it_was(self) -> Any:
        return self._copy(lambda tensor: tensor)

    def weights_after_a_copys_step(self) -> list[torch.Tensor]:
        """That copy has the optimizer's own dtypes, device and kernels."""
        twin = self._copy(torch.clone)
        twin.step()
        return weights_of(twin)

    def epsilons(self) -> Epsilons:
        """Those that the plain optimizer takes in its own dtypes."""

        def rehearse() -> None:
            optimizer = self._copy(torch.clone)
            make_plain(optimizer)
            optimizer.step()

        return Epsilons({dtype_name(dense(weight)) for weight in weights_of(self._start)}, rehearse)

    def in_float64(self) -> Any:
        """A float64 copy of the optimizer as it was, with its fused and foreach paths off.

        State that is narrower than every weight is so by design, and keeps its dtype.
        """
        units = (FORMATS[dtype_name(dense(w))].unit for w in weights_of(self._start) if is_inexact(w))
        coarsest, has_scalars = max(units, default=0.0), any(not w.dim() for w in weights_of(self._start))

        names = [name for name, form in FORMATS.items() if form.unit <= coarsest]

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            name = dtype_name(dense(tensor) if tensor.is_complex() else tensor)
            wide = torch.complex128 if tensor.is_complex() else torch.float64
            is_widened = name in names and (tensor.dim() or has_scalars)
            # MPS cannot move and cast to float64 in one call.
            return tensor.cpu().to(wide if is_widened else tensor.dtype, copy=True)

        optimizer = self._copy(widened)
        make_plain(optimizer)
        # A setting such as `momentum_dtype` has to go on naming the dtype that its state has.
        dtypes = [getattr(torch, name) for name in names if hasattr(torch, name)]
        for settings in (vars(optimizer), *optimizer.param_groups):
            settings.update({k: torch.float64 for k, v in settings.items() if any(v is d for d in dtypes)})
        return optimizer

    def _copy(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        weights = weights_of(self._start)
        copies = {
            id(tensor): convert(copy) for tensor, copy in zip(self._originals, self._copies, strict=True)
        }
        for views in overlapping(self._originals):
            copies |= in_one_memory(views, copies)
        for weight, gradient in zip(weights, self._gradients or [w.grad for w in weights], strict=True):
            own = copies[id(weight)] = torch.nn.Parameter(copies[id(weight)])
            is_scaled = self._scale is not None and self._gradients  # the step unscales them in place
            if gradient is not None:
                own.grad = convert(gradient / self._scale if is_scaled else gradient)
        for weight, attributes in zip(weights, self._attributes, strict=True):
            vars(copies[id(weight)]).update({name: copies.get(id(v), v) for name, v in attributes.items()})
        return copy_of(self._start, copies)


def _attributes_of(weight: torch.Tensor) -> dict[str, Any]:
    """What the user has noted on a weight, such as a factor on its rate, or its momentum."""
    return {name: v for name, v in vars(weight).items() if type(v) in (*nest.PLAIN, torch.Tensor)}


def _forms_of(tensors: list[torch.Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors]
