"""How far round-off may move each element of a tensor that an update leaves.

A weight is far larger than its change. So its own rounding is allowed for element by element, and the
rest is measured against the change.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from ..base.tensors import dtype_name
from ..diagnosis.pattern import describe_pattern
from ..protocol import thresholds
from ..protocol.formats import FORMATS, Precision
from ..protocol.patterns import Pattern


@dataclass(frozen=True)
class Roundings:
    """The roundings that an update is allowed."""

    precision: Precision
    stores: int = 1  # roundings of the stored value, each of up to half an ulp
    factor: float = 0.0  # the error of a constant or a norm, which all elements share


class Change:
    """One tensor, as the candidate left it and as it should be."""

    def __init__(
        self, stored: torch.Tensor, true: torch.Tensor, start: torch.Tensor | None, roundings: Roundings
    ) -> None:
        """Without a `start`, all of the value counts as its change."""
        self._stored, self._start, self.true = stored, start, true
        self.change = _finite(true if start is None else true - start.double())
        self.errors = _finite(stored.double() - true).abs()
        size = self.change.abs()
        self._typical = float(size.norm()) / math.sqrt(max(int((size > 0).sum()), 1))
        precision = self.precision = roundings.precision
        units = (thresholds.NARROW_CHANGE if precision.is_narrow else thresholds.WIDE_CHANGE) * precision.unit
        self._fixed = (size + self._typical) * units + size * roundings.factor
        self._fixed += (
            _half_spacing(_finite(true).abs() + size * (start is not None), dtype_name(stored))
            * roundings.stores
        )
        self.allowed = self._fixed
        self.is_kept = False  # whether the optimizer's state keeps what the weight lost of its change

    @property
    def is_beyond(self) -> bool:
        return bool((self.errors > self.allowed).any())

    def is_within(self, more: torch.Tensor, factor: float) -> bool:
        """Whether the errors would pass with `more` added to the allowance, and `factor` times the change."""
        return bool((self.errors <= self.allowed + more + (self.change.abs() + self._typical) * factor).all())

    def is_repeated_by(self, again: torch.Tensor) -> bool:
        return bool((_finite(again - self.true).abs() <= self._fixed).all())

    def allow_for(self, jittered_change: torch.Tensor) -> None:
        """Widen the allowance by how far the change moves when its operands are jittered."""
        spread = _finite(jittered_change - self.change).abs()
        self.allowed = torch.max(self.allowed, self._fixed + spread * thresholds.FLIPPED_SIGN_MARGIN)

    def worst(self) -> tuple[float, float]:
        """The error that is furthest beyond its allowance, and that allowance, relative to the change."""
        index = int(np.argmax((self.errors / self.allowed).numpy()))
        error, allowed, change = (
            float(t.reshape(-1)[index]) for t in (self.errors, self.allowed, self.change)
        )
        size = max(abs(change), self._typical) or max(error, allowed)
        return error / size, allowed / size

    def smallest_visible_fault(self) -> float:
        return float((self.allowed / self.change.abs()).min())

    def pattern(self) -> Pattern | None:
        actual = self._stored.double() - self.true + self.change
        is_right = (self.errors <= self.allowed) & (actual.abs() < math.inf)
        sides = torch.where(is_right, self.change, actual), self.change
        return describe_pattern(sides[0].numpy(), sides[1].numpy(), 0.0, is_plain=True)

    def is_near(self, other: torch.Tensor) -> bool:
        """Whether `other` reproduces most of the candidate's wrong elements, NaNs and infinities included."""
        stored = self._stored.double()
        is_spoilt = ~(stored.abs() < math.inf)
        agrees = ((other - stored).abs() <= self.allowed) | (is_spoilt & ~(other.abs() < math.inf))
        wrong = is_spoilt | (self.errors > self.allowed)
        return int((agrees & wrong).sum()) > thresholds.MOST * int(wrong.sum())

    def lost(self) -> torch.Tensor:
        """The elements that should move, and did not."""
        assert self._start is not None
        return (self.change != 0) & (self._stored.double() == self._start.double())

    def is_kept_in(self, state: torch.Tensor, *origins: torch.Tensor | None) -> bool:
        """Whether this state is the lost changes away from an origin, as a master or Kahan's sum is."""
        lost = self.lost()
        if state.shape != lost.shape or not bool(lost.any()):
            return False
        wanted = self.change[lost].abs()
        return any(
            float(((state.double() - origin.double())[lost].abs() - wanted).norm())
            < thresholds.LIKE_THE_CHANGE * float(wanted.norm())
            for origin in origins
            if origin is not None
        )


def _finite(values: torch.Tensor) -> torch.Tensor:
    """Replace NaNs and infinities by zeros. They are counted elsewhere."""
    return torch.where(values.abs() < math.inf, values, torch.zeros_like(values))


def _half_spacing(sizes: torch.Tensor, dtype: str) -> torch.Tensor:
    form = FORMATS[dtype]
    return torch.pow(2.0, sizes.clamp(min=form.floor).log2().floor()) * form.unit
