"""Checking a recorded step. Every rank comes here at the same point, and makes the same collectives."""

import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ....comparison.explain.culprits import Culprit
from ....comparison.findings import Findings
from ....comparison.history import History
from ....comparison.result import Result
from ....job import finished_tables
from ....judge.combine import Judged
from ....judge.evidence import Finding
from ....judge.gaps import gap
from ....judge.policy import is_exempt
from ....judge.ranks import on_ranks, parted_update
from ....tables.tables import Tables
from ....verdicts import VERDICTS
from ....worker.base import compat, nest
from ....worker.base.frames import describe_error
from ....worker.base.statistics import factor_in
from ....worker.base.tensors import digest, dtype_name
from ....worker.protocol import trace
from ....worker.protocol.codec import encoded
from ....worker.protocol.formats import FORMATS
from ....worker.protocol.keys import ROOT, CallId, module_of
from ....worker.protocol.ranks import RankHeader, folder_of_rank
from ....worker.protocol.schema import Job
from ....worker.ranks.collectives import from_each_rank
from ...live import callers_state_kept, own_setup
from ...options import job_from
from .live_step import LiveStep, ModelCall
from .one_device import OneDevice, SharedStep
from .update import WholeUpdate, whole
from .weights import LiveWeights

_AS_GIVEN = "A loss outside the model is taken as given: the check starts from the outputs' gradients."
_LEFT_OVER = "The weights had gradients from before this step, so its own could not be told apart."
_COMPILED = "The model is compiled, and ran eagerly in this step. Check the compiled form with a model file."
_GIVE_PLAIN = "Give watch the plain model as reference_model."
_DERIVED = (
    "It differs from a copy of the model without DTensor, which may keep what the loop changed for its "
    f"shards. {_GIVE_PLAIN}"
)
_FACTOR_UNITS = 16  # how far rounding may take a gradient from a multiple of what it was


@dataclass
class Share:
    """What one rank sends to the first."""

    calls: list[ModelCall]
    files: dict[str, bytes]
    gaps: list[str]
    factor: float | None  # by which the loop has scaled its gradients, as in clipping. None if it did more.
    update: Result | None
    # By weight and part: checksums of what the update got, and of what it left.
    copies: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)


