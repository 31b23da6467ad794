"""False alarms on healthy nets, and misses among planted faults.

    python benchmarks/detection.py healthy    # then: faults, usual, table

Each finished run is a line in outputs/detection/, so a stopped benchmark goes on where it was.
Several processes that are given the same stage share its runs.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from resumable import Case, finished, run_once

from parity_runner.job import run_job
from parity_runner.worker.protocol.schema import Job, Model

BUILTIN = ("mnist_mlp", "mnist_cnn", "mnist_bn")
BRING_UP = (
    *("alexnet", "resnet18", "vgg16", "squeezenet1_0", "densenet161", "inception_v3", "googlenet"),
    *("shufflenet_v2_x1_0", "mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small", "resnext50_32x4d"),
    *("wide_resnet50_2", "mnasnet1_0", "efficientnet_b0", "efficientnet_b4", "regnet_y_400mf"),
)
OTHER_FAMILIES = (
    *("convnext_tiny", "efficientnet_v2_s", "maxvit_t", "regnet_x_400mf"),
    *("swin_t", "swin_v2_t", "vit_b_16"),
)
# One net of each family.
FAULTY = (
    *("alexnet", "resnet18", "vgg11", "squeezenet1_0", "densenet121", "googlenet", "shufflenet_v2_x1_0"),
    *("mobilenet_v2", "mobilenet_v3_small", "resnext50_32x4d", "mnasnet1_0", "efficientnet_b0"),
    *("regnet_y_400mf", "inception_v3", "convnext_tiny", "efficientnet_v2_s", "maxvit_t", "swin_t"),
    *("swin_v2_t", "vit_b_16"),
)
# The judge was tuned on the faults of earlier seeds. Once it is tuned on these, take the next.
FAULT_SEED = 2
SIZES = {"float32": (1e-4, 1e-5), "bfloat16": (0.05, 0.01)}
FAULTS_PER_RUN = 5
FOUND = ("mismatch", "precision_loss")
PLANTED = Path(__file__).with_name("planted.py").absolute()


def shape_for(case: Case) -> list[int]:
    """Small, and smaller still in bfloat16, which most CPUs only emulate."""
    name = case["name"]
    if name == "maxvit_t":
        return [1, 3, 224, 224]
    if name == "inception_v3":  # its auxiliary head runs only in training
        return [2, 3, 96, 96] if case.get("mode") == "eval" else [2, 3, 299, 299]
    side = 32 if case["dtype"] == "bfloat16" and name not in ("alexnet", "squeezenet1_0") else 64
    return [4, 3, side, side]


def healthy_cases() -> Iterator[Case]:
    nets = (*BUILTIN, *BRING_UP, *OTHER_FAMILIES)
    for seed, name, dtype, mode in itertools.product((0, 1), nets, SIZES, ("train", "eval")):
        yield {"name": name, "dtype": dtype, "mode": mode, "seed": seed}


def fault_cases() -> Iterator[Case]:
    for level, names in enumerate((FAULTY, FAULTY[1::4])):
        for name, (dtype, sizes) in itertools.product(names, SIZES.items()):
            yield {"name": name, "dtype": dtype, "size": sizes[level], "seed": FAULT_SEED}


def judged(job: Job) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The run's row, and those of the tensors that it blames."""
    tables = run_job(job, None)
    run = tables.runs.select(["verdict", "summary", "duration_s", "smallest_visible_fault"]).to_pylist()[0]
    tensors = tables.tensors.select(["module", "module_type", "phase", "name", "verdict", "cause", "error"])
    return run, [row for row in tensors.to_pylist() if row["verdict"] in FOUND]


def run_healthy(case: Case, threads: int | None) -> Case:
    name = case["name"]
    batch, _, side, _ = shape_for(case)
    model = Model(source="builtin" if name in BUILTIN else "torchvision", name=name)
    job = Job(model=model, dtype=case["dtype"], mode=case["mode"], seed=case["seed"], batch_size=batch)
    job.image_size = None if name in BUILTIN else side
    job.threads = job.reference.threads = threads
    run, blamed = judged(job)
    return {**run, "blamed": blamed}


def faults_of(case: Case) -> list[Case]:
    from planted import choose_faults

    return choose_faults(case["name"], shape_for(case), FAULTS_PER_RUN, case["size"], case["seed"])


def run_faults(case: Case, threads: int | None, **setup: Any) -> Case:
    faults = faults_of(case)
    arguments = {"name": case["name"], "shape": shape_for(case), "faults": faults}
    job = Job(model=Model(source="file", path=str(PLANTED), args=arguments), dtype=case["dtype"], **setup)
    job.threads = job.reference.threads = threads
    run, blamed = judged(job)
    for fault in faults:
        phase = "forward" if fault["place"] == "forward" else "backward"
        fault["found"] = any((row["module"], row["phase"]) == (fault["module"], phase) for row in blamed)
    innocent = [row for row in blamed if row["module"] not in {fault["module"] for fault in faults}]
    return {**run, "faults": faults, "innocent": innocent}


def run_usual(case: Case, threads: int | None) -> Case:
    from usual_checks import score

    return score(case["name"], shape_for(case), case["dtype"], faults_of(case), threads)


def usual_cases() -> Iterator[Case]:
    return (case for case in fault_cases() if case["size"] == SIZES[case["dtype"]][0])


STAGES: dict[str, tuple[Callable[[], Iterator[Case]], Callable[..., Case]]] = {
    "healthy": (healthy_cases, run_healthy),
    "faults": (fault_cases, run_faults),
    "usual": (usual_cases, run_usual),
}


def print_table(folder: Path) -> None:
    healthy, planted, usual = (finished(folder / f"{stage}.jsonl") for stage in STAGES)
    for dtype in SIZES:
        verdicts = Counter(result["verdict"] for result in healthy if result["case"]["dtype"] == dtype)
        print(f"healthy, {dtype}: {dict(verdicts)}")
        for result in healthy:
            if result["case"]["dtype"] == dtype and result["verdict"] != "round_off":
                print("   ", *result["case"].values(), result["summary"])
        for size in SIZES[dtype]:
            runs = [result for result in planted if result["case"]["size"] == size]
            faults = [{**fault, "net": run["case"]["name"]} for run in runs for fault in run["faults"]]
            innocent = {(run["case"]["name"], row["module"]) for run in runs for row in run["innocent"]}
            print(
                f"faults of {size:g}: {sum(f['found'] for f in faults)} of {len(faults)} found; "
                f"also blamed: {innocent or 'none'}"
            )
            for fault in (fault for fault in faults if not fault["found"]):
                print("    missed:", *(fault[name] for name in ("net", "module", "place", "kind")))
        for check in ("assert_close", "same"):
            runs = [result[check] for result in usual if result["case"]["dtype"] == dtype]
            quiet = [run for run in runs if not run["healthy"]]
            print(
                f"{check}, {dtype}: flags {len(runs) - len(quiet)} of {len(runs)} healthy nets; in the rest, "
                f"{sum(sum(run['faults']) for run in quiet)} of {FAULTS_PER_RUN * len(quiet)} faults"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=[*STAGES, "table"])
    parser.add_argument("--folder", type=Path, default=Path("outputs/detection"))
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if args.stage == "table":
        print_table(args.folder)
    else:
        cases, run = STAGES[args.stage]
        run_once(args.folder / f"{args.stage}.jsonl", cases(), lambda case: run(case, args.threads))


if __name__ == "__main__":
    main()
