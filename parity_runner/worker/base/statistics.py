"""How far one tensor is from another, as a few numbers. Runs on the expected tensor's device."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import torch

from ..protocol import thresholds
from ..protocol.formats import FORMATS, Format
from ..protocol.measurements import Measurement
from .parts import Parts, relative_errors
from .tensors import dense, dtype_name

_UNSQUARABLE = 1e150
LARGEST_ORDINARY = 1e140  # any number of these can be squared and added up


def measure(
    actual: torch.Tensor,
    expected: torch.Tensor,
    dtype: str,
    closeness: Sequence[Sequence[float]] = (),
    scales: Sequence[float] | None = None,
    with_parts: bool = False,
) -> Measurement:
    """Compare tensors of one shape, `actual` having been computed in `dtype`.

    `closeness` lists (rtol, atol) pairs to test as well. `scales` repeats those of an earlier measurement.
    """
    shape, form = tuple(actual.shape), FORMATS[dtype]
    wanted = dense(expected).reshape(-1).double()
    got = dense(actual).reshape(-1).to(wanted.device)
    energy, parts = _energy(wanted), Parts(shape if with_parts else ())
    may_be_extreme = not energy < min(form.largest / 4, LARGEST_ORDINARY) ** 2
    found = None
    if not (may_be_extreme and _has_extremes(wanted, form)):
        found = _measure_finite(got, wanted, energy, form, closeness, scales, parts)
    if found is None:
        found = _measure_with_extremes(got.double(), wanted, form, closeness, scales, parts)
    flat_index = found.worst_index or []
    found.worst_index = [int(i) for i in np.unravel_index(flat_index[0], shape)] if shape and len(got) else []
    return found


def _energy(values: torch.Tensor) -> float:
    return float(torch.dot(values, values)) if values.numel() else 0.0


def _measure_finite(
    got: torch.Tensor,
    wanted: torch.Tensor,
    wanted_energy: float,
    form: Format,
    closeness: Sequence[Sequence[float]],
    scales: Sequence[float] | None,
    parts: Parts,
) -> Measurement | None:
    """Compare two flat tensors. None if `got` is not finite, or too large to square."""
    count = wanted.numel()
    size, typical, bulk_typical = scales or _scales(got, wanted, wanted_energy, form.floor)
    energy = along = max_abs = peak = bulk = 0.0
    worst = 0
    excess = [0.0] * len(closeness)
    step, squared_errors = parts.chunk(wanted.device), []
    buffers = wanted.new_empty((2, max(1, min(step, count))))
    for start in range(0, count, step):
        part = wanted[start : start + step]
        error, scratch = buffers[0, : len(part)], buffers[1, : len(part)]
        error.copy_(got[start : start + step]).sub_(part)
        energy += float(torch.dot(error, error))
        along += float(torch.dot(error, part))
        if not math.isfinite(energy):
            return None
        largest = float(error.abs_().max())
        if parts:  # half of a net's tensors have no error at all
            squares = torch.mul(error, error, out=scratch) if largest else None
            squared_errors.append(parts.sums_of_zeros(error) if squares is None else parts.sums(squares))
        max_abs = max(max_abs, largest)
        for i, (rtol, atol) in enumerate(closeness):
            excess[i] = max(excess[i], float((error / (part.abs() * rtol + max(atol, 1e-300))).max()))
        if bulk_typical < typical:
            bulk = max(bulk, float((error / (part.abs() + bulk_typical)).max()))
        if largest > peak * typical:
            ratio = error.div_(torch.abs(part, out=scratch).add_(typical))
            highest = float(ratio.max())
            if highest > peak:  # rarely, and finding its place takes longer
                peak, worst = highest, start + _argmax(ratio)
    norm, worst_part = size * math.sqrt(max(count, 1)), 0.0 if parts else None
    if parts and energy:
        in_parts = np.sqrt(parts.means(squared_errors))
        worst_part = float(relative_errors(in_parts, parts.rms(wanted), form.floor).max())
    return Measurement(
        identical=max_abs == 0,
        max_abs=max_abs,
        worst_index=[worst],
        rms=math.sqrt(energy) / norm,
        bias=abs(along) / math.sqrt(wanted_energy) / norm if wanted_energy else 0.0,
        peak=peak,
        bulk=bulk,
        worst_part=worst_part,
        scales=[size, typical, bulk_typical],
        signal=math.sqrt(wanted_energy) / norm,
        closeness=excess,
    )


def factor_in(error: torch.Tensor, truth: torch.Tensor) -> float:
    """The multiple of `truth` that comes nearest to `error`."""
    energy = float((truth * truth).sum())
    return float((error * truth).sum()) / energy if energy else 0.0


def _argmax(values: torch.Tensor) -> int:
    """On the CPU, numpy's is ten times as fast."""
    return int((values.numpy() if values.device.type == "cpu" else values).argmax())


