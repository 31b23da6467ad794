"""One trial of a backward formula: autograd against the slope of the function along one line.

The function is sampled at six points, and a parabola is fitted to each output element. The fit gives the
slope, and its residual gives that slope's noise, whether from rounding, curvature or a kink. Autograd is then
asked for a random sum of the slopes, each divided by its noise, so that kinked elements drop out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Sequence

import numpy as np
import torch

from ..base.backward_graph import leaves_behind
from ..base.tensors import dtype_name, on_cpu
from ..protocol import thresholds
from ..protocol.formats import FORMATS

# Unevenly spaced: on an even grid, a rounded line can look exactly straight.
NODES = np.array([0.0, -1.0, -0.5417, 0.3183, 0.7071, 0.9553])
_PARABOLA = np.vander(NODES, 3, increasing=True)
# Applied to the samples, the first row gives the slope, and the others what no parabola explains.
CONTRASTS = np.vstack([np.linalg.pinv(_PARABOLA)[1], np.linalg.svd(_PARABOLA)[0][:, 3:].T])
RESCALE = 1.3717  # changes how a gradient rounds, and nothing else


class Probed:
    """A function of several tensors, as a function of one of them. It takes and gives float64 arrays."""

    def __init__(
        self, function: Callable[..., Sequence[torch.Tensor]], tensors: Sequence[torch.Tensor], index: int
    ) -> None:
        self.function, self.tensors, self.index = function, tensors, index
        self.point = _to_array(tensors[index])
        self.unit = _unit_round_off(tensors[index])

    def values(self, point: np.ndarray) -> list[np.ndarray]:
        # With gradients on, since some modules take another path without them.
        with torch.enable_grad():
            _, outputs = self._call(point)
        self.unit = max([self.unit, *(_unit_round_off(output) for output in outputs)])
        return [_to_array(output) for output in outputs]

    def gradient(self, point: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
        # A new forward each time: a backward may free or overwrite what it saved.
        with torch.enable_grad():
            leaves, outputs = self._call(point)
            receivers = [leaves[self.index], *_restarted(leaves[self.index], leaves, outputs)]
            pairs = [(out, _like(out, weight)) for out, weight in zip(outputs, weights) if out.requires_grad]
            if pairs:  # autograd.grad() would not reach into a reentrant checkpoint
                torch.autograd.backward([out for out, _ in pairs], [weight for _, weight in pairs])
        return sum(
            (_to_array(each.grad) for each in receivers if each.grad is not None), np.zeros_like(point)
        )

    def _call(self, point: np.ndarray) -> tuple[list[torch.Tensor], Sequence[torch.Tensor]]:
        leaves, given = [], []
        for index, tensor in enumerate(self.tensors):
            is_weight, leaf = isinstance(tensor, torch.nn.Parameter), tensor.detach()
            if index == self.index:
                leaf = leaf.clone().copy_(_like(leaf, point))
            elif is_weight:
                leaf = leaf.clone()
            leaves.append(leaf.requires_grad_())
            # An input may be changed in place, so it is no leaf. A backward may write a weight's `.grad`.
            given.append(leaf if is_weight else leaf.clone())
        return leaves, self.function(*given)


def _restarted(
    given: torch.Tensor, known: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The leaves that the function made of its input, by `x.detach().requires_grad_()`.

    The gradient arrives at those leaves, and not at the input itself.
    """
    found = []
    for leaf in leaves_behind(outputs):
        if isinstance(leaf, torch.nn.Parameter) or any(leaf is each for each in known):
            continue
        if (leaf.dtype, leaf.device) == (given.dtype, given.device) and torch.equal(leaf, given):
            leaf.grad = None
            found.append(leaf)
    return found


@dataclass(frozen=True)
class StepTrial:
    """`error`, `noise` and `backward_noise` are relative to the size of the derivative."""

    step: float
    error: float  # autograd against finite differences
    noise: float  # of the finite differences
    backward_noise: float  # of autograd, where that is well beyond the forward's rounding; else 0
    rounding: float  # the fit's residual, relative to the function's values
    has_slope: bool  # the slopes stand out from their noise
    is_flat: bool  # they do not, and that noise is tiny
    moved: float  # the share of the non-zero output elements that changed at all


