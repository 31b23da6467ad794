"""Whether all of a step's results could be compared."""

from collections.abc import Iterator, Sequence

from ...judge.gaps import gap, gaps_in, gaps_of_nans
from ...judge.policy import is_exempt
from ...wording import some_names
from ...worker.protocol import trace
from ..examine import Examination
from ..explain.names import named_call
from ..findings import Findings
from ..step import Step


def check_completeness(step: Step) -> Iterator[Findings]:
    step.result.is_accounted_for = step.candidate.runs.strays is not None
    yield _gaps(step.examined, step.job.backward)


def _gaps(replays: Sequence[Examination], backward: bool) -> Findings:
    complete = [replay for replay in replays if replay.header.complete]
    if not complete:
        return Findings([gap("forward", "unobserved", _why_unobserved(replays[0]))])
    finest = complete[0]
    found = Findings(gaps_in(finest.reply, finest.observations, backward))
    if ops := _compared_with_themselves(finest):
        detail = (
            f"{some_names(ops)} has no float64 form, so its kernel was only compared with itself. "
            "Give a reference.model that does without it."
        )
        found.judged.append(gap("forward", "same_kernel", detail))
    found.notes += finest.candidate.runs.left_out
    if nan := finest.reply.shared_nan:
        place = (
            "the inputs" if nan.is_given else f"the {nan.phase} pass of {named_call(finest.calls, nan.owner)}"
        )
        found.lead_note = f"Both sides have NaNs, starting in {place}."
        found.judged += gaps_of_nans(nan, found.lead_note)
    for failure in filter(None, (replay.failure for replay in complete)):
        found.judged.append(
            gap("forward", "unobserved", f"The reference raises on the whole program. {failure.error}")
        )
    return found


def _compared_with_themselves(replay: Examination) -> list[str]:
    """The ops with no float64 form, for which both sides ran the very same float32 kernel."""
    theirs, ours = replay.candidate.description, replay.reference.description
    is_same_place = all(
        getattr(theirs.setup, key) == getattr(ours.setup, key) for key in ("device", "python", "env")
    )
    callers = [
        c
        for c in replay.calls.values()
        if c.narrowest and c.narrowest.dtype == "float32" and not is_exempt(replay.tolerance, c.call)
    ]
    used = {op for call in callers for op in call.ops} if is_same_place else set()
    return [op for op in replay.reply.in_float32 if op.rpartition(".")[2].rstrip("_") in used]


def _why_unobserved(layers: Examination) -> str:
    opening = "The model runs, but not under observation, so no result was compared."
    failure = layers.candidate.runs.failures.get(trace.LAYERS)
    if failure is None:
        return opening
    cause = (
        " Its tensors cannot be read with Python dispatch off, as where a backend is a tensor subclass."
        if "out of meta tensor" in failure.error
        else ""
    )
    return f"{opening}{cause} Observing raised {failure.last_line}"
