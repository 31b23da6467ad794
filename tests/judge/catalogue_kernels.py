"""The arithmetic that the catalogue's programs are made of."""

import functools

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils._mode_utils import no_dispatch

# Layers


class Formula(nn.Module):
    """The same code in every dtype."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Kernel(nn.Module):
    """`formula` in float64, and `kernel` below that. Like a real kernel, it shows none of its ops."""

    def __init__(self, formula, kernel):
        super().__init__()
        self.formula, self.kernel = formula, kernel

    def forward(self, *inputs):
        if inputs[0].dtype == torch.float64:
            return self.formula(*inputs)
        with no_dispatch():
            result = self.kernel(*inputs)
        return result.clone()


class SpoiltGradient(nn.Module):
    """Below float64, its input's gradient goes through `spoil`."""

    def __init__(self, function, spoil):
        super().__init__()
        self.function, self.spoil = function, spoil

    def forward(self, x):
        if x.dtype != torch.float64 and x.requires_grad:
            x = x * 1
            x.register_hook(self.spoil)
        return self.function(x)


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias, add_up):
        ctx.add_up = add_up
        return x + bias

    @staticmethod
    def backward(ctx, gradient):
        with no_dispatch():
            total = ctx.add_up(gradient)
        return gradient, total.clone(), None


class Bias(nn.Module):
    """Below float64, `add_up` sums its gradient."""

    def __init__(self, width, add_up):
        super().__init__()
        self.bias, self.add_up = nn.Parameter(torch.randn(width)), add_up

    def forward(self, x):
        return x + self.bias if x.dtype == torch.float64 else _AddBias.apply(x, self.bias, self.add_up)


class _Choose(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, spoil):
        best = torch.from_numpy((x * 1.1 + 4).double().numpy().argmax(1))
        best = best if x.dtype == torch.float64 else spoil(best)
        ctx.mark_non_differentiable(best)
        return x * 2, best

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * 2, None


def hidden_argmax(spoil):
    """It decides in numpy, where the reference cannot follow."""
    return Formula(lambda x: _Choose.apply(x, spoil))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        shifted = x * 1.1 - 0.7
        ctx.is_open = torch.from_numpy(shifted.double().numpy() > 0)
        ctx.slope = 1.1 * (1 if x.dtype == torch.float64 else factor)
        return shifted * ctx.is_open

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.is_open * ctx.slope, None


def hidden_relu(factor):
    """It decides in numpy too. Below float64, its gradient is times `factor`."""
    return Formula(lambda x: _Gate.apply(x, factor))


class WhenTraced(nn.Module):
    """Stands for a layer that a compiler rewrites."""

    def __init__(self, eager, traced, only_in=None):
        super().__init__()
        self.eager, self.traced, self.only_in = eager, traced, only_in

    def forward(self, x):
        if self.only_in not in (None, x.dtype):
            raise NotImplementedError(f"There is no kernel for {x.dtype}.")
        return self.traced(x) if torch.jit.is_tracing() else self.eager(x)


# Sums over the first dimension


def total(terms):
    return terms.sum(0)


def in_sequence(terms, accumulator=None):
    """On vectors, the CPU's index_add adds term by term in their own dtype."""
    rows, columns = terms.shape
    flat = terms.flatten().to(accumulator or terms.dtype)
    return flat.new_zeros(columns).index_add_(0, torch.arange(columns).repeat(rows), flat).to(terms.dtype)


def pairwise(terms):
    while len(terms) > 1:
        terms = terms[::2] + terms[1::2]
    return terms[0]


def in_float32(add_up):
    return lambda terms: add_up(terms.float()).to(terms.dtype)


def as_atomic_adds(lost=0):
    """In another order in each call. The `lost` terms that come first are overwritten."""
    generator = np.random.default_rng(0)
    return lambda terms: in_sequence(terms[generator.permutation(len(terms))[lost:]])


def within_one(add_up):
    """It checks its input, and so refuses nudged data."""

    def checked(terms):
        if terms.abs().max() > 1:
            raise ValueError("Each term must lie between -1 and 1.")
        return add_up(terms)

    return checked


# Convolutions and products


@functools.cache
def _toom_cook(tile):
    """The transforms of the output, the filter and the input, for a filter of three."""
    points = torch.tensor([0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 1 / 3, -1 / 3], dtype=torch.float64)[: tile + 1]

    def evaluation(degrees):
        at_infinity = torch.eye(degrees, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(degrees), at_infinity])

    return evaluation(tile).T, evaluation(3), torch.linalg.inv(evaluation(tile + 2)).T


def winograd(x, weight, tile):
    to_output, of_filter, of_input = (each.to(x.dtype) for each in _toom_cook(tile))
    tiles = x.unfold(2, tile + 2, tile).unfold(3, tile + 2, tile)
    products = torch.einsum(
        "ncyxij,ocij->noyxij", of_input @ tiles @ of_input.T, of_filter @ weight @ of_filter.T
    )
    return (to_output @ products @ to_output.T).transpose(3, 4).flatten(4).flatten(2, 3)


def by_fft(x, weight):
    size = x.shape[2:]
    spectrum = torch.einsum("ncij,ocij->noij", torch.fft.rfft2(x), torch.fft.rfft2(weight, size).conj())
    return torch.fft.irfft2(spectrum, size)[..., :-2, :-2]


def strassen(left, right, levels):
    if not levels:
        return left @ right
    (a, b, c, d), (e, f, g, h) = ([q for half in m.chunk(2) for q in half.chunk(2, 1)] for m in (left, right))
    pairs = ((a + d, e + h), (c + d, e), (a, f - h), (d, g - e), (a + b, h), (c - a, e + f), (b - d, g + h))
    p, q, r, s, t, u, v = (strassen(*pair, levels - 1) for pair in pairs)
    return torch.cat([torch.cat([p + s - t + v, r + t], 1), torch.cat([q + s, p - q + r + u], 1)])


def attention(packed):
    return functional.scaled_dot_product_attention(*packed)


def normalised(x):
    return functional.batch_norm(x, None, None, training=True)


# Ways to spoil a tensor


def with_bits(values, bits, to_whole=torch.round):
    mantissa, exponent = torch.frexp(values.double())
    return torch.ldexp(to_whole(mantissa * 2**bits) / 2**bits, exponent).to(values.dtype)


def scaled(values, by, where=...):
    spoilt = values.to(torch.float64, copy=True)
    spoilt[where] *= 1 + by
    return spoilt.to(values.dtype)
