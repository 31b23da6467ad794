"""Each op of `experiment=operators`, in this process: as it is, and with a wrong factor on its gradients.

    python benchmarks/operators.py float32 bfloat16     # needs the package expecttest

It lists each op that is not passed when healthy, and each that is passed when faulty. Each finished op is a
line in outputs/operators/, so a stopped benchmark goes on where it was. Several processes share the ops.
"""

import argparse
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from resumable import Case, finished, run_once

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


def verdict_of(source: Source, dtype: str, device: str) -> str:
    keys = {"dtype": dtype, "device": device, "backward": source.has_backward, "threads": 1}
    return compare(source.model, source.make_batch().args, **keys).verdict


def run(name: str, dtype: str, device: str) -> Case:
    try:
        source = from_op.load(Model(name=name), Job(dtype=dtype))
    except SetupError:
        return {"verdict": "error"}
    result = {"verdict": verdict_of(source, dtype, device)}
    if result["verdict"] in PASSES and source.has_backward:
        for sample in source.model.children():
            plant(sample, dtype)
        result["faulty"] = verdict_of(source, dtype, device)
    return result


def print_table(results: list[Case], dtype: str) -> None:
    for result in results:
        if result["verdict"] not in PASSES:
            print(f"    healthy {result['case']['name']}: {result['verdict']}")
        elif result.get("faulty") in PASSES:
            print(f"    missed {result['case']['name']}")
    healthy, faulty = (Counter(r[key] for r in results if key in r) for key in ("verdict", "faulty"))
    print(f"{dtype}, healthy: {dict(healthy)}\n{dtype}, wrong by {SIZES[dtype]:g}: {dict(faulty)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dtypes", nargs="*", default=list(SIZES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=Path("outputs/operators"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    kind = torch.device(args.device).type
    for dtype in args.dtypes:
        ops = from_op.checkable_ops().items()
        cases = [
            {"name": name, "dtype": dtype}
            for name, info in ops
            if info.supports_dtype(getattr(torch, dtype), kind)
        ]
        path = args.folder / f"{kind}_{dtype}.jsonl"
        run_once(path, cases, lambda case: run(**case, device=args.device))
        print_table(finished(path), dtype)


if __name__ == "__main__":
    main()
