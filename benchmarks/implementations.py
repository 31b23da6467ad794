"""transformers' models against themselves, run another way: as they are, and with a slip in one formula.

    python benchmarks/implementations.py                   # every way; then the table
    python benchmarks/implementations.py cached decoder/llama --dtype float32
    python benchmarks/implementations.py table

Each finished run is a line in outputs/implementations/runs.jsonl. Several processes share the runs.
"""

import argparse
import copy
import itertools
import random
import warnings
from pathlib import Path
from typing import Any

import torch
from corpus_models import builders
from resumable import Case, finished, run_once

from parity_runner import compare

WAYS = ("micro_batches", "sdpa", "cached")
DTYPES = ("float32", "bfloat16")
SLIP = 1e-4
RECURRENT = ("decoder/mamba", "decoder/rwkv")  # they keep a state, and no cache of keys and values


class Logits(torch.nn.Module):
    """Of one pass, or of a prompt and then three tokens from the cache."""

    def __init__(self, model: torch.nn.Module, is_cached: bool) -> None:
        super().__init__()
        self.model, self.is_cached = model, is_cached

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        cache, logits = None, []
        for part in input_ids.split([input_ids.size(1) - 3, 1, 1, 1], 1) if self.is_cached else [input_ids]:
            output = self.model(part, past_key_values=cache, use_cache=self.is_cached)
            cache, logits = output.get("past_key_values"), [*logits, output.logits]
        return torch.cat(logits, 1)


def job_for(name: str, way: str) -> tuple[torch.nn.Module, Any, dict[str, Any]] | None:
    """None if the model cannot be run that way."""
    build = builders("transformers")[name]
    torch.manual_seed(0)
    model, inputs = build()
    if way == "micro_batches":
        return model, inputs, {"micro_batches": 2, "reference_model": copy.deepcopy(model)}
    if way == "sdpa":
        uses_sdpa = model.config._attn_implementation == "sdpa"
        keys = {"reference_model": build("eager")[0], "share_weights": True} if uses_sdpa else None
        return keys and (model, inputs, keys)
    if not name.startswith("decoder/") or name in RECURRENT:
        return None
    keys = {"reference_model": Logits(copy.deepcopy(model), False), "backward": False, "mode": "eval"}
    return Logits(model, True), inputs["input_ids"], keys


def run(name: str, way: str, dtype: str) -> Case:
    job = job_for(name, way)
    if job is None:
        return {}
    model, inputs, keys = job
    keys |= {"dtype": dtype, "threads": 1, "reference": {"threads": 1}}
    healthy = compare(model, inputs, **keys)
    notes = [note for note in healthy.runs.notes[0] if "formulas" in note]
    result: Case = {"verdict": healthy.verdict, "summary": " ".join([healthy.runs.summary[0][:400], *notes])}
    if not healthy.passed:
        return result
    linears = healthy.tensors.query(
        "module_type in ('Linear', 'Conv1D', 'Conv2d') and role == 'output'"
    ).module
    layer = random.Random(f"{name} {way}").choice(sorted(set(linears)))
    model.get_submodule(layer).register_forward_hook(lambda module, given, output: output * (1 + SLIP))
    slipped = compare(model, inputs, **keys)
    if dtype == "float32":
        found = (slipped.verdict, slipped.culprit_module) == ("mismatch", layer)
    else:
        found = slipped.passed and any(
            "formulas differ" in n and f"`{layer}`" in n for n in slipped.runs.notes[0]
        )
    said = [slipped.runs.summary[0][:300], *(note for note in slipped.runs.notes[0] if "formulas" in note)]
    return {**result, "slip": {"layer": layer, "found": found, "said": " ".join(said)}}


def print_table(results: list[Case]) -> None:
    results = [result for result in results if "verdict" in result]
    print("| Way | dtype | Runs | Pass | Same formulas | Slips placed |\n|---|---|---|---|---|---|")
    for way, dtype in itertools.product(WAYS, DTYPES):
        runs = [r for r in results if (r["case"]["way"], r["case"]["dtype"]) == (way, dtype)]
        found = [r["slip"]["found"] for r in runs if "slip" in r]
        same = sum("formulas are the same" in r["summary"] for r in runs)
        print(f"| {way} | {dtype} | {len(runs)} | {len(found)} | {same} | {sum(found)} of {len(found)} |")
    for result in results:
        label = "{name}, {way}, {dtype}".format(**result["case"])
        if "slip" not in result or "formulas are the same" not in result["summary"]:
            print(f"{label}: {result['verdict']}. {result['summary']}")
        if "slip" in result and not result["slip"]["found"]:
            print(f"{label}: missed in {result['slip']['layer']}. {result['slip']['said']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"ways ({', '.join(WAYS)}), models, or `table` for no runs")
    parser.add_argument("--dtype", choices=DTYPES, action="append")
    parser.add_argument("--folder", type=Path, default=Path("outputs/implementations"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    names = [name for name in builders("transformers") if name.count("/") == 1]
    if unknown := set(args.only) - {"table", *WAYS, *names}:
        parser.error(f"there is no way or model called {', '.join(sorted(unknown))}")
    chosen = ([each for each in known if each in args.only] or known for known in (names, WAYS))
    cases = (
        {"name": name, "way": way, "dtype": dtype}
        for dtype, name, way in itertools.product(args.dtype or DTYPES, *chosen)
        if "table" not in args.only
    )
    path = args.folder / "runs.jsonl"
    run_once(path, cases, lambda case: run(**case))
    print_table(finished(path))


if __name__ == "__main__":
    main()
