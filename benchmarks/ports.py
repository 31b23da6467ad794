"""Ports whose tensors are paired by value: planted slips, and the time that pairing takes.

    python benchmarks/ports.py slips --seed 7     # seeds 0 to 6 served for tuning
    python benchmarks/ports.py slips --only 7 31  # these alone, each with its summary
    python benchmarks/ports.py speed

A slip counts only if, in float64, it moves the results by 10 times the round-off of the port's dtype.
Its place is right if it is the module that holds it: for a coarse dump, the block. A pair is wrong if its two
tensors share their values in float64 neither in the port, nor with none or only one of its layers slipping.
Values cannot tell two copies of an array apart, so either counts.
"""

import argparse
import random
import re
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import ports_truth as truth
import torch
from ports_models import ONLY_AT_PADDING, ONLY_IN_GRADIENT, Filter, Whiten
from ports_originals import NAMES
from resumable import Case, finished, run_once
from safetensors.torch import save_file

from parity_runner import Report, compare
from parity_runner.job import run_job
from parity_runner.launch.server import Interpreter, start_worker
from parity_runner.verdicts import FAULTS, PASSES
from parity_runner.worker.protocol.schema import Job, Model

HERE = Path(__file__).absolute().parent
SLIPS = {"torch": 32, "fine": 28, "coarse": 20, "bfloat16": 12, "alone": 12, "onnx": 12, "jax": 6}
DUMPS = ("fine", "coarse", "bfloat16", "alone")
IN_EVERY_LAYER = 0.25
# Imported once by the workers' server, and not by each job.
IMPORTS = [
    "transformers.models.llama.modeling_llama",
    "transformers.models.bert.modeling_bert",
    *("torchvision", "jax"),
]


def dtype_of(kind: str) -> torch.dtype:
    return torch.bfloat16 if kind == "bfloat16" else torch.float32


def run_port(case: Case, slips: list) -> torch.nn.Module:
    """A port that has run, and so knows where it could slip."""
    port = truth.port_of(case["name"], case["seed"], slips, folds=case["kind"] == "onnx")
    port(**truth.batch_of(case["name"], case["seed"]))
    return port


def cases(seed: int) -> Iterator[Case]:
    for kind, count in SLIPS.items():
        chance, used = random.Random(f"{seed} {kind}"), {}
        yield from ({"kind": kind, "name": name, "seed": seed, "slips": []} for name in NAMES)
        for number in range(count):
            # The two forms of BERT take turns, so that each architecture gets a third.
            name = ("llama", "bert_padded", "resnet", "llama", "bert", "resnet")[number % 6]
            case = {"kind": kind, "name": name, "seed": seed}
            in_gradient = kind in ("torch", "jax") and number < 2
            sites = [s for s in run_port(case, []).plan.sites if (s[0] in ONLY_IN_GRADIENT) == in_gradient]
            while True:
                names = sorted({slip for slip, _ in sites})
                slip = chance.choice(names)
                home = chance.choice([home for each, home in sites if each == slip])
                like = re.sub(r"(layers?)\.\d", r"\1.\\d", home) if chance.random() < IN_EVERY_LAYER else home
                slips = [list(site) for site in sites if site[0] == slip and re.fullmatch(like, site[1])]
                is_new = (name, slip) not in used or (chance.random() < 0.1 and slips not in used[name, slip])
                if kind == "alone" and slip in ONLY_AT_PADDING:
                    continue
                if is_new and truth.effect(name, seed, slips, dtype_of(kind), in_gradient) > truth.CLEARLY:
                    break
            used.setdefault((name, slip), []).append(slips)
            yield {**case, "slips": slips}


def right_places(case: Case) -> list[str]:
    port, kind, right = run_port(case, case["slips"]), case["kind"], set()
    paths = {module: path for path, module in port.named_modules()}
    for slip, home in case["slips"]:
        part, holders = port.plan.sites[slip, home]
        if kind == "torch":
            # A swap lies in the module that holds both, and in each of the two.
            swapped = [m for m in part.modules() if len(holders) > 1 and getattr(m, "home", None) in holders]
            right.update(paths[each] for each in (part, *swapped))
            continue
        right.update(holders)
        if kind == "coarse":
            right.update(top.home for top in (port.entry, *port.stages, port.exit) if part in top.modules())
        if kind == "onnx" and isinstance(part, Filter | Whiten):
            unit = port.get_submodule(paths[part].rpartition(".")[0])
            right.update(each.home for each in unit.modules())
    return sorted(right)


