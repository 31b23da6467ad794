"""Whether parity_runner is right on a GPU: commands, tests, healthy nets, planted faults and variation.

    python benchmarks/gpu.py                # every part, the most telling first; then the tables
    python benchmarks/gpu.py first          # only the first part, which is meant to take under five minutes
    python benchmarks/gpu.py strict faults  # only these
    python benchmarks/gpu.py kernels --matching 'lstm.*float16'
    PYTHONPATH=tests/backends python benchmarks/gpu.py --device sim --imports sim_gpu --small

Each finished run is a line in outputs/gpu/runs.jsonl, so a stopped benchmark goes on where it was.
The tables go to outputs/gpu/tables.md, and the report of each run that does not pass to outputs/gpu/reports.
It needs the `test` extra.
"""

import argparse
import importlib
import itertools
import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gpu_loops
import torch
from detection import BRING_UP, BUILTIN, FAULT_SEED, FAULTY, SIZES, run_faults
from sharded import DROPPED

from parity_runner.cli.hydra_adapter.compose import rehearse
from parity_runner.cli.hydra_adapter.plan import Plan
from parity_runner.config.validate import checked
from parity_runner.job import run_job
from parity_runner.tables.store import write_tables
from parity_runner.worker.protocol.schema import Job

ROOT = Path(__file__).absolute().parent.parent
PASSES = ("identical", "round_off", "nondeterministic")
CORES = len(os.sched_getaffinity(0))
SMALL_NETS = ("mnist_bn", "resnet18", "mobilenet_v3_small")
PRECISIONS = {
    "float32": "",
    "float64": "dtype=float64",
    "TF32": "determinism=stock determinism.matmul_tf32=true",
    "bfloat16": "dtype=bfloat16",
    "float16": "dtype=float16",
    "autocast": "autocast=bfloat16 determinism=stock",
}
TRANSFORMERS = ("llama", "mixtral", "bert", "encoder")
KERNELS = (
    *("lstm", "packed_gru", "resampling", "warping", "video"),
    *("lookups", "products", "draws", "activations", "norms"),
)
EXECUTIONS = {
    "script": "execution=script",
    "trace": "execution=trace",
    "compile": "execution=compile",
    "compile, autocast": "execution=compile autocast=bfloat16 determinism=stock",
    "CUDA graphs": "execution=compile compile.mode=reduce-overhead",
    "max-autotune": "execution=compile compile.mode=max-autotune dtype=bfloat16 backward=false",
    "export": "execution=export mode=eval backward=false",
    "AOTInductor": "execution=aot_inductor mode=eval backward=false",
}
OPTIMIZERS = {
    "SGD, momentum": "optimizer=sgd optimizer.args.momentum=0.9",
    "SGD, fused": "optimizer=sgd optimizer.args.momentum=0.9 optimizer.args.fused=true",
    "AdamW": "optimizer=adamw clip_grad_norm=1",
    "AdamW, fused": "optimizer=adamw optimizer.args.fused=true",
    "AdamW, capturable": "optimizer=adamw optimizer.args.capturable=true",
    "RAdam, capturable": "optimizer._target_=torch.optim.RAdam optimizer.args.capturable=true",
    "RMSprop": "optimizer._target_=torch.optim.RMSprop",
    "Adafactor": "optimizer._target_=torch.optim.Adafactor",
}
_MODEL_FILE = "model.path=benchmarks/gpu_models.py model.args.name="
_KEPT = ("verdict", "summary", "culprit_module", "culprit_op", "distinct_values", "duration_s", "notes")


@dataclass(frozen=True)
class Cell:
    """One run, and its place in the tables."""

    table: str
    row: str
    column: str
    words: str  # as on the command line, without the device
    planted: dict[str, Any] | None = None  # a case of benchmarks/detection.py
    loop: dict[str, Any] | None = None  # a case of benchmarks/gpu_loops.py

    def __str__(self) -> str:
        return f"{self.table}, {self.row}, {self.column}"


def _sized(words: str, small: bool) -> str:
    return f"{words} image_size=32" if small else words


