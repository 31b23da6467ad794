"""What the user should know of how a comparison was made, and of what it left out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...candidates.candidate import Candidate
from ...judge.budget import BUDGET
from ...judge.combine import Judged, observations_in
from ...judge.experiments import NUDGED
from ...judge.formulas import OTHER_FORMULA
from ...verdicts import FAULTS
from ...wording import counted, module_name, number, some_names
from ...worker.protocol import probes, trace
from ...worker.protocol.keys import PACKS_SEQUENCES
from ...worker.protocol.schema import Determinism, Job, Tolerance
from ..explain.names import named_call
from ..replay import Replay

_COARSE = 0.02


def on_strict_determinism(candidate: Candidate) -> str:
    if candidate.description.setup.determinism == Determinism():
        return "It varies although determinism is strict."
    varies = candidate.ask(probes.VARIES_WHEN_STRICT.of(candidate.recording(trace.LAYERS)))
    varies = candidate.answers.setdefault("varies_when_strict", varies)
    if varies is None:
        return "Whether determinism=strict removes the variation was not tried."
    return f"determinism=strict {'does not remove' if varies else 'removes'} the variation."


def on_unused(layers: Sequence[str]) -> list[str]:
    note = (
        f"Layers with weights that did not run in this step, and so were not checked: {some_names(layers)}."
    )
    return [note] if layers else []


def on_small_differences(replay: Replay, judged: Sequence[Judged]) -> str | None:
    differing = [item for item in judged if item.finding.cause == OTHER_FORMULA]
    if not differing:
        return "The formulas are the same: in float64 each call agrees to within round-off."
    first = next((item for item in differing if item.finding.verdict == "round_off"), None)
    if first is None or first.observation is None:  # they are all exempt, and noted as such
        return None
    others = {item.owner.module for item in differing if item.phase == first.phase} - {first.owner.module}
    size, dtype = first.observation.statistics.rms, first.observation.precision.dtype
    return (
        f"The formulas differ by {number(size)} in the {first.phase} pass of "
        f"{named_call(replay.calls, first.owner)}, which is below {dtype} round-off."
        + (f" They differ in {counted(len(others), 'other module')} too." if others else "")
    )


def on_conditions(job: Job, candidate: Candidate, layers: Replay, judged: Sequence[Judged]) -> list[str]:
    return [
        *_on_idle_keys(job),
        *_on_the_reference(job, candidate, layers),
        *_on_precision(judged),
        *_on_precedents(judged),
        *_on_what_was_left_out(job, candidate, layers, judged),
        *candidate.runs.adaptations,
        *candidate.notes,
    ]


def _on_idle_keys(job: Job) -> Iterator[str]:
    if job.generate.args and job.generate.tokens is None:
        yield "generate.args has no effect without generate.tokens."
    if job.tolerance.max_kl != Tolerance().max_kl and not job.tolerance.is_budget:
        yield "tolerance.max_kl has no effect without tolerance=budget."


def _on_the_reference(job: Job, candidate: Candidate, layers: Replay) -> Iterator[str]:
    own, other = job.setup, job.reference.setup
    if candidate.is_rebuildable and not job.reference.model and own == replace(other, threads=own.threads):
        yield "Both sides have the same model and set-up, so the candidate was only compared with itself."
    if ops := layers.reply.in_float32:
        yield f"The reference ran {some_names(ops)} in float32, and shares any fault of that kernel's."


def _on_precision(judged: Sequence[Judged]) -> Iterator[str]:
    errors: dict[str, float] = {}
    for seen in observations_in(item for item in judged if item.finding.cause == "quantization"):
        errors.setdefault(seen.owner.module, seen.statistics.rms)
    if errors:
        each = ", ".join(
            f"`{name}` {errors[name]:.2%}" for name in sorted(errors, key=errors.__getitem__)[::-1]
        )
        yield f"The errors of the quantised layers, worst first: {each}."
    of_order = observations_in(i for i in judged if i.finding.cause == "summation_order" and i.role is None)
    coarse = [seen for seen in of_order if seen.precision.is_narrow and seen.statistics.rms > _COARSE]
    if coarse:
        modules = some_names(list(dict.fromkeys(seen.owner.module for seen in coarse)))
        worst = max(seen.statistics.rms for seen in coarse)
        yield f"Long sums lose up to {worst:.0%} to rounding in {modules}."
    if allowed := sorted(
        {seen.precision.allowed for seen in observations_in(judged) if seen.precision.allowed}
    ):
        yield f"{' and '.join(allowed)} is on, so the layers that use it were judged at that precision."
    failing = (i for i in judged if i.finding.verdict in FAULTS and i.finding.cause != BUDGET)
    if exempt := sorted({i.owner.module for i in failing if i.exempt}):
        yield f"Exempt, and failing: {some_names(exempt)}."


def _on_precedents(judged: Sequence[Judged]) -> Iterator[str]:
    calls = {i.owner: source for i in judged if (source := i.finding.precedent) and source != i.owner}
    if calls:
        names = dict.fromkeys(module_name(source.module) for source in calls.values())
        yield (
            f"The verdict of {some_names(list(names))} was carried over to "
            f"{counted(len(calls), 'more call')} with the same ops and the same error."
        )


def _on_what_was_left_out(
    job: Job, candidate: Candidate, layers: Replay, judged: Sequence[Judged]
) -> Iterator[str]:
    runs, dropouts_off = candidate.runs, candidate.summary.loaded.dropouts_off
    if any(PACKS_SEQUENCES in call.ops for call in layers.calls.values()):
        yield "TransformerEncoder gives zeros for padded positions in inference, so those were left out."
    if dropouts_off:
        yield f"Dropout was switched off in {counted(dropouts_off, 'place')}: its draws cannot be shared."
    if not (candidate.description.can_watch_ops and layers.reference.description.can_watch_ops):
        yield (
            "A release before torch 2.1 cannot be watched op by op, so no op is named in it, and decisions "
            "and casts inside a module are not followed."
        )
    by_layer = runs.failures.get(trace.LAYERS)
    if by_layer and len(runs.failures) == 1:
        yield f"The model runs, but not under observation, so it was mostly judged whole. {by_layer.error}"
    if not candidate.description.execution.sees_ops:
        yield f"execution={job.execution} was judged layer by layer, and as one whole program."
    elif not by_layer and (trace.WHOLE in runs.recordings or (runs.strays and not runs.distinct)):
        yield "Unobserved, the model gives other bits, so it was also judged whole."
    if layers.reply.unwatched:
        names = [module_name(name) for name in layers.reply.unwatched]
        yield f"Watching {some_names(names)} from inside would upset it, so it was judged as a whole."
    if runs.unconverted:
        yield f"Not convertible alone, and so checked only in the whole: {some_names(runs.unconverted)}."
    if layers.header.is_assembled:
        return
    if not runs.input_gradients and not runs.failures:
        yield "The model cannot give gradients for its inputs, so none were compared."
    if not candidate.is_torch:
        return
    if job.backward and not runs.failures and not any(item.phase == "backward" for item in judged):
        yield "No output has a gradient."
    if not candidate.is_rebuildable and any(seen.gave_up(NUDGED) for seen in observations_in(judged)):
        yield "The trace lacks some experiments that need the live candidate; they were not done."