def largest_in_bulk(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The size that parts ordinary elements from huge ones, such as a mask's. Infinite if none is huge."""
    wanted = expected.reshape(-1)
    energy = min(float(torch.dot(wanted, wanted)), _UNSQUARABLE**2)
    _, typical, bulk_typical = _scales(actual.reshape(-1), wanted, energy, 0.0)
    return thresholds.MASK_GAP * bulk_typical if bulk_typical < typical else math.inf


def _has_extremes(wanted: torch.Tensor, form: Format) -> bool:
    return not float(wanted.abs().max()) < min(form.largest, LARGEST_ORDINARY)


def sampling_step(count: int, wanted: int) -> int:
    """A stride that takes about `wanted` of `count` elements."""
    step = count // wanted | 1
    while count > wanted and math.gcd(step, count) > 1:  # or the sample would follow one column
        step += 2
    return step


def _sample_of(flat: torch.Tensor) -> np.ndarray:
    return flat[:: sampling_step(flat.numel(), thresholds.SAMPLED)].cpu().double().numpy()


def share_cut(actual: torch.Tensor, expected: torch.Tensor) -> float | None:
    """The share of the results that are the true value cut toward zero. Rounding to nearest gives a half.

    None if too few true values tell the two apart. That includes values bunched near one number, such as
    running variances near 1: a constant that was rounded down moves all of those by one step, as a cut does.
    """
    form = FORMATS[dtype_name(actual)]
    got, wanted = (_sample_of(dense(side).reshape(-1)) for side in (actual, expected))
    wanted, first = np.unique(wanted, return_index=True)
    with np.errstate(all="ignore"):
        mantissa, exponent = np.frexp(wanted)
        steps = mantissa / form.unit
        usable = (steps != np.trunc(steps)) & (np.abs(wanted) > form.floor) & (np.abs(wanted) < form.largest)
        is_cut = got[first] == np.ldexp(np.trunc(steps) * form.unit, exponent)
        telling = usable & (np.round(steps) != np.trunc(steps))
    if telling.sum() < max(thresholds.FEWEST_TO_SHOW_CUTTING, usable.sum() * thresholds.TELLING_SHARE):
        return None
    mantissas = np.abs(mantissa[usable])
    if np.abs(mantissas - np.median(mantissas)).mean() < thresholds.SPREAD_MANTISSAS:
        return None
    return float(is_cut[usable].mean())


def are_drawn_otherwise(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two independent draws of one size differ in their mean or their spread, beyond all chance."""
    got, wanted = (
        dense(side).reshape(-1)[: thresholds.MOST_DRAWS].cpu().double().numpy() for side in (actual, expected)
    )
    if len(wanted) < thresholds.FEWEST_DRAWS or not np.isfinite(wanted).all():
        return False
    middle = np.median(wanted)
    for first, second in ((got, wanted), (np.abs(got - middle), np.abs(wanted - middle))):
        spread = math.sqrt(first.var() + second.var())
        allowed = (
            thresholds.OTHER_DISTRIBUTION * spread / math.sqrt(len(second))
            + thresholds.COARSE_DRAWS * np.abs(wanted).mean()
        )
        if not abs(first.mean() - second.mean()) <= allowed:
            return True
    return False


def differing_signs(actual: torch.Tensor, expected: torch.Tensor) -> int:
    """How many elements are 0.0 on one side and -0.0 on the other."""
    got, wanted = (dense(side).cpu().double().numpy() for side in (actual, expected))
    return int(((got == 0) & (wanted == 0) & (np.signbit(got) != np.signbit(wanted))).sum())


def _scales(got: torch.Tensor, wanted: torch.Tensor, energy: float, floor: float) -> list[float]:
    """The tensor's RMS, the size of a typical non-zero element, and that size without any huge elements."""
    count = wanted.numel()
    sample = np.fmax(np.abs(_sample_of(got)), np.abs(_sample_of(wanted)))
    present = np.sort(sample[(sample > 0) & (sample < _UNSQUARABLE)])
    # Where the truth is zero, the candidate's own noise is the only scale there is.
    noise = float(np.median(present)) * math.sqrt(len(present) / len(sample)) / 4 if len(present) else 0.0
    size = max(math.sqrt(energy / max(count, 1)), noise)
    typical = size * math.sqrt(max(len(sample), 1) / max(len(present), 1))
    ladder = np.append(present, typical)
    gaps = np.nonzero(ladder[1:] > thresholds.MASK_GAP * np.maximum(ladder[:-1], 1))[0]
    bulk = typical
    if len(gaps) and gaps[-1] >= max(thresholds.FEWEST_IN_BULK, len(present) // thresholds.BULK_ONE_IN):
        bulk = min(typical, float(np.sqrt(np.mean(present[: gaps[-1] + 1] ** 2))))
    return [size + floor, typical + floor, bulk + floor]


def _measure_with_extremes(
    got: torch.Tensor,
    wanted: torch.Tensor,
    form: Format,
    closeness: Sequence[Sequence[float]],
    scales: Sequence[float] | None,
    parts: Parts,
) -> Measurement:
    """Count how NaNs, infinities and values at the end of the range disagree, and measure the rest."""
    limit = min(form.largest, LARGEST_ORDINARY)
    both_nan = (got != got) & (wanted != wanted)
    both_huge = ((got >= limit / 4) & (wanted > limit)) | ((got <= -limit / 4) & (wanted < -limit))
    # A mask filled with each dtype's own lowest value is the same mask.
    is_mask = (wanted.abs() > _UNSQUARABLE) | (got.abs() < math.inf)
    agreed = both_nan | (both_huge & is_mask)
    at_the_edge = (got.abs() == math.inf) & (got.sign() * wanted >= limit / 4)
    overflowed = (both_huge | at_the_edge) & ~is_mask
    if bool(((wanted.abs() > limit) & ~is_mask).any()):
        # Where some sums pass the range, so do terms of the others, and opposite infinities make a NaN.
        overflowed |= ~is_mask & (wanted == wanted)
    ordinary = (got.abs() <= limit) & (wanted.abs() <= limit)
    wrong = ~(ordinary | agreed | overflowed)
    shared_infinite = int((agreed & (got.abs() == math.inf)).sum())
    got, wanted = got.masked_fill(~ordinary, 0), wanted.masked_fill(~ordinary, 0)
    found = _measure_finite(got, wanted, _energy(wanted), form, closeness, scales, parts)
    assert found is not None
    found.has_extremes, found.shared_nan = True, int(both_nan.sum())
    found.shared_infinite = shared_infinite
    found.non_finite, found.overflow = int(wrong.sum()), int(overflowed.sum())
    if found.non_finite or found.overflow:
        found.identical, found.worst_index = False, [int((wrong | overflowed).nonzero()[0])]
    return found


def measure_exact(actual: torch.Tensor, expected: torch.Tensor) -> Measurement:
    """Compare integers or booleans, which have no round-off."""
    got, wanted = actual.cpu().long(), dense(expected).cpu().long()
    differing = (got != wanted).reshape(-1).nonzero()
    if not len(differing):
        return Measurement(identical=True, max_abs=0.0, exact=True)
    return Measurement(
        identical=False,
        max_abs=float((got - wanted).abs().max()),
        worst_index=[int(i) for i in np.unravel_index(int(differing[0]), tuple(got.shape) or (1,))],
        exact=True,
        differing=len(differing),
    )
