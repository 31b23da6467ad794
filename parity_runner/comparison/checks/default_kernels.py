"""A look at the kernels that users get, where deterministic algorithms have torch run others.

Off the CPU it swaps some kernels for decompositions, so a fault in one of those would never show.
"""

from dataclasses import asdict, replace
from typing import NamedTuple

from ...config.schema import Setup
from ...judge.combine import Judged
from ...judge.policy import rule_for
from ...wording import some_names
from ...worker.protocol import trace
from ...worker.protocol.keys import CallId
from ..sides.sides import is_arbiter, setup_of
from .cross_checks import CrossChecks
from .replay import Replay, module_name

_SWAPPED = "calls_with_other_ops"


class DefaultKernels(NamedTuple):
    note: str
    audit: Replay | None = None
    failing: tuple[Judged, ...] = ()


def judge_default_kernels(bench: CrossChecks, layers: Replay) -> DefaultKernels | None:
    """None if no kernel was swapped. Results that only vary are left out, as the job itself repeats."""
    candidate, setup = layers.examined, setup_of(bench.job)
    setup = replace(setup, determinism=replace(setup.determinism, deterministic_algorithms=False))
    swapped = _swapped_calls(layers, setup)
    if not swapped:
        return None
    names = some_names(list(dict.fromkeys(module_name(call) or "the model" for call in swapped)))
    fact = f"Deterministic algorithms replace the usual kernels in {names}"
    if not candidate.side:
        return DefaultKernels(f"{fact}, and a saved trace cannot check those.")
    audit = bench.examine(bench.start("usual kernels", setup, bench.job.model), layers.reference)
    audit.observations = [seen for seen in audit.observations if seen.owner in swapped]
    failing = tuple(
        replace(item, role="default_kernel")
        for item in audit.judge()
        if item.counts and item.finding.verdict not in ("identical", "round_off", "nondeterministic")
    )
    if failing or audit.examined.facts["failures"]:
        return DefaultKernels(f"{fact}. The replacements pass, and the usual ones do not.", audit, failing)
    return DefaultKernels(f"{fact}, so both were checked.")


def _swapped_calls(layers: Replay, relaxed: Setup) -> list[CallId]:
    candidate = layers.examined
    is_swapping = candidate.facts["environment"].get("deterministic_algorithms") and relaxed.device != "cpu"
    if not (is_swapping and layers.reply["facts"].get("saw_ops") and is_arbiter(layers.reference.setup)):
        return []
    if candidate.is_live:
        folder = str(candidate.folder / trace.LAYERS)
        found = candidate.ask(_SWAPPED, folder=folder, determinism=asdict(relaxed.determinism))
        # If one of those kernels killed the worker, only a recording can say which.
        candidate.answers[_SWAPPED] = list(layers.calls) if found is None else found
    calls = [CallId(*call) for call in candidate.answers.get(_SWAPPED, ())]
    # Any other policy holds the job's own set-up to its limit, and not one that nobody asked for.
    return [call for call in calls if rule_for(layers.tolerance, module_name(call)).policy == "calibrated"]
