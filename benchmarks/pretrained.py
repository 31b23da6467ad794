"""Pretrained models on real text, photographs and speech: false alarms, and faults in one channel or token.

    python benchmarks/pretrained.py                        # every model; then the table
    python benchmarks/pretrained.py tuning --precision bfloat16 --threads 1 --runs healthy
    python benchmarks/pretrained.py distilgpt2 image --runs faults
    python benchmarks/pretrained.py table

Each finished run is a line in outputs/pretrained/runs.jsonl, so a stopped benchmark goes on where it was.
Several processes share the runs. It needs the `benchmarks` extra and the program espeak-ng, and downloads
the models from Hugging Face.
"""

import argparse
import copy
import functools
import itertools
import random
import time
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from planted import FaultInPart, faults_in_parts, plant_by_hooks
from pretrained_models import KINDS, Loaded
from real_models import FOUND, PASSES
from resumable import Case, finished, run_once

from parity_runner import Report, compare

# By hub name, the kind of model: one of `pretrained_models.KINDS`.
TUNING = {
    "timm/resnet18.a1_in1k": "image",
    "facebook/dinov2-small": "image",
    "sentence-transformers/all-MiniLM-L6-v2": "encoder",
    "distilbert/distilbert-base-uncased": "encoder",
    "openai/whisper-tiny": "speech_seq2seq",
    "openai/whisper-base": "speech_seq2seq",
    "facebook/wav2vec2-base-960h": "speech_ctc",
    "distilbert/distilgpt2": "causal_lm",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "causal_lm",
}
# Chosen only after the judge was tuned.
HELD_OUT = {
    "google/vit-base-patch16-224": "image",
    "FacebookAI/roberta-base": "encoder",
    "openai-community/gpt2": "causal_lm",
    "google-t5/t5-small": "seq2seq",
}
SETS = {"tuning": TUNING, "held_out": HELD_OUT}
MODELS = {**TUNING, **HELD_OUT}

# The dtype that a model is loaded in, the autocast dtype, and the size of a planted fault.
PRECISIONS = {
    "float32": (torch.float32, None, 1e-4),
    "autocast": (torch.float32, "bfloat16", 0.2),
    "bfloat16": (torch.bfloat16, None, 0.2),
}
THREADS = (1, 2)
FAULTS_PER_RUN = 8
_MOST_LISTED = 20
_COLUMNS = ["module", "phase", "role", "name", "verdict", "cause", "statistic", "error", "allowance"]


@functools.lru_cache(maxsize=1)
def load(name: str, dtype: torch.dtype, mode: str) -> Loaded:
    torch.manual_seed(0)  # for weights that a checkpoint lacks
    loaded = KINDS[MODELS[name]](name, dtype)
    loaded.model.train(mode == "train")
    return loaded


def report_on(loaded: Loaded, case: Case, **keys: Any) -> Report:
    """The dtype is the model's own, which is `as_built` if its library keeps some tensors wide."""
    setup = {"autocast": PRECISIONS[case["precision"]][1], "threads": case["threads"], "end_to_end": False}
    return compare(loaded.model, loaded.inputs, loss=loaded.loss, reference={"threads": 1}, **setup, **keys)


def convicted(report: Report) -> list[Case]:
    return report.tensors[report.tensors.verdict.isin(FOUND)][_COLUMNS].to_dict("records")


def run_healthy(loaded: Loaded, case: Case, **keys: Any) -> Case:
    report = report_on(loaded, case, **keys)
    return {"verdict": report.verdict, "summary": report.runs.summary[0][:600], "blamed": convicted(report)}


def run_with_faults(loaded: Loaded, case: Case, **keys: Any) -> Case:
    """Each layer is judged on the inputs that it got, so one fault does not hide another."""
    (_, autocast, size), generator = PRECISIONS[case["precision"]], random.Random(str(sorted(case.items())))
    spoilt = copy.deepcopy(loaded.model)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bool(autocast)):
            output = spoilt(**loaded.inputs)
            loss = loaded.loss(output) if loaded.loss else _projection(output)
        loss.backward()
        spoilt.zero_grad()

    torch.manual_seed(0)
    faults = faults_in_parts(spoilt, step, FAULTS_PER_RUN, size, generator)
    strikes = [plant_by_hooks(spoilt, fault) for fault in faults]
    report = report_on(loaded._replace(model=spoilt), case, **keys)
    rows = convicted(report)
    blamed, planted = {(row["module"], row["phase"]) for row in rows}, {(f.module, f.phase) for f in faults}

    def outcome(fault: FaultInPart) -> Case:
        return {**asdict(fault), "found": (fault.module, fault.phase) in blamed}

    return {
        "verdict": report.verdict,
        "summary": report.runs.summary[0][:600],
        # Another fault may have killed the unit. A run that raised never got there, and counts as a miss.
        "faults": [outcome(fault) for fault, struck in zip(faults, strikes, strict=True) if all(struck[:1])],
        "blamed": [row for row in rows if (row["module"], row["phase"]) not in planted],
    }