class Line:
    """A random direction and random signs for the outputs, kept from step to step so that trials compare."""

    def __init__(self, probed: Probed, movable: np.ndarray, seed: Sequence[int]) -> None:
        self.probed, self.seed = probed, list(seed)
        point = probed.point
        self.magnitude = _rms(point[movable]) or 1.0
        # An element's stride is in proportion to it, so that none crosses zero, but no more than the spread:
        # under a large offset, that is the scale on which things happen.
        spread = self.magnitude * (float(np.std(point[movable] / self.magnitude)) or 1.0)
        spread = spread if spread > 1e-12 * self.magnitude else self.magnitude
        sizes = np.where(point == 0, min(spread, 1.0), np.minimum(np.abs(point), spread))
        sizes = np.where(movable, sizes, 0.0)
        self.size = _rms(sizes[movable])

        random = np.random.RandomState([*self.seed, 0])
        self.direction = sizes * _signs(random, point.shape)
        # Trials start a little aside from the point, which may be an exact tie: inward, to stay in range.
        self.aside = sizes * random.uniform(1, 2, point.shape) * np.where(point > 0, -1, 1)
        if _is_symmetric(point):  # cholesky and eigh have no derivative off the symmetric matrices
            self.direction, self.aside = _mirrored(self.direction), _mirrored(self.aside)

    def trial(self, step: float) -> StepTrial | None:
        """Try one step size. None if the step leaves the function's domain, or changes its output's shape."""
        start = self.probed.point + float(np.clip(100 * step, 3e-3, 0.1)) * self.aside
        stride = step * self.direction
        try:
            fits = self._fit(start, stride)
        except Exception:  # the function ran at the point itself, so this is its way to refuse an input
            return None
        return self._compare(step, start, stride, fits) if any(fit.usable.any() for fit in fits) else None

    def _fit(self, start: np.ndarray, stride: np.ndarray) -> list[_Fit]:
        centres = self.probed.values(start)
        sums = [np.zeros((len(CONTRASTS), centre.size)) for centre in centres]
        for node, contrast in zip(NODES[1:], CONTRASTS.T[1:]):
            samples = self.probed.values(start + node * stride)
            if [sample.shape for sample in samples] != [centre.shape for centre in centres]:
                raise ValueError("the output's shape depends on the input's values")
            for total, sample, centre in zip(sums, samples, centres):
                total += np.outer(contrast, sample - centre)
        return [_Fit(centre, total, self.probed.unit, self.magnitude) for centre, total in zip(centres, sums)]

    def _compare(self, step: float, start: np.ndarray, stride: np.ndarray, fits: list[_Fit]) -> StepTrial:
        weights = _weights(fits)

        def size_of(part: str) -> float:
            return _norm([_norm(weight * getattr(fit, part)) for fit, weight in zip(fits, weights)])

        def terms(signed: list[np.ndarray]) -> np.ndarray:
            shaped = [weight.reshape(fit.shape) for fit, weight in zip(fits, signed)]
            product = np.where(stride == 0, 0.0, self.probed.gradient(start, shaped) * stride)
            if all(fit.usable.all() for fit in fits):
                return product
            return np.where(np.isfinite(product), product, 0.0)  # a weight of zero does not stop a NaN

        def disagreement(signed: list[np.ndarray], analytic: np.ndarray) -> float:
            return float(abs(analytic.sum() - sum(np.dot(w, fit.slope) for fit, w in zip(fits, signed))))

        noise, slope, value = size_of("noise"), size_of("slope"), size_of("value")
        has_slope = slope > thresholds.CLEAR_SLOPE * noise
        random = np.random.RandomState([*self.seed, 1])
        random_sums = [[weight * _signs(random, weight.shape) for weight in weights] for _ in range(2)]
        analytic = [terms(signed) for signed in random_sums]
        signal = max(slope, noise, _norm(np.nan_to_num(analytic[0], posinf=0.0, neginf=0.0)))
        errors = [_rms(np.array(list(map(disagreement, random_sums, analytic)))) / signal]
        if has_slope:
            # A random sum can hide a fault by luck. Signed as the slopes are, it cannot hide a wrong factor.
            aligned = [weight * np.sign(fit.slope) for fit, weight in zip(fits, weights)]
            total = sum(np.dot(weight, fit.slope) for fit, weight in zip(fits, aligned))
            errors.append(disagreement(aligned, terms(aligned)) / max(total, signal))

        redone = terms([RESCALE * weight for weight in random_sums[0]]) / RESCALE - analytic[0]
        backward_noise = _norm(redone[np.isfinite(redone)])
        # Rounding the input is rounding too, and under a large offset it is most of it.
        values = max(value, slope, slope * self.magnitude / (step * self.size))
        is_backward_noisy = backward_noise > thresholds.NOISY_BACKWARD * step * noise
        is_quiet = noise < thresholds.FLAT * max(value, self.magnitude * _norm(np.concatenate(weights)))
        return StepTrial(
            step=step,
            error=max(errors) if np.isfinite(errors).all() else float("inf"),
            noise=noise / signal,
            backward_noise=backward_noise / signal if is_backward_noisy else 0.0,
            rounding=noise / max(values, noise),
            has_slope=has_slope,
            is_flat=not has_slope and is_quiet,
            moved=sum(fit.moved for fit in fits) / max(1, sum(np.count_nonzero(fit.value) for fit in fits)),
        )


