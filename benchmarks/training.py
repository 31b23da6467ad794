"""Training: false alarms and planted faults on other people's models, and what steps and `watch` cost.

    python benchmarks/training.py models      # resumable; several processes share the runs
    python benchmarks/training.py table
    python benchmarks/training.py scaling overhead

Each finished run of `models` is a line in outputs/training/runs.jsonl.
"""

import contextlib
import random
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from corpus_models import builders
from resumable import Case, finished, run_once
from speed import measure

from parity_runner import compare, watch

RUNS = Path("outputs/training/runs.jsonl")
STEPS = 5
SETUPS = {"float32": {}, "autocast": {"autocast": "bfloat16"}, "bfloat16": {"dtype": "bfloat16"}}


class Slipping(torch.optim.AdamW):
    """From its third step in float32, one weight's update is too long by a thousandth."""

    def __init__(self, parameters: Any, victim: int) -> None:
        super().__init__(parameters)
        self.victim, self.count = victim, 0

    def step(self) -> None:  # type: ignore[override]
        weight = self.param_groups[0]["params"][self.victim]
        before, self.count = weight.detach().clone(), self.count + 1
        super().step()
        if self.count >= 3 and weight.dtype == torch.float32:
            weight.data += (weight.data - before) * 1e-3


def run(case: Case) -> Case:
    torch.manual_seed(0)
    model, inputs = builders(case["part"])[case["name"]]()
    keys = {"threads": 1, "reference": {"threads": 1}, "clip_grad_norm": 1.0}
    if case["way"] == "watch":
        report = watched_step(model, inputs)
    elif case["way"] == "planted":
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        optimizer = {"_target_": "training.Slipping", "args": {"victim": len(names) // 2}}
        report = compare(model, inputs, optimizer=optimizer, steps=3, **keys)
        place = report.culprit_module, report.culprit_phase, report.culprit_step
        is_found = place == (names[len(names) // 2].rpartition(".")[0], "update", 3)
        return {"verdict": "found" if is_found else "missed", "summary": report.runs.summary[0][:400]}
    else:
        optimizer = {"name": "adamw", "args": {"fused": True}}
        report = compare(model, inputs, optimizer=optimizer, steps=STEPS, **keys, **SETUPS[case["way"]])
    ratio = (report.steps.weight_distance / report.steps.twin_distance).iloc[-1]
    return {"verdict": report.verdict, "summary": report.runs.summary[0][:400], "over_twins": ratio}


def watched_step(model: torch.nn.Module, inputs: Any) -> Any:
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(model, at_steps=[STEPS], non_finite=True) as watched:
        for _ in range(STEPS):
            optimizer.zero_grad()
            output = (
                model(**inputs)
                if isinstance(inputs, dict)
                else model(*inputs if isinstance(inputs, tuple) else [inputs])
            )
            first = output if torch.is_tensor(output) else output[0]
            (first - torch.randn_like(first)).square().mean().backward()
            optimizer.step()
    return watched.reports[0]


def models() -> None:
    every_third = list(builders("transformers"))[::3]
    names = {"transformers": every_third, "timm": list(builders("timm"))[::6], "peft": builders("peft")}
    ways = (*SETUPS, "watch", "planted")
    run_once(RUNS, [{"part": p, "name": n, "way": w} for w in ways for p in names for n in names[p]], run)


def table() -> None:
    results = finished(RUNS)
    for way in dict.fromkeys(result["case"]["way"] for result in results):
        own = [result for result in results if result["case"]["way"] == way]
        ratios = sorted(r["over_twins"] for r in own if r.get("over_twins", 0) > 0)
        spread = (
            f"; distance over the twins' {ratios[0]:.2g}, {statistics.median(ratios):.2g}, {ratios[-1]:.2g}"
            if ratios
            else ""
        )
        print(f"{way}: {dict(Counter(result['verdict'] for result in own))}{spread}")
        for result in own:
            if result["verdict"] not in ("round_off", "found"):
                print(f"    {result['case']['name']}: {result['summary']}")


def scaling() -> None:
    seconds = []
    for steps in (20, 200):
        with tempfile.TemporaryDirectory(dir="outputs") as folder, peak_size_of(Path(folder)) as sizes:
            keys = ("model=mnist_bn", "optimizer=adamw", f"steps={steps}", f"hydra.run.dir={folder}")
            seconds.append(measure(f"mnist_bn, {steps} steps", "-m", "parity_runner", *keys)[0])
        print(f"    at most {max(sizes) / 1e6:.1f} MB on disk")
    print(f"    ten times the steps: {seconds[1] / seconds[0]:.1f} times the time")


@contextlib.contextmanager
def peak_size_of(folder: Path) -> Any:
    sizes, done = [0], threading.Event()

    def look() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(OSError):
                sizes.append(sum(file.stat().st_size for file in folder.rglob("*")))

    thread = threading.Thread(target=look)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def overhead() -> None:
    """Single steps in shuffled turns, and the median of their ratios: a shared machine's speed wanders."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    nets: dict[str, tuple[torch.nn.Module, tuple[int, ...], int]] = {
        "resnet18, batch 32, 64 pixels": (torchvision.models.resnet18(), (32, 3, 64, 64), 80),
        "4 transformer layers, 2,048 tokens": (torch.nn.TransformerEncoder(layer, 4), (16, 128, 256), 40),
        "one Linear(64, 64), batch 8": (torch.nn.Linear(64, 64), (8, 64), 1000),
    }
    for label, (model, shape, rounds) in nets.items():
        step = stepper(model, torch.randn(shape))
        watches = {
            "plain again, for the noise": contextlib.nullcontext(),
            "between checks": watch(model, at_steps=[10**9]),
            "non_finite": watch(model, non_finite=True),
        }
        times: dict[str, list[float]] = {name: [] for name in ("plain", *watches)}
        for _ in range(rounds):
            ways = [("plain", contextlib.nullcontext()), *watches.items()]
            for name, context in random.sample(ways, len(ways)):
                with context:
                    step()  # each way warms its own buffers
                    times[name].append(step())
        plain = statistics.median(times["plain"])
        print(f"{label}: {plain * 1e3:.2f} ms a step")
        for name in watches:
            ratio = statistics.median(
                own / other for own, other in zip(times[name], times["plain"], strict=True)
            )
            print(f"    {name}: {ratio - 1:+.1%}, {(ratio - 1) * plain * 1e3:+.2f} ms")


def stepper(model: torch.nn.Module, batch: torch.Tensor) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> float:
        started = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - started

    return step


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (models, table, scaling, overhead)}
    for name in sys.argv[1:] or parts:
        parts[name]()
