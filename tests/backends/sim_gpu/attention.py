"""Fused attention, as on an H100. Unless nondeterminism is an error, and not only a warning, half precision
goes to cuDNN, and no backward pass repeats.
"""

import math

import torch
from host_memory import aten

from .device import composite, kernel
from .kernels import in_any_order

_BLOCK = 32  # keys
_ERROR = 2  # of torch's deterministic debug modes


@composite("scaled_dot_product_attention")
def choose_kernel(q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
    if enable_gqa:
        k, v = (t.repeat_interleave(q.size(-3) // t.size(-3), -3) for t in (k, v))
    if q.dtype == torch.float64 or not torch.backends.cuda.mem_efficient_sdp_enabled():
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, scale=scale)[0]
    may_vary = torch.get_deterministic_debug_mode() != _ERROR
    if q.dtype != torch.float32 and may_vary and torch.backends.cuda.cudnn_sdp_enabled():
        return aten._scaled_dot_product_cudnn_attention(
            q, k, v, mask, True, dropout_p, is_causal, scale=scale
        )[0]
    return aten._scaled_dot_product_efficient_attention(
        q, k, v, mask, True, dropout_p, is_causal, scale=scale
    )[0]


def _scores(q, k, bias, is_causal, scale):
    scores = q.float() @ k.float().mT * scale + (0 if bias is None else bias.float())
    return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf) if is_causal else scores


def _kept(scores, rate, seed):
    generator = torch.Generator().manual_seed(int(seed))
    return (torch.rand(scores.shape, generator=generator) >= rate) / (1 - rate)


def _rounded(values, dtype):
    """Tensor cores take their operands in the narrow dtype."""
    return values.to(dtype).float()


@kernel("_scaled_dot_product_efficient_attention")
def forward(op, q, k, v, bias, wants_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    scores = _scores(q, k, bias, is_causal, scale or q.size(-1) ** -0.5)
    seed = torch.randint(2**31, ()) if dropout_p else torch.tensor(0)
    output = _rounded(scores.softmax(-1) * _kept(scores, dropout_p, seed), q.dtype) @ v.float()
    return output.to(q.dtype), scores.logsumexp(-1), seed, torch.tensor(0)


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn_forward(op, q, k, v, bias, wants_sums, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    y, log_sums, seed, offset = forward(op, q, k, v, bias, wants_sums, dropout_p, is_causal, scale=scale)
    return y, log_sums, None, None, q.size(-2), k.size(-2), seed, offset, None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(op, dy, q, k, v, y, log_sums, seed, offset, bias, *rest, scale=None):
    *_, dropout_p, is_causal = rest
    given = (dy, q, k, v, bias, y, log_sums, seed, offset, dropout_p, [True] * 3 + [False], is_causal)
    return backward(op, *given, scale=scale)[:3]


@kernel("_scaled_dot_product_efficient_attention_backward")
def backward(
    op, dy, q, k, v, bias, y, log_sums, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None
):
    scale = scale or q.size(-1) ** -0.5
    scores, dy = _scores(q, k, bias, is_causal, scale), dy.float()
    weights, kept = (scores - log_sums[..., None]).exp(), _kept(scores, dropout_p, seed)
    d_scores = _rounded(weights * (dy @ v.float().mT * kept - (dy * y).sum(-1, True)), q.dtype)
    shares = [
        s @ keys.float() for s, keys in zip(d_scores.split(_BLOCK, -1), k.split(_BLOCK, -2), strict=True)
    ]
    is_ordered = torch.get_deterministic_debug_mode() == _ERROR and "cudnn" not in str(op)
    order = range(len(shares)) if is_ordered else in_any_order(len(shares))
    dq, dk = sum(shares[block] for block in order) * scale, d_scores.mT @ q.float() * scale
    dv = _rounded(weights * kept, q.dtype).mT @ dy
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), d_scores.to(q.dtype) if wanted[3] else None
