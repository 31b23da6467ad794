"""Each op of `experiment=operators`, in this process: as it is, and with a wrong factor on its gradients.

    python benchmarks/operators.py float32 bfloat16     # needs the package expecttest

It prints each op that is not passed when healthy, and each that is passed when faulty.
"""

import sys
import warnings
from collections import Counter
from typing import Any

import torch

from parity_runner import compare
from parity_runner.verdicts import PASSES
from parity_runner.worker.models import Source, from_op
from parity_runner.worker.protocol.errors import SetupError
from parity_runner.worker.protocol.schema import Job, Model

SIZES = {"float32": 1e-4, "bfloat16": 0.05}


def plant(sample: torch.nn.Module, dtype: str) -> None:
    def spoilt(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == getattr(torch, dtype) and tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(lambda grad: (grad.float() * (1 + SIZES[dtype])).to(grad.dtype))
        return tensor

    def before(module: torch.nn.Module, args: Any) -> Any:
        return tuple(map(spoilt, args))

    sample.register_forward_pre_hook(before)


def verdict_of(source: Source, dtype: str) -> str:
    inputs = source.make_batch().args
    return compare(source.model, inputs, dtype=dtype, backward=source.has_backward, threads=1).verdict


def score(dtype: str) -> None:
    healthy, faulty = Counter[str](), Counter[str]()
    for name, info in from_op.checkable_ops().items():
        if not info.supports_dtype(getattr(torch, dtype), "cpu"):
            continue
        try:
            source = from_op.load(Model(name=name), Job(dtype=dtype))
            verdict = verdict_of(source, dtype)
        except SetupError:
            verdict = "error"
        healthy[verdict] += 1
        if verdict not in PASSES:
            print(f"    healthy {name}: {verdict}", flush=True)
        elif source.has_backward:
            for sample in source.model.children():
                plant(sample, dtype)
            verdict = verdict_of(source, dtype)
            faulty[verdict] += 1
            if verdict in PASSES:
                print(f"    missed {name}", flush=True)
    print(f"{dtype}, healthy: {dict(healthy)}\n{dtype}, wrong by {SIZES[dtype]:g}: {dict(faulty)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or SIZES:
        score(name)