def first_example(small: bool) -> Iterator[Cell]:
    for dtype in ("float64", "float32", "bfloat16", "float16"):
        yield Cell("resnet18", "CPU reference", dtype, _sized(f"model=resnet18 dtype={dtype}", small))


def nets_under(preset: str) -> Callable[[bool], Iterator[Cell]]:
    def cells(small: bool) -> Iterator[Cell]:
        for name in SMALL_NETS if small else (*BUILTIN, *BRING_UP):
            words = f"model={name} determinism={preset}"
            yield Cell("Nets", name, preset, _sized(words, small and name not in BUILTIN))

    return cells


def models(names: tuple[str, ...]) -> Callable[[bool], Iterator[Cell]]:
    def cells(small: bool) -> Iterator[Cell]:
        for name in names:
            for label in ("float32", "bfloat16", "autocast") if small else PRECISIONS:
                yield Cell("Models", name, label, f"{_MODEL_FILE}{name} {PRECISIONS[label]}")

    return cells


def conversions(small: bool) -> Iterator[Cell]:
    nets = {"mnist_bn": "model=mnist_bn", "encoder": f"{_MODEL_FILE}encoder"}
    for (name, net), (label, words) in itertools.product(nets.items(), EXECUTIONS.items()):
        if not small or label in ("script", "compile"):
            yield Cell("Conversions", label, name, f"{net} {words}")


def other_ways(small: bool) -> Iterator[Cell]:
    decoding = "generate.tokens=8 generate.args.use_cache=true"
    ways = {
        "Decoding": decoding,
        "Decoding, sampled": f"{decoding} generate.args.do_sample=true",
        "Decoding, static cache": f"{decoding} generate.args.cache_implementation=static",
        "Micro-batches": "micro_batches=2",
    }
    for name, (way, words), dtype in itertools.product(TRANSFORMERS[:2], ways.items(), SIZES):
        if not small or (way, dtype) == ("Decoding", "float32"):
            yield Cell(
                "Language models", way, f"{name}, {dtype}", f"{_MODEL_FILE}{name} {words} dtype={dtype}"
            )


def training(small: bool) -> Iterator[Cell]:
    for name, words in OPTIMIZERS.items():
        for label in ("float32",) if small else ("float32", "bfloat16", "autocast"):
            yield Cell("Training", name, label, f"model=mnist_bn steps=7 {words} {PRECISIONS[label]}")


def loops(small: bool) -> Iterator[Cell]:
    names = gpu_loops.MODELS[2:3] if small else gpu_loops.MODELS
    for is_faulty, name, label in itertools.product((False, True), names, gpu_loops.LOOPS):
        title = "Watched loops" + ", with a wrong gradient in `1`" * is_faulty
        yield Cell(title, label, name, "", loop={"name": name, "label": label, "is_faulty": is_faulty})


def detectors(small: bool) -> Iterator[Cell]:
    # With random weights, no box would reach the usual threshold.
    few_boxes = "num_classes=5 box_score_thresh=0 box_batch_size_per_image=32 rpn_post_nms_top_n_test=32"
    arguments = {"fasterrcnn_resnet50_fpn": few_boxes.split(), "deeplabv3_resnet50": []}
    runs = itertools.product(arguments, ("train", "eval"), ("strict", "stock"))
    for name, mode, preset in itertools.islice(runs, 1 if small else None):
        words = (
            f"model={name} mode={mode} determinism={preset} batch_size=2 image_size={64 if small else 160}"
        )
        words += "".join(f" model.args.{argument}" for argument in arguments[name])
        yield Cell("Detection and segmentation", name, f"{mode}, {preset}", words)


def planted_faults(small: bool) -> Iterator[Cell]:
    for name in ("resnet18",) if small else FAULTY:
        for dtype, (size, _) in SIZES.items():
            case = {"name": name, "dtype": dtype, "size": size, "seed": FAULT_SEED}
            yield Cell("Planted faults", name, f"{dtype}, {size:g}", "", case)


