"""Judging a backward formula by its agreement with finite differences."""

import itertools
from collections.abc import Mapping
from typing import Any

from ..worker.protocol.formats import FORMATS
from .evidence import Finding


def assess_derivative(check: Mapping[str, Any], dtype: str) -> Finding:
    if check["answer"] == "unchecked":
        return Finding("inconclusive", "unseen", f"Finite differences could not be taken. {check['reason']}")
    if check["answer"] == "not_differentiable":
        return Finding("inconclusive", "unseen", "It is not differentiable here.")
    figures = ("derivative", check["error"], check["allowance"], check["allowance"])
    if check["answer"] == "wrong":
        return Finding(
            "mismatch",
            "wrong_formula",
            "The formula is wrong: it disagrees with finite differences.",
            *figures,
        )
    # A module's casts are seen directly, and a constant of torch's own that is only float32 is no cast.
    if check["op"] and FORMATS[check["precision"]].unit > FORMATS[dtype].unit:
        detail = f"The formula is right, but it computes in {check['precision']}."
        return Finding("precision_loss", "narrowing", detail, *figures)
    # A formula that passes says nothing of whether the two sides gave the same bits.
    return Finding("identical", None, "The formula is right.", *figures)


def assess_masks(check: Mapping[str, Any]) -> Finding:
    """Whether the gradient predicts the loss's change with dropout on. `controls` are with it off."""
    if "error" in check:
        return Finding(
            "inconclusive", "unseen", f"The model could not be run with dropout on. {check['error']}"
        )
    allowed, errors, controls = check["allowed"], check["errors"], check["controls"]
    least = min(map(abs, errors))
    if least <= allowed:
        detail = "Its backward pass uses the masks of its forward pass."
        return Finding("identical", None, detail, "derivative", least, allowed, allowed)
    # Kinks and rounding change with the step, and a wrong mask does not.
    for (first, control), (second, next_control) in itertools.pairwise(zip(errors, controls, strict=True)):
        if max(abs(control), abs(next_control)) <= allowed and abs(first - second) <= abs(first) / 4:
            detail = "With dropout on, finite differences show other masks than the forward pass's."
            return Finding("mismatch", "redrawn", detail, "derivative", abs(first), allowed, allowed)
    return Finding(
        "inconclusive", "unseen", "No step of finite differences suits this model with dropout on."
    )
