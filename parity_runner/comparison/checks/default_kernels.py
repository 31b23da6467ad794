"""A look at the kernels that users get, where deterministic algorithms have torch run others.

Off the CPU it swaps some kernels for decompositions, so a fault in one of those would never show.
"""

from dataclasses import replace

from ...judge.policy import rule_for
from ...verdicts import PASSES
from ...wording import some_names
from ...worker.protocol.keys import CallId, module_name
from ...worker.protocol.messages import CallsWithOtherOps
from ...worker.protocol.schema import Setup
from .cross_checks import CrossChecks
from .findings import Findings
from .inquiry import judge
from .replay import Replay

_SWAPPED = "calls_with_other_ops"  # its label in a saved trace


def check_default_kernels(cross: CrossChecks, layers: Replay) -> Findings:
    """Results that only vary are left out, as the job itself repeats."""
    setup = cross.job.setup
    setup = replace(setup, determinism=replace(setup.determinism, deterministic_algorithms=False))
    swapped = _swapped_calls(layers, setup)
    if not swapped:
        return Findings()
    names = some_names(list(dict.fromkeys(module_name(call) or "the model" for call in swapped)))
    opening = f"Deterministic algorithms replace the usual kernels in {names}"
    # Any other policy holds the job's own set-up to its limit, and not one that nobody asked for.
    swapped = [c for c in swapped if rule_for(layers.tolerance, module_name(c)).policy == "calibrated"]
    if not swapped:
        return Findings(lead_note=f"{opening}. To check those too, set determinism=stock.")
    if not layers.recorded.side:
        return Findings(lead_note=f"{opening}, and a saved trace cannot check those.")
    replay = cross.examine(cross.start("usual kernels", setup), layers.reference)
    failing = [
        replace(item, role="default_kernel")
        for item in judge(replay, [seen for seen in replay.observations if seen.owner in swapped])
        if item.counts and item.finding.verdict not in PASSES
    ]
    if failing or replay.recorded.runs.failures:
        note = f"{opening}. The replacements pass, and the usual ones do not."
        return Findings(failing, lead_note=note, replay=replay)
    return Findings(lead_note=f"{opening}, so both were checked.")


def _swapped_calls(layers: Replay, relaxed: Setup) -> list[CallId]:
    candidate = layers.recorded
    is_swapping = (
        candidate.description.environment.get("deterministic_algorithms") and relaxed.device != "cpu"
    )
    saw_ops = layers.header.saw_ops and layers.header.complete
    if not (is_swapping and saw_ops and layers.reference.description.is_arbiter):
        return []
    if candidate.is_live:
        found = candidate.ask(CallsWithOtherOps(layers.recording, relaxed.determinism))
        # If one of those kernels killed the worker, only a recording can say which.
        candidate.answers[_SWAPPED] = list(layers.calls) if found is None else found
    return [CallId(*call) for call in candidate.answers.get(_SWAPPED, ())]