def _projection(output: Any) -> torch.Tensor:
    tensors = [output] if isinstance(output, torch.Tensor) else output.values()
    return sum((each * torch.randn_like(each)).sum() for each in tensors if isinstance(each, torch.Tensor))


def _cells(results: list[Case]) -> list[str]:
    alarms = [r["verdict"] not in PASSES for r in results if r["case"]["run"] == "healthy"]
    found = [fault["found"] for r in results for fault in r.get("faults", ())]
    return [f"{sum(each)} of {len(each)}" if each else "" for each in (alarms, found)]


def print_table(results: list[Case]) -> None:
    headings = [f"{precision}: {what}" for precision in PRECISIONS for what in ("alarms", "faults found")]
    print("| Model |", " | ".join(headings), "| Innocent modules blamed | Seconds |")
    print("|---" * (len(headings) + 3) + "|")
    totals = {f"All of {label}": models for label, models in SETS.items()}
    for label, names in {**{name: [name] for name in MODELS}, **totals}.items():
        runs = [r for r in results if r["case"]["name"] in names]
        cells = [
            c for each in PRECISIONS for c in _cells([r for r in runs if r["case"]["precision"] == each])
        ]
        innocent = sum(len({row["module"] for row in r["blamed"]}) for r in runs if "faults" in r)
        if runs:
            print(f"| {label} | {' | '.join(cells)} | {innocent} | {sum(r['seconds'] for r in runs):.0f} |")
    for result in results:
        label = "{name}, {precision}, {run}, {threads} thread(s)".format(**result["case"])
        if result["verdict"] not in (FOUND if "faults" in result else PASSES):
            print(f"{label}: {result['verdict']}. {result['summary']}")
        for row in result["blamed"][:_MOST_LISTED]:
            print(f"{label}: blamed", *(f"{v:.3g}" if isinstance(v, float) else v for v in row.values()))
        for fault in result.get("faults", ()):
            if not fault["found"]:
                print(
                    f"{label}: missed", *(fault[key] for key in ("module", "place", "kind", "index", "share"))
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "only", nargs="*", help=f"{', '.join([*SETS, *KINDS])}, models, or `table` for no runs"
    )
    parser.add_argument("--precision", choices=PRECISIONS, action="append")
    parser.add_argument("--threads", type=int, action="append", help="faults are planted with the first")
    parser.add_argument("--runs", choices=("healthy", "faults"), action="append")
    parser.add_argument("--seed", type=int, default=0, help="another one plants other faults")
    parser.add_argument("--folder", type=Path, default=Path("outputs/pretrained"))
    parser.add_argument("--mode", choices=("eval", "train"), default="eval", help="give each its own folder")
    parser.add_argument("--device", default="cpu", help="give each device a folder of its own")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    labels = {
        name: {label, kind, name, name.rpartition("/")[2]}
        for label, models in SETS.items()
        for name, kind in models.items()
    }
    if unknown := set(args.only).difference({"table"}, SETS, KINDS, *labels.values()):
        parser.error(f"there is no set, kind or model called {', '.join(sorted(unknown))}")
    threads = args.threads or THREADS
    runs = [{"run": "healthy", "threads": count} for count in threads]
    runs.append({"run": "faults", "threads": threads[0], "seed": args.seed})
    cases = (
        {"name": name, "precision": precision, **run}
        for name, precision, run in itertools.product(MODELS, args.precision or PRECISIONS, runs)
        if (not args.only or labels[name] & set(args.only)) and (not args.runs or run["run"] in args.runs)
    )

    def run_case(case: Case) -> Case:
        began, run = time.monotonic(), run_healthy if case["run"] == "healthy" else run_with_faults
        result = run(
            load(case["name"], PRECISIONS[case["precision"]][0], args.mode), case, device=args.device
        )
        return {**result, "seconds": round(time.monotonic() - began, 1)}

    path = args.folder / "runs.jsonl"
    run_once(path, cases, run_case)
    print_table(finished(path))


if __name__ == "__main__":
    main()
