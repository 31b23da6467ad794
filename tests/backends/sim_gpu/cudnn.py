"""Convolutions, BatchNorm and RNNs, under the names and with the limits that cuDNN gives them."""

import functools

import torch
from host_memory import aten

from .cublas import narrowed
from .device import composite, drawing_from, generators, kernel, launched_on
from .kernels import in_float32

RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in the order of cuDNN's numbers for them

_dropout_streams = [torch.Generator() for _ in generators]


@kernel("convolution")
def convolution(op, x, weight, *rest):
    return in_float32(op, *narrowed((x, weight), torch.backends.cudnn.conv), *rest)


@kernel("convolution_backward")
def convolution_backward(op, gradient, x, weight, *rest):
    operands = narrowed((gradient, x, weight), torch.backends.cudnn.conv)
    bias_gradient = gradient.sum((0, *range(2, gradient.dim()))) if rest[-1][2] else None
    return *in_float32(op, *operands, *rest)[:2], bias_gradient


@composite("batch_norm")
def batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled):
    suits = cudnn_enabled and training and weight is not None and x.dtype in (torch.float32, torch.float64)
    op = aten.cudnn_batch_norm if suits else aten.native_batch_norm
    return op(x, weight, bias, mean, variance, training, momentum, eps)[0]


@kernel("cudnn_batch_norm")
def cudnn_batch_norm(op, *args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def cudnn_batch_norm_backward(op, x, gradient, weight, mean, variance, saved_mean, saved_scale, eps, reserve):
    statistics = (mean, variance, saved_mean, saved_scale)
    return aten.native_batch_norm_backward(gradient, x, weight, *statistics, True, eps, [True] * 3)


def _run_without_cudnn(mode, x, state, weights, layers, dropout, train, bidirectional, batch_first):
    """A layer at a time, with the device's ordinary dropout between them."""
    count, width, states = len(weights) // layers, 1 + bidirectional, []
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer else x
        own = [s if s is None else s[layer * width :][:width] for s in state]
        options = (weights[layer * count :][:count], 1, 0.0, train, bidirectional, batch_first)
        x, *after = _run_cudnn(mode, x, [], own, *options)
        states.append(after)
    return x, *map(torch.cat, zip(*states, strict=True))


def _run_rnn(mode, x, batch_sizes, state, weights, layers, dropout, train, bidirectional, batch_first):
    state = state if mode == "lstm" else [state, None]
    if not torch.backends.cudnn.enabled and not batch_sizes:
        return _run_without_cudnn(mode, x, state, weights, layers, dropout, train, bidirectional, batch_first)
    return _run_cudnn(
        mode, x, batch_sizes, state, weights, layers, dropout, train, bidirectional, batch_first
    )


def _run_cudnn(mode, x, batch_sizes, state, weights, layers, dropout, train, bidirectional, batch_first):
    if torch.is_autocast_enabled("sim"):  # in float16, whichever dtype autocast was given
        x, state, weights = (
            x.half(),
            [s if s is None else s.half() for s in state],
            [w.half() for w in weights],
        )
    per_layer = len(weights) // (layers * (1 + bidirectional))
    sizes = (state[0].size(-1), 0, layers)
    options = (batch_first, dropout, train, bidirectional, batch_sizes, None)
    results = aten._cudnn_rnn(x, weights, per_layer, None, *state, RNN_MODES.index(mode), *sizes, *options)
    return results[: 3 if mode == "lstm" else 2]


def _padded_rnn(mode, x, state, weights, has_biases, *options):
    return _run_rnn(mode, x, [], state, weights, *options)


def _packed_rnn(mode, x, batch_sizes, state, weights, has_biases, *options):
    return _run_rnn(mode, x, batch_sizes.tolist(), state, weights, *options, False)


for rnn_mode in RNN_MODES:
    composite(f"{rnn_mode}.input")(functools.partial(_padded_rnn, rnn_mode))
    composite(f"{rnn_mode}.data")(functools.partial(_packed_rnn, rnn_mode))


def _rnn_on_cpu(x, weights, per_layer, h, c, mode, hidden, projection, layers, batch_first, *options):
    dropout, train, bidirectional, batch_sizes = options[:4]
    wide = torch.promote_types(x.dtype, torch.float32)
    state = h.to(wide) if c is None else (h.to(wide), c.to(wide))
    common = (state, [w.to(wide) for w in weights], per_layer == 4, layers, dropout, train, bidirectional)
    args = (torch.tensor(batch_sizes), *common) if batch_sizes else (*common, batch_first)
    return [result.to(x.dtype) for result in getattr(torch, RNN_MODES[mode])(x.to(wide), *args)]


@kernel("_cudnn_rnn")
def cudnn_rnn(op, x, weights, per_layer, flat_weights, *rest):
    x, *weights = narrowed((x, *weights), torch.backends.cudnn.rnn)
    generator, stream = generators[launched_on[0]], _dropout_streams[launched_on[0]]
    dropout, train = rest[7:9]
    if dropout and train and generator.was_set:  # its masks come from a stream of its own
        generator.was_set = False
        stream.manual_seed(int(torch.randint(2**31, ())))
    reserve = stream.get_state()  # from which the backward pass gets the same masks
    with drawing_from(stream):
        output, h, *c = _rnn_on_cpu(x, weights, per_layer, *rest)
    return output, h, c[0] if c else x.new_empty(0), reserve, x.new_empty(0)


@kernel("_cudnn_rnn_backward")
def cudnn_rnn_backward(op, x, weights, per_layer, flat_weights, h, c, output, dy, dh, dc, *options):
    if not options[6]:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    autograd_on = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd_on, torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.set_rng_state(options[10])
        leaves = [t if t is None else t.detach().requires_grad_() for t in (x, h, c, *weights)]
        results = _rnn_on_cpu(leaves[0], leaves[3:], per_layer, *leaves[1:3], *options)
        used = [pair for pair in zip(results, (dy, dh, dc), strict=False) if pair[1] is not None]
        torch.autograd.backward(*zip(*used, strict=True))
    gradients = [leaf if leaf is None else leaf.grad for leaf in leaves]
    return *gradients[:3], gradients[3:]
