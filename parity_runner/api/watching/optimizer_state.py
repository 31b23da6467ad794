"""Checks that an optimizer's state survives a skipped update, and the time between two updates."""

from typing import Any

import torch

from ...judge.evidence import Finding
from ...wording import some_names
from ...worker.base import nest
from ...worker.base.tensors import dtype_name, is_strided, on_cpu
from ...worker.protocol import thresholds
from ...worker.protocol.formats import FORMATS
from ...worker.training.optimizers import weights_of
from ...worker.training.update_record import AFTER, STATE_AFTER, class_of
from .findings import StepFindings
from .seen_update import SeenUpdate

State = dict[str, torch.Tensor]  # of one weight, by slot

_NARROWED = (
    "Since the last update it has come back with fewer digits, from {}. "
    "`load_state_dict` does that where it casts the state to its weight's dtype."
)


def state_of(optimizer: Any, weight: torch.Tensor) -> State:
    found = nest.tensors_in(optimizer.state.get(weight, {}))
    return {slot: on_cpu(tensor).clone() for slot, tensor in found if is_strided(tensor)}


def check_skipped_update(before: SeenUpdate, optimizer: Any, findings: StepFindings) -> None:
    """Check that an update that the scaler skipped has had no effect.

    A fused optimizer may still create its state, so the states are not compared directly. Copies from before
    and after take one more step with the same gradients, and must then agree.
    """
    after, kind = SeenUpdate(), class_of(optimizer)
    after.keep_start(optimizer, with_gradients=True)

    def report(weight: torch.Tensor, slot: str | None, consequence: str) -> None:
        finding = Finding("mismatch", "skipped", f"The scaler skipped this update, and {consequence}.")
        role = STATE_AFTER if slot else AFTER
        findings.fault(weight, role, slot or "", finding, f"{kind.name}.step", kind.source)

    unstepped, skipped = before.in_float64(), after.in_float64()
    pairs = list(zip(weights_of(optimizer), weights_of(unstepped), weights_of(skipped), strict=True))
    for weight, old, new in pairs:
        if _distance(on_cpu(new), on_cpu(old)):
            report(weight, None, "the weight moved")
            return
        if old.grad is not None:
            probe = torch.randn(old.shape, dtype=old.dtype, generator=torch.Generator().manual_seed(0))
            old.grad, new.grad = (
                probe.to_sparse(old.grad.sparse_dim()) if old.grad.is_sparse else probe.clone() for _ in "ab"
            )
    for each in (unstepped, skipped):
        torch.manual_seed(0)
        each.step()
    for weight, old, new in pairs:
        wanted, found = state_of(unstepped, old), state_of(skipped, new)
        slot = next(
            (s for s in wanted if s in found and _distance(found[s], wanted[s]) > thresholds.SAME_STATE), None
        )
        if slot or _distance(on_cpu(new), on_cpu(old)) > thresholds.SAME_STATE:
            report(weight, slot, "what it left changes the next one")


class KeptState:
    """The state after each checked update. It is kept by weight, so a new optimizer may load it."""

    def __init__(self) -> None:
        self._states: dict[torch.Tensor, State] = {}

    def keep(self, optimizer: Any) -> None:
        self._states |= {weight: state_of(optimizer, weight) for weight in weights_of(optimizer)}

    def clear(self) -> None:
        self._states = {}

    def check(self, optimizer: Any, findings: StepFindings) -> None:
        """Before an update, compare the optimizer's state with what the last update left."""
        replaced = []
        for weight in weights_of(optimizer):
            now = state_of(optimizer, weight)
            for slot, old in self._states.pop(weight, {}).items():
                is_comparable = slot in now and now[slot].shape == old.shape
                if is_comparable and not _distance(now[slot], old):
                    continue
                if is_comparable and _has_fewer_digits(now[slot], old):
                    finding = Finding("precision_loss", "narrowing", _NARROWED.format(dtype_name(old)))
                    findings.fault(weight, STATE_AFTER, slot, finding, "between updates", None)
                else:
                    replaced.append(f"{findings.name_of(weight)}.{slot}")
        if replaced:
            findings.note(f"Since the last update, the optimizer's {some_names(replaced)} got other values.")


def _has_fewer_digits(new: torch.Tensor, old: torch.Tensor) -> bool:
    if not (new.is_floating_point() and old.is_floating_point()):
        return False
    narrower = [
        getattr(torch, name) for name, form in FORMATS.items() if form.unit > FORMATS[dtype_name(old)].unit
    ]
    if any(torch.equal(new.double(), old.to(dtype).double()) for dtype in narrower):
        return True
    is_coarser = any(torch.equal(new, new.to(dtype).to(new.dtype)) for dtype in narrower) and new.numel() > 1
    is_quantised = (
        len(old.unique()) >= thresholds.MANY
        and len(new.unique()) <= len(old.unique()) * thresholds.QUANTISED_SHARE
    )
    return (is_coarser or is_quantised) and _distance(new, old) < thresholds.ROUNDED_STATE


def _distance(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """The relative distance. Two NaNs agree, and a NaN on one side only is infinitely far."""
    found, wanted = found.double(), wanted.double()
    apart = (found - wanted)[(found != wanted) & ~(found.isnan() & wanted.isnan())]
    size = float(wanted.nan_to_num(0, 0, 0).norm()) or 1.0
    return float(apart.nan_to_num(torch.inf).norm()) / size