class _Fit:
    """The parabolas of one output, flattened. Infinite and masked elements are left out."""

    def __init__(self, centre: np.ndarray, sums: np.ndarray, unit: float, input_size: float) -> None:
        self.shape = centre.shape
        residual = np.sqrt(np.mean(sums[1:] ** 2, axis=0))
        is_mask = np.abs(centre.ravel()) >= thresholds.ADDITIVE_MASK
        self.usable = np.isfinite(residual) & ~(is_mask & (residual == 0))
        self.value, self.slope, residual = (
            np.where(self.usable, part, 0.0) for part in (centre.ravel(), sums[0], residual)
        )
        moved = (residual > 0) | (self.slope != 0)
        self.moved = np.count_nonzero(moved & (self.value != 0))

        # One element's residual may be small by luck, so none counts as quieter than the typical one.
        ordinary = self.usable & ~is_mask
        ordinary = ordinary if ordinary.any() else self.usable
        typical = float(np.median(residual[ordinary & moved])) if (ordinary & moved).any() else 0.0
        floor = max(typical, unit * _rms(self.value[ordinary])) or unit * input_size
        self.noise = np.maximum(residual, np.maximum(unit * np.abs(self.value), floor))


def _weights(fits: list[_Fit]) -> list[np.ndarray]:
    """A weight for each element, inverse to its noise. None exceeds 1, so that float16 can hold them."""
    least = min(fit.noise[fit.usable].min() for fit in fits if fit.usable.any())
    return [np.where(fit.usable, least / fit.noise, 0.0) for fit in fits]


def _signs(random: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
    """Random values of either sign, from 0.5 to 1 in size: none is left out, and no two cancel exactly."""
    uniform = random.uniform(-0.5, 0.5, shape)
    return uniform + np.copysign(0.5, uniform)


def _is_symmetric(point: np.ndarray) -> bool:
    square = point.ndim >= 2 and point.shape[-1] == point.shape[-2]
    if not square or point.min() == point.max():
        return False
    return bool(np.abs(point - point.swapaxes(-1, -2)).max() <= 1e-6 * np.median(np.abs(point)))


def _mirrored(matrices: np.ndarray) -> np.ndarray:
    return np.tril(matrices) + np.tril(matrices, -1).swapaxes(-1, -2)


def _norm(values: np.ndarray | list[float]) -> float:
    largest = float(np.max(np.abs(values), initial=0.0))  # the square of a mask may overflow
    return largest * float(np.linalg.norm(np.ravel(values) / largest)) if largest else 0.0


def _rms(values: np.ndarray) -> float:
    return _norm(values) / max(1, values.size) ** 0.5


def _unit_round_off(tensor: torch.Tensor) -> float:
    return FORMATS[dtype_name(tensor)].unit


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    return np.array(on_cpu(tensor).double().numpy())


def _like(tensor: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    # Narrowed first, as the device may have no float64.
    return torch.from_numpy(np.array(array)).to(tensor.dtype).view(tensor.shape).to(tensor.device)
