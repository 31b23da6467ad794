"""One mistake at a time in public models, with plain torch in float64 as the judge of whether it matters.

    python benchmarks/slips.py                         # numbers 0 to 99, which serve for tuning
    python benchmarks/slips.py --first 100 --last 199  # held out: run them only once tuning has stopped
    python benchmarks/slips.py 17 42                   # these alone, each with its report
    python benchmarks/slips.py --log outputs/slips.jsonl  # to go on later, or to share between processes

A slip is decided by its number alone. It has `changed` the function if some output, gradient or written
buffer moves by 20 times float32's own error in that tensor. Under 1e-5 times, the function is the `same`.
A slip between the two is `faint`, and may get any verdict. So is one that shows only under other seeds.
"""

import argparse
import copy
import functools
import random
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from corpus_models import Built, from_diffusers, transformer
from resumable import Case, finished, run_once
from slip_judge import Broken, Judge, differs_under_other_draws, truth_of, vary_constants, weights_of
from slip_kinds import CHECKPOINT, HARMLESS, KINDS, NoPlace, Slip, Subject, studied

from parity_runner import Report, compare

_TRIES_PER_MODEL = 8
_FRESH = 0.7  # of the slips outside the checkpoint, which makes about half of all
_IDLE_KEPT = 0.3  # of the mistakes that change nothing, or they would crowd out the others


def _from_torchvision(name: str) -> Built:
    from torchvision import models

    stages = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
    build = {
        "vit": lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32, dropout=0.1, num_classes=10),
        "convnext": lambda: models.ConvNeXt(stages, stochastic_depth_prob=0.2, num_classes=10),
        "swin": lambda: models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=10),
        "mobilenet_v2": lambda: models.MobileNetV2(10, 0.25, [[1, 32, 1, 1], [4, 64, 2, 2]]),
    }[name]
    return build(), torch.randn(4, 3, 32, 32)


def _from_timm(name: str) -> Built:
    import timm

    sizes = {
        "test_vit": {"img_size": 48, "depth": 2, "embed_dim": 32, "init_values": 1e-6},
        "test_mambaout": {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 16)},
    }
    return timm.create_model(name, num_classes=10, **sizes.get(name, {})), torch.randn(2, 3, 48, 48)


def _with_experts(name: str) -> Built:
    model, inputs = transformer("decoder", name)
    model.set_experts_implementation("eager")  # the grouped kernel has no float64
    return model, inputs


MODELS: dict[str, Callable[[], Built]] = {
    f"{library}/{name}": functools.partial(build, name)
    for library, build, names in (
        ("transformers", functools.partial(transformer, "decoder"), "llama gemma2 gpt2 gptj bloom"),
        ("transformers", functools.partial(transformer, "encoder"), "bert deberta-v2"),
        ("transformers", functools.partial(transformer, "encoder-decoder"), "t5 bart"),
        ("transformers", functools.partial(transformer, "vision"), "dinov2 swinv2 convnextv2"),
        ("transformers", _with_experts, "mixtral"),
        ("timm", _from_timm, "test_vit test_efficientnet test_resnet test_nfnet test_mambaout"),
        ("torchvision", _from_torchvision, "vit convnext swin mobilenet_v2"),
        ("diffusers", from_diffusers, "unet dit"),
    )
    for name in names.split()
}


@dataclass
class Drawn:
    original: torch.nn.Module
    slipped: torch.nn.Module
    inputs: Any
    facts: Case


def _train(model: torch.nn.Module) -> None:
    """As if it had been: no weight is constant, or as its initialiser left it."""
    for weight in weights_of(vary_constants(model)).values():
        if weight.dim() > 1:
            weight += torch.randn_like(weight) * 0.5 * weight[0].numel() ** -0.5
        else:
            weight *= 0.9 + 0.2 * torch.rand_like(weight)


def _right_modules(slip: Slip, subject: Subject) -> list[str]:
    """A module that is never called cannot be at fault alone, so the nearest one around it counts too."""
    right = set(slip.modules)
    for name in slip.modules:
        while name and name not in subject.called:
            name = name.rpartition(".")[0]
        right.add(name)
    return sorted(right)


