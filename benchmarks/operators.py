"""Each op in torch's own table of test samples, on its largest sample: as it is, and with a wrong backward.

    python benchmarks/operators.py float32 bfloat16     # needs the package expecttest

It prints each op that is not passed when healthy, and each that is passed when faulty.
"""

import sys
import warnings
from collections import Counter
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

from parity_runner import compare
from parity_runner.worker.base import nest

SIZES = {torch.float32: 1e-4, torch.bfloat16: 0.05}
PASSES = ("round_off", "identical")


def is_checkable(op: Any, dtype: torch.dtype) -> bool:
    """`empty` and its kin return whatever the memory held, and the jiterator needs a GPU."""
    has_kernels = op.supports_dtype(dtype, "cpu") and op.supports_dtype(torch.float64, "cpu")
    return has_kernels and not any(word in op.name for word in ("empty", "jiterator"))


def largest_sample(op: Any, dtype: torch.dtype, backward: bool) -> Any:
    torch.manual_seed(0)
    samples = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", dtype, requires_grad=backward)]
    return max(samples, key=lambda sample: sum(t.numel() for _, t in nest.tensors_in(sample)), default=None)


def verdict_of(op: Any, sample: Any, dtype: torch.dtype, backward: bool, fault: float) -> str:
    differentiable = {name for name, tensor in nest.tensors_in(sample) if tensor.requires_grad}

    def prepared(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in differentiable:
            return tensor.detach()
        if fault and tensor.dtype == dtype and tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(lambda grad: (grad.float() * (1 + fault)).to(dtype))
        return tensor

    def function(*given: Any) -> Any:
        first, args, kwargs = nest.mapped(given, prepared)
        return op.op(first, *args, **kwargs)

    inputs = nest.mapped(sample, lambda name, tensor: tensor.detach())
    return compare(function, inputs, dtype=dtype, backward=backward, threads=1).verdict


def score(dtype: torch.dtype) -> None:
    healthy, faulty = Counter[str](), Counter[str]()
    for op in (op for op in op_db if is_checkable(op, dtype)):
        backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        sample = largest_sample(op, dtype, backward)
        if sample is None:
            continue
        verdict = verdict_of(op, sample, dtype, backward, 0.0)
        healthy[verdict] += 1
        if verdict not in PASSES:
            print(f"    healthy {op.full_name}: {verdict}", flush=True)
        elif any(tensor.requires_grad and tensor.dtype == dtype for _, tensor in nest.tensors_in(sample)):
            verdict = verdict_of(op, sample, dtype, backward, SIZES[dtype])
            faulty[verdict] += 1
            if verdict in PASSES:
                print(f"    missed {op.full_name}", flush=True)
    print(f"{dtype}, healthy: {dict(healthy)}\n{dtype}, wrong by {SIZES[dtype]:g}: {dict(faulty)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or ("float32", "bfloat16"):
        score(getattr(torch, name))
