"""The data for each kind of trial, by the name under which the judge asks for it."""

from __future__ import annotations

import math
from functools import partial
from typing import Callable, NamedTuple

import numpy as np
import torch

from ..base.tensors import random_like
from ..protocol.formats import FORMATS
from ..protocol.messages import Trial
from ..protocol.thresholds import EXACT_SUM, HUGE, NUDGE, RESCALINGS, SHORT_SUM

PAST_THE_EDGE = 1.02  # far enough that no rounding to 16 bits brings a value back


class Given(NamedTuple):
    """One of the call's float tensors, which is to be replaced."""

    role: str  # input, gradient or parameter
    values: torch.Tensor
    trial: Trial
    generator: np.random.RandomState

    @property
    def drives_sum(self) -> bool:
        """Whether zeroing its elements shortens the sums of the pass that is on trial."""
        return self.role == ("gradient" if self.trial.backward else "input")


def _nudged(given: Given) -> torch.Tensor:
    """Every value moves by a few percent. Round-off is then drawn afresh, and a wrong formula stays wrong."""
    values = given.values
    sample = values.reshape(-1)[:: values.numel() // 4093 | 1].double().numpy()
    ordinary = sample[np.abs(sample) < HUGE]
    # Moving by more than the spread would wash a large offset out.
    reach = 2 * float(ordinary.std()) if len(ordinary) else 0.0
    steps = values.abs().clamp_(max=reach or HUGE).mul_(random_like(values, given.generator).to(values.dtype))
    return steps.mul_(NUDGE).add_(values)


def _sparse(given: Given) -> torch.Tensor:
    """Mostly zeros. Sums become short, and the error of their order vanishes."""
    return _with_short_sums(given) if given.drives_sum else given.values


def _balanced(given: Given) -> torch.Tensor:
    """Sparse inputs with a mean of zero, so that a variance is a short sum too. A backward pass reuses it."""
    if given.role != "input":
        return given.values
    thinned = _with_short_sums(given)
    if not thinned.dim():
        return thinned
    return thinned - torch.from_numpy(np.roll(thinned.numpy(), 1, int(np.argmax(tuple(thinned.shape)))))


def _coarse(given: Given) -> torch.Tensor:
    """Every value is cut to three bits, which no narrowing of operands can harm."""
    mantissa, exponent = np.frexp(given.values.numpy())
    cut = np.asarray(np.ldexp(np.trunc(mantissa * 8) / 8, exponent))
    return torch.from_numpy(cut).view(given.values.shape)


def _integer(given: Given) -> torch.Tensor:
    """Only -1, 0 and 1. A sum is then exact in any order, unless it loses terms."""
    whole = random_like(given.values, given.generator).mul_(1.5).round_()
    if given.drives_sum and given.trial.precision.is_narrow:
        return _thinned(whole, EXACT_SUM / given.trial.terms, given.generator)
    return whole


def _ordinary(given: Given) -> torch.Tensor:
    """Values below 1 with all their digits: no offset for a formula to cancel, and none that saturates it.

    Masks stay, and so do the signs of all but a gradient. So does a matrix of weights.
    """
    values = given.values
    if given.role == "parameter" and values.dim() > 1:
        return values
    drawn = torch.from_numpy(np.asarray(given.generator.uniform(-1, 1, tuple(values.shape)))).to(values)
    fresh = drawn if given.role == "gradient" else torch.where(values < 0, -drawn.abs(), drawn.abs())
    return torch.where(values.abs() < HUGE, fresh, values)


def _within_range(root: Callable[[float], float], given: Given) -> torch.Tensor:
    """As large as values can be while no sum of their exponentials, or squares, overflows.

    `root` is the inverse of that function. The tensor is halved until it fits, so zeros, ties, signs and
    digits all stay. Its two extremes stay just below the edge, so a fault that needs a large value does too.
    """
    values, room = given.values, FORMATS[given.trial.precision.dtype].largest / 4
    limit, is_ordinary = root(max(room / given.trial.terms, math.e)), values.abs() < HUGE
    ordinary = torch.where(is_ordinary, values, torch.zeros_like(values)).reshape(-1)
    largest = float(ordinary.abs().max()) if len(ordinary) else 0.0
    if largest <= limit:
        return values
    halved = ordinary * 2.0 ** -math.ceil(math.log2(largest / limit))
    for place in (ordinary.argmin(), ordinary.argmax()):
        halved[place] = ordinary[place].clamp(-root(room), root(room))
    return torch.where(is_ordinary, halved.view(values.shape), values)


def _just_beyond_range(root: Callable[[float], float], given: Given) -> torch.Tensor:
    """Values are clamped just past that edge. An overflow stays, and a fault that needs more goes."""
    values, top = given.values, FORMATS[given.trial.precision.dtype].largest
    edge = min(root(top) * PAST_THE_EDGE, HUGE)
    return torch.where(values.abs() < HUGE, values.clamp(-edge, edge), values)


def _rescaled(given: Given) -> torch.Tensor:
    """The gradient times one factor. Lost terms scale along with it, and a sum's roundings do not."""
    return given.values * RESCALINGS[given.trial.seed] if given.role == "gradient" else given.values


def _with_short_sums(given: Given) -> torch.Tensor:
    share = min(0.25, SHORT_SUM / given.trial.terms)
    boost = 2.0 ** min(6, round(-math.log2(share) / 2))  # so that a bias does not swamp what is left
    return _thinned(given.values, share, given.generator) * boost


def _thinned(values: torch.Tensor, share: float, generator: np.random.RandomState) -> torch.Tensor:
    count = values.numel()
    if share >= 1 or count < 2:
        return values
    kept = np.zeros(count, np.float32)
    kept[generator.randint(0, count, max(int(count * share), min(count // 2, 8)))] = 1
    return values * torch.from_numpy(kept).view(values.shape).to(values.dtype)


def evenly_spread(tokens: torch.Tensor, generator: np.random.RandomState) -> torch.Tensor:
    """The same tokens, each as likely as any other. A vector in order may be offsets, and stays."""
    flat = tokens.reshape(-1).numpy()
    if tokens.dim() < 2 and (np.diff(flat) >= 0).all():
        return tokens
    return torch.from_numpy(generator.choice(np.unique(flat), tuple(tokens.shape)))


class Variant(NamedTuple):
    vary: Callable[[Given], torch.Tensor] | None
    varies_parameters: bool = False
    shortens_sums: bool = False


VARIANTS = {
    "same": Variant(None),  # shows whether the call makes its error when it is made alone
    "nudged": Variant(_nudged, varies_parameters=True),
    "parts_nudged": Variant(_nudged, varies_parameters=True),
    "parts_ordinary": Variant(_ordinary, varies_parameters=True),
    "parts_rescaled": Variant(_rescaled),
    "parts_integer": Variant(_integer, varies_parameters=True, shortens_sums=True),
    "ordinary": Variant(_ordinary),
    "exponentials_fit": Variant(partial(_within_range, math.log)),
    "exponentials_overflow": Variant(partial(_just_beyond_range, math.log)),
    "squares_fit": Variant(partial(_within_range, math.sqrt)),
    "squares_overflow": Variant(partial(_just_beyond_range, math.sqrt)),
    "sparse": Variant(_sparse, shortens_sums=True),
    "sparser": Variant(_sparse, shortens_sums=True),
    "balanced": Variant(_balanced),
    "rescaled": Variant(_rescaled),
    "coarse": Variant(_coarse, varies_parameters=True),
    "integer": Variant(_integer, varies_parameters=True, shortens_sums=True),
}


def varied(role: str, values: torch.Tensor, trial: Trial, generator: np.random.RandomState) -> torch.Tensor:
    vary = VARIANTS[trial.variant].vary
    if vary is None or not values.is_floating_point():
        return values
    return vary(Given(role, values if values.dtype == torch.float64 else values.float(), trial, generator))