def draw(number: int) -> Drawn:
    """The kinds take turns. What cannot be slipped in, raises or gives NaNs is drawn again."""
    rng, kind = random.Random(number), list(KINDS)[number % len(KINDS)]
    may_be_idle = kind in HARMLESS or rng.random() < _IDLE_KEPT
    while True:
        name, mode = rng.choice(list(MODELS)), rng.choice(("train", "eval"))
        is_fresh = kind not in CHECKPOINT and rng.random() < _FRESH
        torch.manual_seed(rng.getrandbits(32))
        original, inputs = MODELS[name]()
        untrained = copy.deepcopy(weights_of(original.train(mode == "train")))
        if not is_fresh:
            _train(original)
        subject, judge = studied(original, inputs, untrained), None
        for _ in range(_TRIES_PER_MODEL):
            slipped = copy.deepcopy(original)
            try:
                slip = KINDS[kind](slipped, subject, rng)
            except NoPlace:
                continue
            judge = judge or Judge(original, inputs, is_fresh)
            try:
                change, tensor = judge.change(slipped, slip.weights)
            except Broken:
                continue
            truth = truth_of(change)
            if may_be_idle or truth != "same":
                if truth == "same" and differs_under_other_draws(original, slipped, inputs):
                    truth = "faint"
                facts = {"kind": kind, "model": name, "mode": mode, "is_fresh": is_fresh, "what": slip.what}
                facts |= {"truth": truth, "change": change, "tensor": tensor}
                return Drawn(original, slipped, inputs, facts | {"right": _right_modules(slip, subject)})


def tried(number: int) -> tuple[Case, Report]:
    started = time.process_time()
    drawn = draw(number)
    report = compare(drawn.slipped, drawn.inputs, reference_model=drawn.original)
    said = {"verdict": report.verdict, "passed": report.passed, "culprit": report.culprit_module}
    said |= {"summary": report.runs.summary[0][:400], "seconds": time.process_time() - started}
    return {"number": number, **drawn.facts, **said}, report


def outcome_of(result: Case) -> str:
    if result["verdict"] in ("inconclusive", "error"):
        return result["verdict"]
    if result["truth"] == "faint":
        return "faint"
    if result["truth"] == "same":
        return "right pass" if result["passed"] else "false alarm"
    if result["passed"]:
        return "false pass"
    return "right module" if result["culprit"] in result["right"] else "wrong module"


def described(result: Case) -> str:
    return (
        "{number}: {outcome}. {model}, {mode}, {weights}, {kind} in {right}: {what}. "
        "Judge: {truth}, {change:.2g} times float32's error ({tensor}). Verdict: {verdict} at {culprit!r}. "
        "Run it alone: python benchmarks/slips.py {number}"
    ).format(**result, outcome=outcome_of(result), weights="fresh" if result["is_fresh"] else "trained")


def print_table(results: list[Case]) -> None:
    truths, misses = ("changed", "same", "faint"), ("false pass", "false alarm", "inconclusive", "error")
    header = ["kind", "slips", *truths, *misses, "right module, of those changed", "verdicts"]
    print("|", " | ".join(map(str.capitalize, header)), "|\n" + "|---" * len(header) + "|")
    for kind in [*KINDS, "all"]:
        if runs := [result for result in results if kind in (result["kind"], "all")]:
            judged, outcomes = Counter(run["truth"] for run in runs), Counter(map(outcome_of, runs))
            placed = f"{outcomes['right module'] / judged['changed']:.0%}" if judged["changed"] else ""
            verdicts = ", ".join(f"{n} {v}" for v, n in Counter(run["verdict"] for run in runs).most_common())
            row = [kind, len(runs), *(judged[each] for each in truths), *(outcomes[each] for each in misses)]
            print("|", " | ".join(map(str, [*row, placed, verdicts])), "|")
    seconds = sum(result["seconds"] for result in results)
    print(f"\n{len({result['model'] for result in results})} architectures, {seconds:.0f} s of one core\n")
    for result in results:
        if outcome_of(result) in (*misses, "wrong module"):
            print(described(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("numbers", nargs="*", type=int, help="in place of the range")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--last", type=int, default=99)
    parser.add_argument("--log", type=Path, help="a file of results. Slips that are in it are not run again.")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    numbers = args.numbers or range(args.first, args.last + 1)

    def run(number: int) -> Case:
        result, report = tried(number)
        if args.numbers:
            print(described(result), report, "", sep="\n")
        elif not args.log:
            print(number, outcome_of(result), flush=True)
        return result

    if args.log:
        run_once(args.log, ({"number": number} for number in numbers), lambda case: run(**case))
        results = [result for result in finished(args.log) if result["number"] in numbers]
    else:
        results = [run(number) for number in numbers]
    print_table(sorted(results, key=lambda result: result["number"]))


if __name__ == "__main__":
    main()
