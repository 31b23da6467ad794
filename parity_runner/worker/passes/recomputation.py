"""Whether a checkpoint computes in the backward pass what it computed in the forward pass.

If it does not, its gradient is another function's. The reference would only repeat that mistake.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Callable, Sequence

import torch
import torch.utils.checkpoint

from ..base import compat
from ..base.frames import is_called_by
from ..base.tensors import flat_float64, is_real, is_strided
from ..observe import draws
from ..observe.observer import Listener
from ..protocol import thresholds
from ..protocol.records import Recomputed
from ..step.step import Stepper


def first_other_result(stepper: Stepper) -> Recomputed | None:
    """The first op whose recomputed result matches none that an op of its kind gave in the forward pass."""
    placed, observer = stepper.placed, stepper.observer(Listener(), ())
    allowed = max(thresholds.RECOMPUTED, thresholds.RECOMPUTED_UNITS * placed.unit)
    earlier: dict[Any, list[torch.Tensor]] = defaultdict(list)
    found: list[Recomputed] = []

    def on_op(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        result = proceed(op, args, kwargs)
        made, is_draw = next(iter(compat.op_results(result)), None), draws.may_draw(op)
        # Autograd makes copies of its own, which a reentrant checkpoint's first pass lacks.
        is_copy = compat.op_moves_no_data(op) or compat.op_family(op) == "clone"
        if found or is_copy or not isinstance(made, torch.Tensor):
            return result
        if not (is_real(made) or (is_draw and is_strided(made))):
            return result
        kind = compat.op_family(op), tuple(made.shape)
        if not observer.has_begun_backward:
            earlier[kind].append(_summary(made))
        elif observer.is_recomputing and kind in earlier and (is_draw or _is_checkpointed(args)):
            now = _summary(made)
            if all((now - each).abs().max() > allowed * each[0] for each in earlier[kind]):
                found.append(Recomputed(observer.recomputer, compat.op_name(op), is_draw))
        return result

    stepper.run_step(observer, handlers=[on_op], with_state=False)
    return found[0] if found else None


def _is_checkpointed(args: Sequence[Any]) -> bool:
    """Whether `torch.utils.checkpoint` runs the op. An adjoint solver recomputes other values on purpose."""
    return any(is_real(arg) and arg.requires_grad for arg in args) and is_called_by(torch.utils.checkpoint)


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """Its norm, its sum, and a projection that changes when elements change places."""
    values = flat_float64(tensor).nan_to_num(0, 0, 0)
    steps = torch.arange(len(values), dtype=torch.float64)
    return torch.stack([values.norm(), values.sum(), values @ (steps * steps).sin()])
