"""Judging a backward formula by its agreement with finite differences."""

from collections.abc import Mapping
from typing import Any

from ..worker.formats import FORMATS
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
