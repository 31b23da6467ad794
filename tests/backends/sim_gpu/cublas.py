"""Matrix products, in TF32 where torch's switch allows it."""

import torch

from .device import kernel
from .kernels import in_float32


def narrowed(tensors, switch):
    """Rounded to TF32's 10 bits, if they are float32 and the switch allows it."""

    def to_tf32(tensor):
        return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    is_allowed = switch.fp32_precision == "tf32"
    return [to_tf32(t) if is_allowed and t.dtype == torch.float32 else t for t in tensors]


@kernel("mm", "bmm", "addmm", "baddbmm")
def product(op, *args, **kwargs):
    return in_float32(op, *args[:-2], *narrowed(args[-2:], torch.backends.cuda.matmul), **kwargs)
