"""Checking the kernels that users normally get, where `deterministic_algorithms` has replaced them.

Off the CPU, torch swaps some kernels for decompositions, so a fault in one of those would never show.
"""

from collections.abc import Iterator
from dataclasses import replace

from ...judge.policy import rule_for
from ...verdicts import PASSES
from ...wording import some_names
from ...worker.protocol import probes
from ...worker.protocol.keys import CallId, module_name
from ..examine import Examination
from ..findings import Findings
from ..step import Step
from .layers import crashes_in

_SWAPPED = "calls_with_other_ops"  # its label in a saved trace


def check_default_kernels(step: Step) -> Iterator[Findings]:
    """Record the step again with the usual kernels. Mere run-to-run variation is expected, and ignored."""
    swapped = _swapped_calls(step.layers)
    if not swapped:
        return
    names = some_names(list(dict.fromkeys(module_name(call) or "the model" for call in swapped)))
    opening = f"Deterministic algorithms replace the usual kernels in {names}"
    # A fixed tolerance was chosen for the job's own set-up, so it is not applied to other kernels.
    swapped = [c for c in swapped if rule_for(step.job.tolerance, module_name(c)).policy == "calibrated"]
    if not swapped:
        yield Findings(lead_note=f"{opening}. To check those too, set determinism=stock.")
    elif not step.candidate.is_rebuildable:
        yield Findings(lead_note=f"{opening}, and a saved trace cannot check those.")
    else:
        usual = step.bench.examine_other(
            step.bench.start("usual kernels", step.job.with_usual_kernels), step.layers.reference
        )
        judged = usual.judged_where(lambda seen: seen.owner in swapped)
        failing = [
            replace(i, role="default_kernel") for i in judged if i.counts and i.finding.verdict not in PASSES
        ]
        fails = failing or usual.candidate.runs.failures
        outcome = (
            ". The replacements pass, and the usual ones do not." if fails else ", so both were checked."
        )
        yield Findings(failing, lead_note=opening + outcome, shown_in=usual)
        yield crashes_in(usual)


def _swapped_calls(layers: Examination) -> list[CallId]:
    """The calls that run other ops once deterministic algorithms are switched off."""
    candidate = layers.candidate
    is_swapping = (
        candidate.description.environment.get("deterministic_algorithms") and candidate.job.device != "cpu"
    )
    saw_ops = layers.header.saw_ops and layers.header.complete
    if not (is_swapping and saw_ops and layers.reference.description.is_arbiter):
        return []
    if candidate.can_run:
        found = candidate.ask(probes.CALLS_WITH_USUAL_KERNELS.of(layers.recording))
        # No answer means that a usual kernel killed the worker. Check all calls, to find which.
        candidate.answers[_SWAPPED] = list(layers.calls) if found is None else found
    return [CallId(*call) for call in candidate.answers.get(_SWAPPED, ())]