def distinct_values(small: bool) -> Iterator[Cell]:
    for preset in ("stock", "strict"):
        for batch in (1, 4) if small else (1, 4, 16, 32, 64, 128, 256):
            words = f"experiment=distinct_values determinism={preset} batch_size={batch}"
            yield Cell("Distinct values", preset, f"batch {batch}", words + " repeats=5" * small)


def reference_on_device(small: bool) -> Iterator[Cell]:
    for cell in first_example(small):
        yield Cell(cell.table, "GPU reference", cell.column, cell.words + " reference.device={device}")
    for name in TRANSFORMERS + KERNELS:
        yield Cell("Models", name, "GPU reference", f"{_MODEL_FILE}{name} reference.device={{device}}")


def sharded(small: bool) -> Iterator[Cell]:
    """It needs two GPUs, and is the only part that runs NCCL."""
    for column in ("float32", "bfloat16"):
        keys = f"ranks=2 {PRECISIONS[column]}"
        yield Cell("Two ranks", "mnist_cnn, ddp", column, f"model=mnist_cnn parallel=ddp {keys}")
        for way, (parallel, slip) in itertools.product(("llama", "mixtral"), DROPPED.items()):
            words = f"model.path=benchmarks/sharded_models.py model.args.way={way} parallel={parallel} {keys}"
            yield Cell("Two ranks", f"{way}, {parallel}", column, words)
            yield Cell(
                "Two ranks",
                f"{way}, {parallel}, without one {slip}",
                column,
                f"{words} model.args.slip={slip}",
            )


PARTS: dict[str, Callable[[bool], Iterator[Cell]]] = {
    "example": first_example,
    "strict": nets_under("strict"),
    "transformers": models(TRANSFORMERS),
    "language": other_ways,
    "faults": planted_faults,
    "stock": nets_under("stock"),
    "kernels": models(KERNELS),
    "training": training,
    "loops": loops,
    "conversions": conversions,
    "detectors": detectors,
    "benchmark": nets_under("benchmark"),
    "distinct": distinct_values,
    "reference": reference_on_device,
    "sharded": sharded,
}


def job_for(cell: Cell, device: str, imports: list[str], threads: int) -> Job:
    plan = Plan.of(cell.words.format(device=device).split())
    job = rehearse(plan.composer.compose(plan.jobs[0]))
    job.device, job.imports = device, imports
    job.reference.imports = imports if job.reference.device == device else []
    job.threads = job.reference.threads = threads
    return checked(job)


def run_cell(cell: Cell, device: str, imports: list[str], threads: int, folder: Path) -> dict[str, Any]:
    torch.set_num_threads(threads)
    if cell.planted:
        return run_faults(cell.planted, threads, device=device, imports=imports)
    if cell.loop:
        for name in imports:
            importlib.import_module(name)
        loop = gpu_loops.LOOPS[cell.loop["label"]]
        tables = gpu_loops.watched(cell.loop["name"], loop, cell.loop["is_faulty"], device)._tables
    else:
        tables = run_job(job_for(cell, device, imports, threads), None)
    found = tables.runs.select([*_KEPT, "candidate_environment"]).to_pylist()[0]
    if found["verdict"] not in PASSES:
        write_tables(tables, folder / "reports" / re.sub(r"\W+", "_", str(cell)))
    return found


def first_commands(args: argparse.Namespace, folder: Path) -> dict[Cell, list[str]]:
    """What a new user types, as whole commands, and the tests."""
    imports = f"imports=[{','.join(args.imports)}]"
    ours = [sys.executable, "-m", "parity_runner", "model=resnet18", f"device={args.device}", imports]
    ours += _sized("dtype=float64", args.small).split()
    sweep = ["--multirun", "batch_size=2,4,8", f"hydra.sweep.dir={folder / 'sweep'}"]
    chosen = "cuda or real_gpu" if args.device.startswith("cuda") else "not cuda"
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "", "-k", chosen, "-n", str(args.jobs)]
    commands = {
        "The first example": [*ours, f"hydra.run.dir={folder / 'example'}"],
        "A sweep over batch sizes": [*ours, *sweep],
        "tests/gpu": [*tests, "tests/gpu", "tests/worker/test_switches.py"],
    }
    return {Cell("First", name, args.device, ""): command for name, command in commands.items()}


