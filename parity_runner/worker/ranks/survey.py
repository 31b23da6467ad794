"""One pass of the reference beside one run of the ranks, and the recording that it can write of that run."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import replace
from typing import Collection, Mapping

import torch

from ..base.recording import Recording, Writer
from ..base.statistics import factor_in
from ..observe.results import Results, chain_end
from ..passes.merged_calls import coarsest_cast
from ..protocol.keys import LOSS, ROOT, STEP, CallId, Key, module_name
from ..protocol.ranks import SEEDS, Parting
from ..protocol.records import CallRecord, Failure
from ..protocol.thresholds import LITTLE_OF_IT
from ..step.failure import failure_of
from ..step.step import Stepper
from .layout import comparable
from .matching import Matcher
from .partings import Partings
from .recordings import RankRecordings
from .results import Found, RankResults
from .rows import Row
from .symptoms import symptom_of


class Survey:
    """The constructor makes the pass. With `into`, it writes the whole tensors there."""

    def __init__(
        self,
        stepper: Stepper,
        ranks: RankRecordings,
        calls: Recording,
        tolerance: float,
        excused: Collection[str],
        trusted: Mapping[Key, Row] | None = None,
        into: str | None = None,
    ) -> None:
        self.ranks, self.tolerance, self._calls, self._excused = ranks, tolerance, calls, excused
        self.failure: Failure | None = None
        self.left_out: dict[Key, torch.Tensor] = {}  # the results that are wrong in float64 already
        self.other_buffers: dict[str, torch.Tensor] = {}  # our values of those that the ranks leave otherwise
        self.gradient_norm = 0.0  # of all of ours together
        self.factors: list[float] = []  # of the weights' gradients
        for following in stepper.ways_to_follow(calls):
            with contextlib.ExitStack() as stack:
                writer = stack.enter_context(Writer(into, stepper.placed.job.max_trace_gb)) if into else None
                self.matcher = Matcher(ranks, calls, tolerance, excused, trusted, writer)
                self.results = RankResults(ranks, tolerance)
                self.failure = failure_of(following, lambda: self._run(following))  # noqa: B023
            if not self.failure:
                break
        self.partings = [] if self.failure else self._partings()

    @property
    def rows(self) -> list[Row]:
        return self.matcher.rows

    @property
    def spoilt(self) -> list[Row]:
        return [row for row in self.rows if row.is_result and not row.is_near]

    def lacks(self, parting: Parting) -> bool:
        """Whether this run has right results, and little of the error that another has at its parting."""
        shown = (row.distance for row in self.rows if row.key == (parting.shows_in or parting.key))
        is_right = not (self.failure or self.spoilt or self.results.unplaced)
        return is_right and next(shown, math.inf) < LITTLE_OF_IT * (parting.error or 1)

    def keys_of(self, row: Row) -> list[Key]:
        """The keys under which the recording may hold a row's tensor."""
        is_weight = row.key.is_result and row.key.role == "param_grad"
        arrivals = self.matcher.arrivals.get(row.key.name, []) if is_weight else []
        shares = [share for _, each in arrivals for share in each]
        return [
            row.key,
            *filter(None, [chain_end(row.key) if is_weight else None]),
            *shares,
            *self.matcher.aliases[row.key],
        ]

    def _partings(self) -> list[Parting]:
        found = Partings(self.rows, self.matcher.flow).found() if self.spoilt or self.results.unplaced else []
        for parting in found:
            own = (each for each in self.ranks.collectives if each.call and each.phase == parting.phase)
            alike = {each.op: each for each in own if each.call and each.call.module == parting.owner.module}
            parting.collectives = list(alike.values())
        return found

    def _run(self, stepper: Stepper) -> None:
        matcher = self.matcher
        observer = stepper.observer(matcher, ())
        results = stepper.run_step(observer, handlers=[matcher.flow], with_state=False)
        gradients = (comparable(t) for key, t in results.tensors.items() if key.role == "param_grad")
        self.gradient_norm = math.sqrt(sum(float(each.double().norm()) ** 2 for each in gradients))
        end_of_forward = min(
            (row.position for row in self.rows if row.key.phase == "backward"), default=math.inf
        )
        for found in self.results.against(results.tensors):
            self._add_result(found, results, min(end_of_forward, len(self.rows)) - 0.75)
        for name in self.results.extra_gradients(results.tensors):
            key = Key(STEP, 0, "param_grad", name)
            self.rows.append(Row(key, results.owner_of(key), len(self.rows)))
        if matcher.writer:
            self._write_calls(
                matcher.writer,
                [(call.id, call.parent.id if call.parent else None) for call in observer.calls],
            )

    def _add_result(self, found: Found, results: Results, end_of_forward: float) -> None:
        matcher, (key, truth, fit, pieces) = self.matcher, found
        if key.role == "buffer" and self.ranks.headers[0].has_own_step:  # and so is no result
            self.other_buffers.update(
                {key.name: truth.clone()} if fit and fit.distance > self.tolerance else {}
            )
            return
        if matcher.trusted is not None and key not in matcher.trusted:
            self.left_out.update({key: fit.whole} if fit else {})
            return
        arrivals = matcher.arrivals.get(key.name, []) if key.role == "param_grad" else []
        owners = {share: owner for _, shares in arrivals for share, owner in shares.items()}
        owner = next(iter(owners.values())) if len(owners) == 1 else results.owner_of(key)
        position = (
            arrivals[-1][0] if arrivals else end_of_forward if key.phase == "forward" else len(self.rows)
        )
        row = Row(key, owner, position, is_telling=bool(truth.any()))
        self.rows.append(row)
        if fit is None:
            return
        row.layout, row.distance, row.by_rank = fit.layout, fit.distance, fit.by_rank
        row.is_near = fit.distance <= self.tolerance or module_name(owner) in self._excused
        if key.role == "param_grad" and row.is_telling:
            self.factors.append(factor_in(comparable(fit.whole), truth))
        if not row.is_near:
            row.symptom = symptom_of(fit, pieces, truth, self.tolerance, key.role in ("param_grad", "buffer"))
        if matcher.writer:
            self._write_result(
                matcher.writer, found, results.owner_of(key), owners if len(arrivals) == 1 else {}
            )

    def _write_result(self, writer: Writer, found: Found, owner: CallId, users: Mapping[Key, CallId]) -> None:
        """A weight's gradient is also the work of the calls that use it, if it arrives only once."""
        assert found.fit
        earlier = chain_end(found.key)
        if earlier and users:
            is_alone = len(users) == 1
            adder = None if is_alone else self.matcher.flow.around(users.values())
            writer.add(earlier, found.fit.whole, shares=list(users) * is_alone, hooked_by=adder)
            for share in users if is_alone else ():
                writer.alias(share, earlier)
        if earlier and writer.holds(earlier, found.fit.whole):
            writer.alias(found.key, earlier, owner=owner)
        else:
            writer.add(found.key, found.fit.whole, owner=owner)

    def _write_calls(self, writer: Writer, made: list[tuple[CallId, CallId | None]]) -> None:
        for call, parent in made:
            record = self._calls.call(call)
            hides_ops = record.hides_ops or call in self.matcher.undecided
            # With None, a replay does not miss the tensors that have no layout.
            is_leaf = (record.is_leaf and call not in self.matcher.adrift) or None
            # A call that cannot be told from its caller has that one's casts too.
            outer = self._calls.call(parent) if parent and call in self.matcher.adrift else record
            cast = coarsest_cast([record.narrowest, outer.narrowest])
            writer.note(
                **vars(replace(record, parent=parent, hides_ops=hides_ops, narrowest=cast, is_leaf=is_leaf))
            )
        writer.note(**vars(self._calls.header))
        for key in self._calls.entries:
            writer.add(key, self._calls[key])


