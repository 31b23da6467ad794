"""The roundings inside fused attention, step by step as its algorithm makes them.

Scores and sums stay in the accumulator. The weights, and their gradients, are rounded to the operands' dtype
before the next product. The backward pass works the weights out again, from the stored log of their sum.
"""

from __future__ import annotations

import itertools
import math

import torch

from ..protocol import thresholds
from .kernel import Kernel, Variances, of_sum, swallowed


def variances_of_attention(kernel: Kernel) -> Variances:
    """One head at a time, since the scores of all would not fit in memory."""
    query, key = kernel.arguments["query"], kernel.arguments["key"]
    is_backward = "grad_out" in kernel.arguments
    variances = [torch.zeros_like(result) for result in kernel.results[: 3 if is_backward else 1]]
    for sample, index in itertools.product(range(query.size(0)), range(query.size(1))):
        shared = index * key.size(1) // query.size(1)  # several heads may use one key
        head = _Head(kernel, sample, index, shared)
        found = (
            head.backward(kernel.arguments["grad_out"][sample, index]) if is_backward else [head.forward()]
        )
        for variance, own, place in zip(variances, found, (index, shared, shared)):
            variance[sample, place] += own
    return variances


class _Head:
    def __init__(self, kernel: Kernel, sample: int, index: int, shared: int) -> None:
        given, self._inner = kernel.arguments, kernel.inner
        query = given["query"][sample, index]
        self._scale = given.get("scale") or query.size(1) ** -0.5
        self._query, self._key, self._value = (
            query,
            given["key"][sample, shared],
            given["value"][sample, shared],
        )
        scores = query @ self._key.T
        of_scores = of_sum(scores, query**2 @ self._key.T**2, query.size(1)).mul_(self._scale**2)
        scores.mul_(self._scale)
        if given.get("attn_mask") is not None:
            scores += given["attn_mask"].expand(*given["query"].shape[:3], -1)[sample, index]
        if given.get("is_causal"):
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu_(1), -math.inf)
        log_sum = scores.logsumexp(1, keepdim=True)
        self._weights = scores.softmax(1).nan_to_num_(0)
        self._count = (self._weights > 0).sum(1, keepdim=True).to(query)
        exponents = scores.clamp_(-thresholds.ADDITIVE_MASK, thresholds.ADDITIVE_MASK).square_()
        # Relative variances: of each weight apart, and of all in a row together.
        self._apart = of_scores.add_(exponents).add_(thresholds.FAST_EXPONENTIAL**2).mul_(self._inner)
        log_sum.clamp_(-thresholds.ADDITIVE_MASK, thresholds.ADDITIVE_MASK)
        self._together = (log_sum**2 + self._count / 3 + swallowed(self._weights, 1, kernel)) * self._inner
        self._out = self._weights @ self._value

    def forward(self) -> torch.Tensor:
        return self._in_accumulator() + self._weights**2 @ self._value**2

    def _in_accumulator(self) -> torch.Tensor:
        """The output's variance, without the rounding of the weights."""
        squares, value, out = self._weights**2, self._value, self._out
        moved = squares * self._apart
        # A weight that grows takes from the others, so what counts is its value's distance from the output.
        by_weights = moved @ value**2 - 2 * out * (moved @ value) + out**2 * moved.sum(1, keepdim=True)
        terms = squares @ value**2
        return by_weights.abs() + self._together * out**2 + of_sum(out, terms, self._count) * self._inner

    def backward(self, gradient: torch.Tensor) -> list[torch.Tensor]:
        """The variances of the gradients of the query, the key and the value."""
        weights, query, key, inner = self._weights, self._query, self._key, self._inner
        squares, rows, width = weights**2, query.size(0), gradient.size(1)
        of_weights = gradient @ self._value.T
        # Where one weight is near 1, its gradient and this mean cancel, and each was rounded on its own.
        mean = (gradient * self._out).sum(1, keepdim=True)
        mean_terms = ((gradient * self._out) ** 2).sum(1, keepdim=True)
        of_scores = weights * (of_weights - mean)
        score_squares = of_scores**2
        in_mean = of_sum(mean, mean_terms, width) * inner + self._together * mean**2
        in_mean += (gradient**2 * self._in_accumulator()).sum(1, keepdim=True)
        own = of_sum(of_weights, gradient**2 @ self._value.T**2, width).mul_(squares).mul_(inner)
        own += score_squares * (self._apart + 1)

        by_query, by_key, by_value = of_scores @ key, of_scores.T @ query, weights.T @ gradient
        in_query = own @ key**2 + in_mean * (weights @ key) ** 2 + self._together * by_query**2
        in_query += of_sum(by_query, score_squares @ key**2, self._count) * inner
        in_key = (own + squares * in_mean + score_squares * self._together).T @ query**2
        in_key += of_sum(by_key, score_squares.T @ query**2, rows) * inner
        in_value = (squares * (self._apart + self._together + 1)).T @ gradient**2
        in_value += of_sum(by_value, squares.T @ gradient**2, rows) * inner
        return [in_query * self._scale**2, in_key * self._scale**2, in_value]