def run_command(command: list[str]) -> dict[str, Any]:
    started = time.monotonic()
    status = subprocess.run(command).returncode
    return {"verdict": f"{f'status {status}' if status else 'passes'}, {time.monotonic() - started:.0f} s"}


class Log:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "runs.jsonl"
        self._path.touch()
        self.results = [json.loads(line) for line in self._path.read_text().splitlines()]

    def __contains__(self, cell: Cell) -> bool:
        return any(result["cell"] == asdict(cell) for result in self.results)

    def add(self, cell: Cell, found: dict[str, Any]) -> None:
        self.results.append({"cell": asdict(cell), **found})
        with self._path.open("a") as file:
            print(json.dumps(self.results[-1]), file=file)
        print(f"{cell}: {cell_text(self.results[-1])}", flush=True)


def cell_text(result: dict[str, Any]) -> str:
    if "faults" in result:
        blamed = sorted({row["module"] for row in result["innocent"]})
        found = f"{sum(fault['found'] for fault in result['faults'])} of {len(result['faults'])}"
        return found + (f"; also blamed: {', '.join(blamed)}" if blamed else "")
    if result["cell"]["table"] == "Distinct values" and result["verdict"] in PASSES:
        return str(result["distinct_values"])
    place = result.get("culprit_op") or result.get("culprit_module")
    return result["verdict"] + (f" (`{place}`)" if place and result["verdict"] not in PASSES else "")


def as_markdown(results: list[dict[str, Any]], order: list[Cell]) -> str:
    texts = {json.dumps(result["cell"]): cell_text(result) for result in results}
    tables: dict[str, dict[str, dict[str, str]]] = {}
    for cell in order:
        if text := texts.get(json.dumps(asdict(cell))):
            tables.setdefault(cell.table, {}).setdefault(cell.row, {})[cell.column] = text
    described = [json.loads(result.get("candidate_environment", "{}")) for result in results]
    environment = next(filter(None, described), {})
    names = ("device_name", "torch", "cuda", "cudnn", "python")
    lines = [", ".join(f"{name} {environment[name]}" for name in names if environment.get(name))]
    for title, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        lines += ["", f"### {title}", "", f"| | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
        lines += [f"| {name} | {' | '.join(row.get(c, '') for c in columns)} |" for name, row in rows.items()]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of: first {' '.join(PARTS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--imports", action="append", default=[], help="the module that adds the device")
    parser.add_argument("--small", action="store_true", help="fewer and smaller models")
    parser.add_argument("--jobs", type=int, default=max(1, CORES // 2), help="how many run side by side")
    parser.add_argument("--matching", default="", help="a pattern for 'table, row, column'")
    parser.add_argument("--folder", type=Path, default=ROOT / "outputs" / "gpu")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"first", *PARTS}:
        parser.error(f"there is no part called {', '.join(sorted(unknown))}")
    folder, parts = args.folder.absolute(), args.parts or ["first", *PARTS]
    os.chdir(ROOT)

    log, commands = Log(folder), first_commands(args, folder)
    for cell, command in commands.items():
        if "first" in parts and cell not in log:
            log.add(cell, run_command(command))
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        cells = [cell for part in parts if part in PARTS for cell in PARTS[part](args.small)]
        cells = [cell for cell in cells if cell not in log and re.search(args.matching, str(cell))]
        setup = (args.device, args.imports, max(1, CORES // args.jobs), folder)
        running = {pool.submit(run_cell, cell, *setup): cell for cell in cells}
        for future in as_completed(running):
            if error := future.exception():  # the other runs go on, and this one is tried again next time
                traceback.print_exception(error)
            else:
                log.add(running[future], future.result())
    order = [*commands, *(cell for cells in PARTS.values() for cell in cells(args.small))]
    (folder / "tables.md").write_text(as_markdown(log.results, order))
    print(f"The tables are in {folder / 'tables.md'}.")


if __name__ == "__main__":
    main()