def calls_of(ranks: RankRecordings, own: Mapping[str, str], folder: str) -> Recording:
    """A recording of what the ranks' calls did, and of any seeds. `own` has each module's class."""
    first = ranks.recordings[0].header
    sums = [each.cast for each in ranks.collectives if each.cast and each.phase == "backward"]
    header = replace(
        first,
        overwritten_views=[],
        unread={name: kind for each in ranks.recordings for name, kind in each.header.unread.items()},
        is_aligned=True,
        is_assembled=True,
        gradients_sent_in=coarsest_cast(sums),
    )
    records = {record.call: record for record in ranks.merged_calls()}
    autocast = next((record.used_autocast for record in records.values() if record.used_autocast), None)
    with Writer(folder) as writer:
        writer.note(**vars(header))
        for call in (CallId(ROOT, 0), CallId(LOSS, 0)):  # a step of the user's may do their work itself
            records.setdefault(call, CallRecord(call, hides_ops=True, used_autocast=autocast))
        for record in records.values():
            writer.note(**vars(replace(record, kind=own.get(record.call.module, record.kind))))
        if header.has_seeds:
            seeds = Recording(os.path.join(os.path.dirname(folder), SEEDS))
            for key in seeds.entries:
                writer.add(key, seeds[key])
    return Recording(folder)