def dump_of(case: Case, slips: list, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The same meaningless names for a port and its twins."""
    kind = case["kind"]
    arrays = truth.dump_of(case["name"], case["seed"], slips, dtype, kind == "coarse", kind == "alone")
    labels = sorted(arrays)
    random.Random(case["seed"]).shuffle(labels)
    return {f"t{number}": arrays[label].contiguous() for number, label in enumerate(labels)}


def report_on(case: Case, folder: Path) -> Report:
    kind, name, seed, slips = case.values()
    original, batch = truth.original(name, seed), truth.batch_of(name, seed)
    if kind == "torch":
        return compare(truth.port_of(name, seed, slips), batch, reference_model=original)
    if kind in DUMPS:
        model = Model("arrays", path=str(folder / "dump.safetensors"))
        save_file(dump_of(case, slips, dtype_of(kind)), model.path)
    elif kind == "onnx":
        model, port = Model("onnx", path=str(folder / "port.onnx")), run_port(case, slips)
        # The older exporter, as it is many times faster.
        torch.onnx.export(port, (), model.path, kwargs=batch, input_names=list(batch), dynamo=False)
    else:
        torch.save(original.state_dict(), folder / "weights.pt")
        arguments = {"name": name, "weights": str(folder / "weights.pt"), "slips": slips}
        model = Model("jax", path=str(HERE / "ports_models.py"), args=arguments)
    job = Job(model=model, mode="eval", backward=kind == "jax")
    job.reference.model = Model(
        "file", path=str(HERE / "ports_originals.py"), args={"name": name, "seed": seed}
    )
    return Report(run_job(job, None), None)


def checked_pairs(case: Case, report: Report) -> tuple[int, list[str]]:
    """How many pairs were checked, and the wrong ones. An ONNX file's or a jaxpr's values are not known."""
    kind, name, seed, slips = case.values()
    variants = [[], slips, *([slip] for slip in slips if len(slips) > 1)]
    if kind in DUMPS:
        twins = [dump_of(case, each, torch.float64) for each in variants]
    elif kind == "torch":
        batch = truth.batch_of(name, seed, torch.float64)
        twins = [truth.tensors_of(truth.port_of(name, seed, s, torch.float64), batch) for s in variants]
    else:
        return 0, []
    originals, rows = (
        truth.originals_tensors(name, seed),
        report.pairs.dropna(subset=["reference", "candidate"]),
    )
    wrong = [
        f"{row.reference} with {row.candidate}, {row.view}, at {row.distance:.1e}"
        for row in rows.itertuples()
        if not any(
            truth.share_values(originals[row.reference], twin[each])
            for each in truth.copies_of(row.candidate, twins[1])
            for twin in twins
            if each in twin
        )
    ]
    return len(rows), wrong


def run_case(case: Case) -> Case:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        report = report_on(case, Path(folder))
    pairs, wrong = checked_pairs(case, report)
    found = {"verdict": report.verdict, "culprit": report.culprit_module, "summary": report.runs.summary[0]}
    seconds = time.perf_counter() - started
    return {**found, "right": right_places(case), "pairs": pairs, "wrong_pairs": wrong, "seconds": seconds}


def miss_in(result: Case) -> str | None:
    verdict, culprit = result["verdict"], result["culprit"]
    if not result["case"]["slips"]:
        return None if verdict in PASSES else "false alarm"
    if verdict not in FAULTS:
        return "false pass" if verdict in PASSES else "undecided"
    if culprit in result["right"]:
        return None
    is_around = culprit == "" or any(each.startswith(f"{culprit}.") for each in result["right"])
    return "too wide" if is_around else "elsewhere"


def describe(number: int, result: Case) -> None:
    kind, name, _, slips = result["case"].values()
    slip = f"{slips[0][0]} in {result['right']}" if slips else "healthy"
    print(f"{number}: {kind}, {name}, {slip}: {miss_in(result) or 'right'}, {result['verdict']}")
    print(f"    {result['summary']}")
    for pair in result["wrong_pairs"][:3]:
        print(f"    wrong pair: {pair}")


def print_table(results: list[Case]) -> None:
    heads = (
        "Port, False alarms, Slips, False passes, Undecided, Right module, Too wide, Elsewhere, Wrong pairs"
    )
    print(f"| {heads.replace(',', ' |')} | Seconds |\n|{'---|' * 10}")
    for kind in (*SLIPS, "all"):
        runs = [result for result in results if kind in (result["case"]["kind"], "all")]
        healthy, slipped = (
            [miss_in(r) for r in runs if bool(r["case"]["slips"]) == s] for s in (False, True)
        )
        wrong, pairs = sum(len(r["wrong_pairs"]) for r in runs), sum(r["pairs"] for r in runs)
        cells = [kind, f"{healthy.count('false alarm')} of {len(healthy)}", len(slipped)]
        cells += [slipped.count("false pass"), slipped.count("undecided")]
        cells += [f"{slipped.count(None)} ({slipped.count(None) / max(len(slipped), 1):.0%})"]
        cells += [slipped.count("too wide"), slipped.count("elsewhere")]
        cells += [f"{wrong} of {pairs:,}" if pairs else "not checked", round(sum(r["seconds"] for r in runs))]
        print("|", " | ".join(map(str, cells)), "|")


def run_slips(seed: int, only: list[int] | None, log: Path | None) -> None:
    for name in NAMES:  # or a false alarm would be none
        port = truth.port_of(name, seed, dtype=torch.float64)
        ours = port(**truth.batch_of(name, seed, torch.float64)).values()
        for number, output in enumerate(ours):
            torch.testing.assert_close(
                output, truth.originals_tensors(name, seed)[str(number)], rtol=0, atol=1e-5
            )
    every = list(cases(seed))
    start_worker(Interpreter(), IMPORTS, uses_accelerator=False).stop()
    with tempfile.TemporaryDirectory() as folder:
        log = log or Path(folder) / "results.jsonl"
        run_once(log, [every[number] for number in only] if only else every, run_case)
        results = [result for result in finished(log) if result["case"] in every]
    for result in results:
        if only or miss_in(result) or result["wrong_pairs"]:
            describe(every.index(result["case"]), result)
    print_table(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=["slips", "speed"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the cases to run")
    parser.add_argument("--log", type=Path, help="a file that keeps the results, to go on later")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.stage == "slips":
        run_slips(args.seed, args.only, args.log)
    else:
        from ports_speed import run_speed

        run_speed(args.seed)


if __name__ == "__main__":
    main()
