"""Judging a backward formula by its agreement with finite differences."""

import itertools

from ..worker.protocol import thresholds as t
from ..worker.protocol.formats import FORMATS
from ..worker.protocol.measurements import MaskCheck
from ..worker.protocol.messages import DerivativeCheck
from .evidence import Finding


def assess_derivative(check: DerivativeCheck, dtype: str) -> Finding:
    found = check.found
    if found.answer == "unchecked":
        return Finding("inconclusive", "unseen", f"Finite differences could not be taken. {found.reason}")
    if found.answer == "not_differentiable":
        return Finding("inconclusive", "unseen", "It is not differentiable here.")
    figures = ("derivative", found.error, found.allowance, found.allowance)
    if found.answer == "wrong":
        detail = (
            "The formula is wrong: it disagrees with finite differences. If that is on purpose, as in a "
            "straight-through estimator, name the function or its module in derivatives_exempt."
        )
        return Finding("mismatch", "wrong_formula", detail, *figures)
    # Only a custom formula is blamed for its dtype. In a whole module a cast is seen directly, and torch's
    # own float32 constants would be mistaken for one.
    if check.formula.op and FORMATS[found.precision].unit > FORMATS[dtype].unit:
        detail = f"The formula is right, but it computes in {found.precision}."
        return Finding("precision_loss", "narrowing", detail, *figures)
    # A formula that passes says nothing of whether the two sides gave the same bits.
    return Finding("identical", None, "The formula is right.", *figures)


def assess_masks(check: MaskCheck) -> Finding:
    """Whether the gradient predicts the loss's change with dropout on."""
    if check.error:
        return Finding("inconclusive", "unseen", f"The model could not be run with dropout on. {check.error}")
    allowed, errors, controls = check.allowed, check.errors, check.controls
    least = min(map(abs, errors))
    if least <= allowed:
        detail = "Its backward pass uses the masks of its forward pass."
        return Finding("identical", None, detail, "derivative", least, allowed, allowed)
    # Kinks and rounding change with the step, and a wrong mask does not.
    for (first, control), (second, next_control) in itertools.pairwise(zip(errors, controls, strict=True)):
        if max(abs(control), abs(next_control)) <= allowed and abs(first - second) <= t.STEADY * abs(first):
            detail = "With dropout on, finite differences show other masks than the forward pass's."
            return Finding("mismatch", "redrawn", detail, "derivative", abs(first), allowed, allowed)
    return Finding(
        "inconclusive", "unseen", "No step of finite differences suits this model with dropout on."
    )
