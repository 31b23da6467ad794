"""How much the roundings inside a kernel move each element of its results."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from ..base import compat
from ..base.tensors import is_real, random_like
from ..observe import draws
from ..protocol import thresholds
from .attention import variances_of_attention
from .jitter import CANCELS_IN_TAIL, Jitter
from .kernel import Kernel, Variances, of_sum, swallowed

# Activations and losses, and their backward passes.
_OF_SEVERAL_STEPS = (
    r"lu(_backward)?$|sigmoid|logit|softplus_|tanh_|mish|swish|entropy|(?<!nll)_loss|logaddexp|logsumexp|lerp"
)
WITH_CELLS = ("grid_sampler_2d", "grid_sampler_3d", "histc")
# Variances are resampled linearly, since a cubic's negative weights would cancel them.
_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}


def _sums(kernel: Kernel) -> Variances:
    """Each element is a sum of products. On squared operands the op gives the sum of its terms' squares."""
    squares, counts = kernel.run_on(torch.square), kernel.run_on(lambda t: (t != 0).to(t.dtype))
    return [
        of_sum(result, each.abs_(), count.abs_()).mul_(kernel.inner) if is_real(result) else None
        for result, each, count in zip(kernel.results, squares, counts)
    ]


def _means(kernel: Kernel) -> Variances:
    result = kernel.results[0]
    count = max(kernel.arguments["self"].numel() // max(result.numel(), 1), 1)
    return [of_sum(result, kernel.run_on(torch.square)[0] / count, count) * kernel.inner]


def _statistics(kernel: Kernel) -> Variances:
    """A norm, or a softmax's backward pass, first sums its operands, in ways that differ between kernels.

    A sum's rounding does about as much as an error in each of its terms, and in its total.
    """
    tensors = [t for t in (*kernel.arguments.values(), *kernel.results) if is_real(t) and t.numel()]
    largest = max(tensors, key=torch.numel)
    count = largest.numel() // min(map(torch.numel, tensors))
    if "softmax" in kernel.family and largest.dim():
        count = largest.size(kernel.arguments["dim"])
    generator, step = np.random.RandomState(0), _gentle_step(largest)

    def moved(values: torch.Tensor) -> torch.Tensor:
        is_summed = values.numel() == largest.numel()
        return _signs(values, generator).mul_(step).add_(1).mul_(values) if is_summed else values.clone()

    slopes = _mean_squares(kernel, [kernel.run_on(moved) for _ in range(thresholds.KERNEL_DRAWS)])
    return [
        None if each is None else of_sum(result, 3 * each / step**2, count) * kernel.inner
        for result, each in zip(kernel.results, slopes)
    ]


def _layer_norm(kernel: Kernel) -> Variances:
    """It scales the values and their mean before it subtracts them, so even equal ones leave a remainder."""
    (of_output, *others), weight = _statistics(kernel), kernel.arguments["weight"]
    scaled = kernel.arguments["input"] * kernel.results[2] * (1 if weight is None else weight)
    return [of_output + 2 * scaled**2 * kernel.inner, *others]


def _by_formula(formula: Callable[..., Any], kernel: Kernel) -> Variances:
    """A kernel with no rule of its own may round each step of torch's formula, such as 1 - sigmoid(x)."""
    step, runs = _gentle_step(kernel.results[0]), []
    for seed in range(thresholds.KERNEL_DRAWS + 1):
        with compat.handling_ops([Jitter(None, kernel.precision, step, seed)] if seed else []):
            runs.append(compat.op_results(kernel.call(formula)))
    found = _mean_squares(replace(kernel, results=runs[0]), runs[1:])
    return [None if each is None else each / (step * thresholds.ONE_ROUNDING) ** 2 for each in found]


def _softmax(kernel: Kernel) -> Variances:
    """A whole row shares the error of its sum, whose log torch's CPU kernel rounds to the result's dtype."""
    result, dim, is_log = kernel.results[0], kernel.arguments["dim"], "log" in kernel.family
    weights = result.exp() if is_log else result
    count = result.size(dim) if result.dim() else 1
    of_row = (count / 3 + thresholds.APPROXIMATED**2 + swallowed(weights, dim, kernel)) * kernel.inner
    if not is_log:
        return [of_row * result**2]
    return [(of_row + 1 + result.amax(dim, keepdim=True) ** 2).expand_as(result)]


def _approximated(kernel: Kernel) -> Variances:
    """Such a function is a polynomial, or a table, that is a few roundings off in the same way each time.

    One that ends in a factor such as 1 + erf(x) is that accurate only next to 1.
    """
    given = next(iter(kernel.arguments.values())) if kernel.family in CANCELS_IN_TAIL else kernel.results[0]
    return [(given * thresholds.APPROXIMATED) ** 2 * kernel.inner]


def _gentle_step(values: torch.Tensor) -> float:
    return thresholds.GENTLE_JITTER if values.dtype == torch.float64 else thresholds.GENTLE_IN_FLOAT32


def _signs(like: torch.Tensor, generator: np.random.RandomState) -> torch.Tensor:
    return (random_like(like, generator) < 0).to(like).mul_(2).sub_(1)


def _alternating(like: torch.Tensor, dim: int) -> torch.Tensor:
    return (1 - torch.arange(like.size(dim)) % 2 * 2).to(like).view(-1, *[1] * (like.dim() - 1 - dim))


def _mean_squares(kernel: Kernel, runs: Sequence[list[Any]]) -> Variances:
    """For each result, the mean square of its distance from those of other runs."""
    return [
        sum(((run[index] - result) ** 2 for run in runs), torch.zeros_like(result)) / len(runs)
        if is_real(result)
        else None
        for index, result in enumerate(kernel.results)
    ]


def _resampling(kernel: Kernel) -> Variances:
    """The place at which it samples is rounded, by more the further it is from the origin.

    The result then moves along the slope of the image. The backward pass spills into the neighbours instead.
    """
    given, is_backward = next(iter(kernel.arguments.values())), "backward" in kernel.family
    image, mode, corners = given, _LINEAR[given.dim()], kernel.arguments["align_corners"]
    if is_backward:
        linear = getattr(torch.ops.aten, f"upsample_{mode}{given.dim() - 2}d_backward")
        spread = linear(given**2, given.shape[2:], kernel.results[0].shape, corners)
        image = torch.max(kernel.run_on(torch.square)[0].abs(), spread)
    variance = torch.zeros_like(image)
    for dim in range(2, image.dim()):
        size = image.size(dim)
        first, second = image.narrow(dim, 0, size - 1), image.narrow(dim, 1, size - 1)
        places = torch.arange(1, size).to(image).view(-1, *[1] * (image.dim() - 1 - dim))
        between = (first + second if is_backward else (second - first) ** 2) * places**2
        for start in (0, 1):
            variance.narrow(dim, start, size - 1).add_(between)
    if not is_backward:
        variance = functional.interpolate(
            variance, kernel.results[0].shape[2:], mode=mode, align_corners=corners
        )
    return [variance * (thresholds.PLACE_ROUNDINGS * kernel.inner)]


def _placing(name: str, origin: Callable[[Kernel], float]) -> Callable[[Kernel], Variances]:
    """The rule for a kernel that works out from the argument `name` in which cell or bin each point falls.

    Points are really moved, both ways and as far as rounding can, so that all that can change cells do.
    """

    def rule(kernel: Kernel) -> Variances:
        points, generator = kernel.arguments[name], np.random.RandomState(0)
        reach = (points.abs() + origin(kernel)) * (thresholds.PLACE_REACH * kernel.precision.unit)
        # All together, as equal points go; each against its neighbours; and at random.
        signs = [1, *(_alternating(points, dim) for dim in range(points.dim())), _signs(points, generator)]
        moves = [reach * each for each in signs]
        runs = [kernel.run({name: points + way * move}) for move in moves for way in (1, -1)]
        return [
            torch.stack([(run[index] - result) ** 2 for run in runs]).amax(0) / kernel.precision.unit**2
            if is_real(result)
            else None
            for index, result in enumerate(kernel.results)
        ]

    return rule


def _lowest_bin(kernel: Kernel) -> float:
    return abs(kernel.arguments.get("min") or float(kernel.arguments["self"].min()))


_RULES: Sequence[tuple[str, Callable[[Kernel], Variances]]] = (
    (r"_scaled_dot_product_flash_attention_for_cpu(_backward)?", variances_of_attention),
    (
        r"(add|b|badd|addb)?mm|(add)?mv|v?dot|convolution(_backward)?|sum|nansum|cumsum"
        r"|index_add|scatter_add|embedding_dense_backward",
        _sums,
    ),
    (r"mean", _means),
    (r"_(log_|safe_)?softmax", _softmax),
    (r"native_layer_norm", _layer_norm),
    (
        r".*(layer|batch|group|rms|vector|weight)_norm.*|norm|.*softmax_backward_data|(var|std)(_mean)?",
        _statistics,
    ),
    (
        "|".join([*CANCELS_IN_TAIL, r"exp2?|log|tanh|sigmoid|erf|sin|cos|pow|rsqrt|silu|softplus"]),
        _approximated,
    ),
    (r"_?upsample_(bi|tri)?(linear|cubic|lanczos).*", _resampling),
    (r"grid_sampler_\dd(_backward)?", _placing("grid", lambda kernel: 1.0)),
    (r"histc", _placing("self", _lowest_bin)),
)


@functools.lru_cache(maxsize=None)
def rule_of(op: Any) -> Callable[[Kernel], Variances] | None:
    family = compat.op_family(op)
    own = next((rule for pattern, rule in _RULES if re.fullmatch(pattern, family)), None)
    has_steps = re.search(_OF_SEVERAL_STEPS, family) and not (compat.op_writes(op) or draws.may_draw(op))
    formula = None if own or not has_steps else compat.decomposition_of(op)
    return own or (formula and functools.partial(_by_formula, formula))
