"""A corpus of models that we did not write: each as it is, and with one planted fault.

    python benchmarks/real_models.py                       # every part; then the table
    python benchmarks/real_models.py timm decoder/llama --precision float32
    python benchmarks/real_models.py table

Each finished run is a line in outputs/real_models/runs.jsonl, so a stopped benchmark goes on where it was.
Several processes share the runs. It needs the `test` extra.
"""

import argparse
import copy
import itertools
import random
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from corpus_models import PARTS, Built, builders
from planted import Fault, plant_by_hooks, sites_in
from resumable import Case, finished, run_once

from parity_runner import Report, compare

PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "autocast": {"dtype": "float32", "autocast": "bfloat16"},
}
PASSES = ("identical", "round_off", "nondeterministic")
FOUND = ("mismatch", "precision_loss")
_KINDS = ("scaled", "channel", "border", "narrowed")


def run(
    build: Callable[[], Built], name: str, precision: str, threads: int | None = None, **keys: Any
) -> Case:
    """A fault that changes no value gives way to a wrong factor."""
    torch.manual_seed(0)
    model, inputs = build()

    def report_on(candidate: torch.nn.Module) -> Report:
        setup = {**PRECISIONS[precision], **keys, "threads": threads}
        return compare(candidate, inputs, **setup, reference={"threads": threads})

    healthy = report_on(model)
    result: Case = {"verdict": healthy.verdict, "summary": healthy.runs.summary[0][:600]}
    sites = sites_in(healthy.tensors.to_dict("records"), model)
    if not sites or healthy.verdict in ("crash", "error"):
        return result
    generator = random.Random(f"{name} {precision}")
    size = 1e-4 if precision == "float32" else 0.05
    drawn = Fault(*generator.choice(sites), generator.choice(_KINDS), size, generator.randrange(2**31))
    for fault in (drawn, replace(drawn, kind="scaled")):
        spoilt = copy.deepcopy(model)
        strikes = plant_by_hooks(spoilt, fault)
        faulty = report_on(spoilt)
        if any(strikes):
            blamed = faulty.tensors[faulty.tensors.verdict.isin(FOUND)]
            found = (fault.module, fault.phase) in set(zip(blamed.module, blamed.phase, strict=True))
            return {**result, "fault": {**asdict(fault), "found": found, "verdict": faulty.verdict}}
    return result


def print_table(results: list[Case]) -> None:
    print("| Models | Precision | Runs | Pass | Others | Faults found |\n|---|---|---|---|---|---|")
    for part, precision in itertools.product(PARTS, PRECISIONS):
        runs = [r for r in results if (r["case"]["part"], r["case"]["precision"]) == (part, precision)]
        others = Counter(r["verdict"] for r in runs if r["verdict"] not in PASSES)
        listed = ", ".join(f"{count} `{verdict}`" for verdict, count in others.items())
        found = [r["fault"]["found"] for r in runs if "fault" in r]
        if runs:
            passed = len(runs) - others.total()
            print(
                f"| {part} | {precision} | {len(runs)} | {passed} | {listed} | {sum(found)} of {len(found)} |"
            )
    for result in results:
        label, fault = "{name}, {precision}".format(**result["case"]), result.get("fault")
        if result["verdict"] not in PASSES:
            print(f"{label}: {result['verdict']}. {result['summary']}")
        if fault and not fault["found"]:
            print(f"{label}: missed", *(fault[key] for key in ("module", "place", "kind", "verdict")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"parts ({', '.join(PARTS)}), models, or `table` for no runs")
    parser.add_argument("--precision", choices=PRECISIONS, action="append")
    parser.add_argument("--folder", type=Path, default=Path("outputs/real_models"))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device", default="cpu", help="give each device a folder of its own")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    known = {name: (part, build) for part in PARTS for name, build in builders(part).items()}
    if unknown := set(args.only) - {"table", *PARTS, *known}:
        parser.error(f"there is no part or model called {', '.join(sorted(unknown))}")
    cases = (
        {"part": part, "name": name, "precision": precision}
        for precision in args.precision or PRECISIONS
        for name, (part, _) in known.items()
        if not args.only or {part, name} & set(args.only)
    )
    path = args.folder / "runs.jsonl"

    def run_case(case: Case) -> Case:
        return run(known[case["name"]][1], case["name"], case["precision"], args.threads, device=args.device)

    run_once(path, cases, run_case)
    print_table(finished(path))


if __name__ == "__main__":
    main()
