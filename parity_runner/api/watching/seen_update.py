"""An optimizer as it was before its step, so that the step can be made again."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ...worker.base import nest
from ...worker.base.tensors import dtype_name, is_real, is_strided
from ...worker.protocol.formats import FORMATS
from ...worker.training.optimizers import copy_of, make_plain, weights_of


class SeenUpdate:
    def __init__(self) -> None:
        self._depth = self.closure_calls = 0
        self._originals: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []  # used again at each step: new memory costs more than copying

    def enter(self) -> bool:
        """Returns whether this is the outermost `step`: a subclass's may call its parent's."""
        self._depth += 1
        if self._depth == 1:
            self.closure_calls = 0
        return self._depth == 1

    def leave(self) -> bool:
        self._depth -= 1
        return self._depth == 0

    @property
    def has_start(self) -> bool:
        return self.closure_calls > 0

    def keep_start(self, optimizer: Any, with_gradients: bool) -> None:
        """Without `with_gradients`, they are taken as the step leaves them."""
        self.closure_calls += 1
        start = self._start = object.__new__(type(optimizer))
        vars(start).update(vars(optimizer))
        start.param_groups = [dict(group) for group in optimizer.param_groups]
        start.state = defaultdict(
            dict, {w: dict(s) if isinstance(s, dict) else s for w, s in optimizer.state.items()}
        )
        # GradScaler leaves unscaling and skipping to a fused optimizer.
        self._scale, self._overflowed = (
            vars(start).pop("grad_scale", None),
            vars(start).pop("found_inf", None),
        )
        weights = weights_of(optimizer)
        self._gradients = [
            w.grad.clone() if with_gradients and w.grad is not None else w.grad for w in weights
        ]
        state = (tensor for _, tensor in nest.tensors_in(list(optimizer.state.values())))
        self._originals = [tensor for tensor in (*weights, *state) if is_strided(tensor)]
        with torch.no_grad():
            if _forms_of(self._copies) != _forms_of(self._originals):
                self._copies = [torch.empty_like(tensor) for tensor in self._originals]
            for copy, original in zip(self._copies, self._originals, strict=True):
                copy.copy_(original)
        if not with_gradients:
            self._gradients = []

    @property
    def is_skipped(self) -> bool:
        return self._overflowed is not None and bool(self._overflowed)

    def as_it_was(self) -> Any:
        return self._copy(lambda tensor: tensor)

    def in_float64(self) -> Any:
        """In its plain form. State that is narrower than every weight is so by design, and stays so."""
        units = (FORMATS[dtype_name(w)].unit for w in weights_of(self._start) if is_real(w))
        coarsest, has_scalars = max(units, default=0.0), any(not w.dim() for w in weights_of(self._start))

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            form = FORMATS.get(dtype_name(tensor))
            is_widened = form and form.unit <= coarsest and (tensor.dim() or has_scalars)
            return tensor.to("cpu", torch.float64 if is_widened else tensor.dtype, copy=True)

        optimizer = self._copy(widened)
        make_plain(optimizer)
        return optimizer

    def _copy(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        weights = weights_of(self._start)
        copies = {
            id(tensor): convert(copy) for tensor, copy in zip(self._originals, self._copies, strict=True)
        }
        for weight, gradient in zip(weights, self._gradients or [w.grad for w in weights], strict=True):
            if id(weight) in copies:
                own = copies[id(weight)] = torch.nn.Parameter(copies[id(weight)])
                is_scaled = self._scale is not None and self._gradients  # the step unscales them in place
                own.grad = (
                    None if gradient is None else convert(gradient / self._scale if is_scaled else gradient)
                )
        return copy_of(self._start, copies)


def _forms_of(tensors: list[torch.Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