class RanksCheck:
    def __init__(
        self, live: LiveWeights, keys: dict[str, Any], group: Any, number: int, scratch: Path
    ) -> None:
        """`group` is ours alone, so that a long check never trips the timeout of the loop's."""
        self._live, self._keys, self._group, self._number, self._scratch = live, keys, group, number, scratch
        self._started, self._count = time.time(), group.size()
        self._job = self._job_for(live)
        self.folder = Path(folder_of_rank(str(scratch / "own"), 0, trace.LAYERS))
        self.step = LiveStep(live, self.folder, self._job.max_trace_gb / self._count)

    def _job_for(self, live: LiveWeights) -> Job:
        setup = own_setup(live.root, ((), {}))
        narrow = next(filter(None, map(compat.fsdp_compute_dtype, live.model.modules())), None)
        is_narrow = narrow in (torch.bfloat16, torch.float16)
        options = {**self._keys, **setup, "determinism": "stock", "end_to_end": False}
        job = job_from(
            options | {"autocast": narrow if is_narrow else None}, type(live.plain).__name__, False
        )
        return replace(job, ranks=self._count)

    def close_step(self) -> None:
        """Call this before the update, which may change the gradients."""
        now, before = self.step.gradients_now(), self.step.after_backward
        factors = from_each_rank(_common_factor(now, before), self._group)
        self._factor = factors[self._group.rank()]
        self._is_edited = None in factors and not self.step.is_settled
        weights = self._live.weights.items()
        self._given = {name: digest(w) + (digest(now[name]) if name in now else "") for name, w in weights}
        header = RankHeader(self._live.holdings, has_own_step=True)
        self.step.writer.note(dtype=self._job.dtype, device=self._job.device.partition(":")[0])
        self.step.finish(now if self._is_edited else before, header)

    def tables(self, update: WholeUpdate | None, output_dir: Path | None) -> Tables:
        """The same on every rank."""
        calls = [
            ModelCall(
                nest.mapped(call.arguments, lambda name, tensor: whole(tensor)),
                {name: whole(seed) for name, seed in sorted(call.seeds.items())},
            )
            for call in self.step.calls
        ]
        with callers_state_kept():
            own = self._share(calls, update)
            shares: Any = [None] * self._count if self._group.rank() == 0 else None
            torch.distributed.gather_object(own, shares, 0, self._group)
            reply = [shares and self._tables_of(shares, output_dir)]
        torch.distributed.broadcast_object_list(reply, 0, self._group)
        return reply[0]

    def _share(self, calls: list[ModelCall], update: WholeUpdate | None) -> Share:
        step = self.step
        try:
            files = {path.name: path.read_bytes() for path in self.folder.iterdir()}
            gaps = [step.writer.failure, _LEFT_OVER if step.had_gradients else None]
            result = update.checked(self._job, self._number) if update else None
            pickle.dumps((calls, result))  # or the collective would raise, on this rank alone
        except Exception as error:
            return Share([], {}, [describe_error(error)], None, None)
        copies = {
            (each.local, repr(each.box)): (self._given[each.local], digest(self._live.weights[each.local]))
            for each in self._live.holdings
            if each.local in self._given
        }
        return Share(calls, files, [each for each in gaps if each], self._factor, result, copies)

    def _tables_of(self, shares: Sequence[Share], output_dir: Path | None) -> Tables:
        job, result = self._job, Result(self._number)
        try:
            if gaps := [each for share in shares for each in share.gaps]:
                result.take(Findings([gap("forward", "unchecked", f"The step was not checked. {gaps[0]}")]))
            else:
                result = self._compared(shares, output_dir)
                result.take(self._of_factors(shares))
                result.take(self._of_copies(shares))
                if any(map(compat.compiled_entries, self._live.model.modules())):
                    result.take(Findings([gap("forward", "unchecked", _COMPILED)]))
        except Exception as error:
            detail = f"One device could not make the step, so it was not checked.\n{describe_error(error)}"
            result.take(Findings([gap("forward", "unchecked", detail)]))
        result.step, result.notes = self._number, [*result.notes, _AS_GIVEN]
        updates = [(rank, share.update) for rank, share in enumerate(shares) if share.update]
        if updates:
            rank, worst = min(updates, key=lambda each: _severity(each[1]))
            worst.judged = [replace(item, ranks=(rank,)) if item.is_fault else item for item in worst.judged]
            result = result.followed_by(worst)
        return finished_tables(job, History(job.tolerance.fail_on, result), self._started, output_dir)

    def _compared(self, shares: Sequence[Share], output_dir: Path | None) -> Result:
        live, folder = self._live, self._scratch / "ranks"
        calls: dict[object, ModelCall] = {}
        groups = set()
        for rank, share in enumerate(shares):
            # Ranks that split the layers between them make the same call, which one device makes once.
            owner = None if live.splits_layers else rank
            marks = [(owner, number, _digest_of(call)) for number, call in enumerate(share.calls)]
            for mark, call in zip(marks, share.calls, strict=True):
                calls.setdefault(mark, call)
            groups.add(tuple(marks))
            own = Path(folder_of_rank(str(folder), rank, trace.LAYERS))
            own.mkdir(parents=True)
            parts = encoded({"parts": [list(calls).index(mark) for mark in marks]}).encode() + b"\n"
            for name, content in share.files.items():
                (own / name).write_bytes(content + parts if name == trace.INDEX else content)
        step = SharedStep(list(calls.values()), len(groups), self.step.modes, self._is_edited)
        one = OneDevice(self._job, live.plain, step, folder)
        if unequal := one.unequal_weights():
            name, ranks = unequal[0].key.name, unequal[0].ranks
            detail = (
                f"The ranks' copies of `{name}` differ before the step, {on_ranks(ranks, self._count)}. "
                "Watch the first step to find where they part."
            )
            result = Result(self._number)
            result.take(_fault(module_of(name), "forward", detail, ranks))
            return result
        result = one.compare(output_dir)
        if result.error:
            raise RuntimeError(result.error + f"\n{_GIVE_PLAIN}" * live.is_derived)
        if live.is_derived and live.splits_layers and result.outcome.culprit and result.has_fault:
            is_forward = result.outcome.culprit.phase == "forward" and result.outcome.cause == "other_formula"
            faults = dict.fromkeys(item for item in result.judged if item.is_fault)
            result.take(
                Findings([gap("forward", "unchecked", _DERIVED)], revised=faults)
                if is_forward
                else Findings()
            )
        return result

    def _of_copies(self, shares: Sequence[Share]) -> Findings:
        """Equal weights with equal gradients must stay equal, however each rank's optimizer is set."""
        firsts: dict[object, str] = {}
        for rank, share in enumerate(shares):
            for (name, part), (given, left) in share.copies.items():
                is_wanted = not is_exempt(self._job.tolerance, CallId(module_of(name), 0))
                if firsts.setdefault((name, part, given), left) != left and is_wanted:
                    item = parted_update(name, [rank], self._count)
                    return Findings([item], culprits={item: Culprit.of(item, None, None)})
        return Findings()

    def _of_factors(self, shares: Sequence[Share]) -> Findings:
        """Clipping by the norm of a rank's own shards gives each rank another factor."""
        factors = [share.factor or 0.0 for share in shares]
        slack = _FACTOR_UNITS * max(FORMATS[dtype_name(each)].unit for each in self._live.weights.values())
        ranks = [
            rank for rank, factor in enumerate(factors) if abs(factor - factors[0]) > slack * abs(factors[0])
        ]
        if any(share.factor is None for share in shares) or not ranks:
            return Findings()
        detail = (
            f"Before the update, rank 0 multiplies its gradients by {factors[0]:.4g}, and rank {ranks[0]} by "
            f"{factors[ranks[0]]:.4g}. Clipping must take the norm over all ranks."
        )
        return _fault(ROOT, "backward", detail, ranks)


def _fault(module: str, phase: Any, detail: str, ranks: Sequence[int]) -> Findings:
    item = Judged.of_call(CallId(module, 0), "call", "", phase, Finding("mismatch", "copies_differ", detail))
    item = replace(item, ranks=tuple(ranks))
    return Findings([item], culprits={item: Culprit.of(item, None, None)})


def _severity(result: Result) -> int:
    return min(
        (VERDICTS.index(item.finding.verdict) for item in result.judged if item.counts), default=len(VERDICTS)
    )


def _digest_of(call: ModelCall) -> tuple[object, ...]:
    return tuple((name, tensor.shape, digest(tensor)) for name, tensor in nest.tensors_in(call.arguments))


def _common_factor(now: dict[str, torch.Tensor], before: dict[str, torch.Tensor]) -> float | None:
    if now.keys() != before.keys():
        return None
    largest = max(before, key=lambda name: float(before[name].double().norm()), default=None)
    factor = factor_in(now[largest].double(), before[largest].double()) if largest else 1.0
    for name, gradient in before.items():
        expected, form = gradient.double() * factor, FORMATS[dtype_name(gradient)]
        error = float((now[name].double() - expected).norm())
        if not error <= _FACTOR_UNITS * form.unit * (
            float(expected.norm()) + form.floor * gradient.numel() ** 0.5
        ):
            return None
    return factor
