"""Excusing layers that fail only when compiled or exported alone, which the user never does."""

from collections.abc import Iterator
from dataclasses import replace

from ...judge.evidence import Finding
from ...wording import some_names
from ...worker.protocol import thresholds, trace
from ...worker.protocol.keys import ROOT
from ...worker.protocol.messages import CompareResults, Recorded
from ..findings import Findings
from ..step import Step
from .strays import judge_strays
from .whole_program import WholeProgram

_ALONE = Finding("inconclusive", "unseen", "It is wrong when converted alone, and not in the whole program.")


def check_parts_alone(step: Step) -> Iterator[Findings]:
    """Excuse a layer if the whole program passes, and the layer's fault is large enough to have shown."""
    layers = step.layers
    runs, units = layers.candidate.runs, set(layers.header.units) - {ROOT}
    faults = [i for i in step.judged if i.is_fault and i.observation and i.owner.module in units]
    if not faults or trace.WHOLE not in runs.recordings or not layers.candidate.can_run:
        return
    whole = WholeProgram(layers, layers.candidate.recording(trace.WHOLE))
    replay, judged = whole.judged_whole()
    if replay.failure or any(item.is_fault for item in judged):
        return
    modules = list(dict.fromkeys(item.owner.module for item in faults))[: thresholds.MOST_TRIED]
    alone = [module for module in modules if _would_show(whole, module)]
    note = f"The whole program is right, though converted alone, {some_names(alone)} would be wrong."
    yield Findings(
        revised={item: replace(item, finding=_ALONE) for item in faults if item.owner.module in alone},
        lead_note=note if alone else None,
    )


def _would_show(whole: WholeProgram, module: str) -> bool:
    """Whether converting only this module moves the results from the whole program's beyond round-off."""
    with_fault = whole.record([module])
    rows = (
        whole.layers.reference.ask(CompareResults(whole.recording, with_fault))
        if isinstance(with_fault, Recorded)
        else []
    )
    return any(item.is_fault for item in judge_strays(whole.layers, rows))
