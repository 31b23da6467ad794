"""The ports' few operations, for torch tensors and JAX arrays alike. Images are channels last."""

import importlib

import torch
import torch.nn.functional as F


def _jax():
    return importlib.import_module("jax")


def _either(in_torch, in_jax):
    def run(x, *args):
        first = x[0] if isinstance(x, list) else x
        return in_torch(x, *args) if torch.is_tensor(first) else in_jax(_jax(), x, *args)

    return run


def _as_planes(function):
    return lambda x, *args: function(x.permute(0, 3, 1, 2), *args).permute(0, 2, 3, 1)


like = _either(lambda x, values: torch.as_tensor(values).to(x), lambda j, x, v: j.numpy.asarray(v, x.dtype))
swapped = _either(torch.transpose, lambda j, x, a, b: x.swapaxes(a, b))
joined = _either(torch.cat, lambda j, xs, axis: j.numpy.concatenate(xs, axis))
frozen = _either(torch.detach, lambda j, x: j.lax.stop_gradient(x))
softmax = _either(torch.softmax, lambda j, x, axis: j.nn.softmax(x, axis))
sigmoid = _either(torch.sigmoid, lambda j, x: j.nn.sigmoid(x))
tanh = _either(torch.tanh, lambda j, x: j.numpy.tanh(x))
erf = _either(torch.erf, lambda j, x: j.lax.erf(x))
relu = _either(F.leaky_relu, lambda j, x, slope: j.numpy.where(x > 0, x, slope * x))
padded = _either(
    _as_planes(lambda x, before, after, mode: F.pad(x, (before, after) * 2, mode)),
    lambda j, x, before, after, mode: j.numpy.pad(x, [(0, 0), *[(before, after)] * 2, (0, 0)], mode),
)
convolved = _either(
    _as_planes(lambda x, kernel, stride: F.conv2d(x, kernel.permute(3, 2, 0, 1), None, stride)),
    lambda j, x, kernel, stride: j.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    ),
)
pooled = _either(
    _as_planes(lambda x, size: F.max_pool2d(x, size, 2)),
    lambda j, x, size: j.lax.reduce_window(
        x, -float("inf"), j.lax.max, (1, size, size, 1), (1, 2, 2, 1), "VALID"
    ),
)
