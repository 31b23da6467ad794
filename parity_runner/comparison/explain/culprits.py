"""From faulty tensors to what a bug report needs: the op, the source line, the pattern and a script."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ...judge.budget import BUDGET
from ...judge.combine import Judged
from ...judge.evidence import Finding, Observation
from ...judge.experiments import ROUNDED
from ...judge.observations import scope_of
from ...verdicts import FAULTS, VERDICTS
from ...wording import some_names
from ...worker.protocol.codec import decoded
from ...worker.protocol.keys import CallId, Phase, module_name
from ...worker.protocol.messages import Blame, BlameOp, DescribePattern, OpAtFault
from ...worker.protocol.patterns import Pattern, wrong_from
from ...worker.protocol.records import CallRecord, Failure
from ..replay import Replay
from .names import named_tensor
from .reproducers import Reproducers

# A broken kernel makes one culprit, however many layers use it.
_MOST_BLAMED = 100  # each costs one run of one module
_MOST_EXAMINED = 12  # for a pattern and a reproducer, which costs a new process
_NOT_IMPLEMENTED = re.compile(r"NotImplementedError|not implemented")
_NOT_FOR_THIS_DTYPE = re.compile(r"\" not implemented for '")  # torch's words, in a backward formula too


@dataclass
class Culprit:
    """A row of culprits.parquet."""

    verdict: str
    cause: str | None
    modules: list[str]
    module_type: str | None
    phase: Phase
    source: str | None
    op: str | None = None
    arguments: str | None = None
    pattern: str | None = None
    error: float | None = None
    allowance: float | None = None
    reproducer: str | None = None
    error_map: str | None = None
    rank: int | None = None

    @property
    def way(self) -> tuple[object, ...]:
        """What makes two rows one culprit: the op (or else the kind of layer), the verdict and the pass."""
        return (self.op or (self.module_type, self.cause), self.verdict, self.phase)

    @classmethod
    def of(
        cls, item: Judged, module_type: str | None, source: str | None, op: str | None = None
    ) -> "Culprit":
        found = item.finding
        row = cls(found.verdict, found.cause, [module_name(item.owner)], module_type, item.phase, source, op)
        row.error, row.allowance, row.rank = found.error, found.allowance, item.rank
        return row

    def blame(self, found: OpAtFault) -> None:
        self.op, self.arguments, self.source = found.op, found.arguments or None, found.source or self.source

    def show(self, found: Pattern | None, tensor: str) -> None:
        """Lost digits keep the judge's words, which say more than where they were lost."""
        if found:
            self.pattern = found.words if self.verdict == "mismatch" else self.pattern
            self.error_map = json.dumps({"tensor": tensor, **asdict(found.error_map)}, separators=(",", ":"))


class Culprits:
    def __init__(self, output_dir: Path | None, are_examined: bool = True) -> None:
        """With no `output_dir`, no reproducers are written. Without `are_examined`, faults get no rows."""
        self.output_dir, self.are_examined = output_dir, are_examined
        self.rows: list[Culprit] = []
        self._by_place: dict[tuple[object, ...], Culprit] = {}  # by `Judged.place` of the row's finding

    def notes(self, has_recipe: bool) -> list[str]:
        """A note on the culprits with no reproducer. Without a recipe, no script can build the model."""
        lacking = [
            row.modules[0] or "(root)"
            for row in self.rows
            if row.verdict in FAULTS
            and not row.reproducer
            and row.cause != BUDGET
            and (row is self.rows[0] or row.cause != "unsupported_op")
        ]
        if self.output_dir is None or not lacking:
            return []
        why = (
            "no script could be made to show the fault"
            if has_recipe
            else "a module's script needs a model file"
        )
        return [f"There is no reproducer for {some_names(lacking)}: {why}."]

    def op_of(self, item: Judged) -> str | None:
        known = self._by_place.get(item.place) or item.formula
        return known.op if known else None

    def keep_only(self, standing: Sequence[Judged]) -> None:
        """Drop the rows whose faults have been withdrawn or excused."""
        listed = (item for item in standing if item.is_fault or item.finding.verdict == "nondeterministic")
        kept = [self._by_place.get(item.place) for item in listed]
        self.rows = [row for row in self.rows if row.verdict == "crash" or any(row is each for each in kept)]

    def add_faults(self, replay: Replay, judged: Sequence[Judged]) -> None:
        """One row for each op or kind of layer that fails in one way, the worst and earliest first."""
        for items in _groups_of(replay, judged if self.are_examined else ()):
            self._add(items[0], self._culprit_of(replay, items))

    def add_rows(self, rows: Mapping[Judged, Culprit], go_first: bool = False) -> None:
        """Add rows that a check made itself, for faults that no replay shows, such as an update's."""
        for item, row in rows.items():
            self._add(item, row)
            self.rows.sort(key=lambda each: (VERDICTS.index(each.verdict), not (go_first and each is row)))

    def _add(self, item: Judged, row: Culprit) -> None:
        same = self._by_place[item.place] = self._same_as(row) or row
        same.modules = list(dict.fromkeys([*same.modules, *row.modules]))
        same.reproducer = same.reproducer or row.reproducer
        self.rows += [row] if same is row else []

    def followed_by(self, later: "Culprits") -> "Culprits":
        both = Culprits(self.output_dir)
        both.rows = sorted([*self.rows, *later.rows], key=lambda row: VERDICTS.index(row.verdict))
        both._by_place = {**later._by_place, **self._by_place}
        return both

    def _same_as(self, row: Culprit) -> Culprit | None:
        return next((each for each in self.rows if each.way == row.way), None)

    def add_crash(self, replay: Replay | None, failure: Failure) -> Culprit:
        call = replay.call(failure.call) if replay else CallRecord(failure.call)
        missing_op = re.search(r"(?:Could not run|The operator) '(\w+::\w+)", failure.error)
        is_missing = missing_op or (_NOT_IMPLEMENTED if failure.op else _NOT_FOR_THIS_DTYPE).search(
            failure.error
        )
        cause = "unsupported_op" if is_missing else failure.cause
        row = Culprit("crash", cause, [module_name(failure.call)], call.kind, failure.phase, call.source)
        row.op = missing_op[1].replace("::", ".") if missing_op else failure.op or failure.node
        row.rank = failure.rank
        crashes = [each for each in self.rows if each.verdict == "crash"]
        for same in (each for each in crashes if row.op and (each.op, each.cause) == (row.op, cause)):
            same.modules = list(dict.fromkeys([*same.modules, *row.modules]))
            return same
        if crashes:  # the run's `error` is the first one's
            row.pattern = None if is_missing else failure.last_line
        # A missing op after the first crash gets no script, as its name says it all.
        wants_script = not crashes or (not is_missing and len(crashes) < _MOST_EXAMINED)
        if replay and replay.reference.is_usable and wants_script:
            row.reproducer = self._reproducers(replay, call).of_crash(failure)
        self.rows.insert(len(crashes), row)
        return row

    def _reproducers(self, replay: Replay, call: CallRecord) -> Reproducers:
        return Reproducers(replay, call.call, self.output_dir, number=len(self.rows) + 1)

    def _culprit_of(self, replay: Replay, items: list[Judged]) -> Culprit:
        first, call = items[0], replay.call(items[0].owner)
        seen, finding, reproducers = first.observation, first.finding, self._reproducers(replay, call)
        row = Culprit.of(first, call.kind, call.own_source)
        row.modules = list(dict.fromkeys(module_name(item.owner) for item in items))
        if first.formula:
            row.blame(first.formula)
            row.pattern, row.reproducer = finding.detail, reproducers.of_derivative(finding)
        elif seen is None or first.run:  # it cannot be shown by running one call again
            row.pattern = finding.detail
        elif seen.key.is_result:
            _describe(row, replay, seen, finding)
        elif len(self.rows) < _MOST_BLAMED:
            is_examined = first.is_fault and len(self.rows) < _MOST_EXAMINED
            blame = _blame(replay, seen, finding, reproducers.data_path if is_examined else None)
            row.blame(blame.at_fault)
            if is_examined and not self._same_as(row):
                _describe(row, replay, seen, finding)
                row.reproducer = reproducers.of_tensor(seen, finding, blame.script)
            elif reproducers.data_path:
                reproducers.data_path.unlink(missing_ok=True)
        return row


def _groups_of(replay: Replay, judged: Sequence[Judged]) -> list[list[Judged]]:
    """The worst finding in each pass of each call, gathered by the way in which it fails."""
    groups: dict[tuple[object, bool], list[Judged]] = {}
    passes: set[tuple[CallId, str]] = set()
    for item in sorted(judged, key=lambda item: VERDICTS.index(item.finding.verdict)):
        finding, call = item.finding, replay.call(item.owner)
        is_listed = any((item.owner, phase) in passes for phase in ("forward", "backward"))
        is_new_pass = item.is_fault and (item.owner, item.phase) not in passes
        if is_new_pass or (finding.verdict == "nondeterministic" and not is_listed):
            passes.add((item.owner, item.phase))
            # Calls of one class may run other ops, and so have other faults.
            way = (call.kind, frozenset(call.ops), item.phase, finding.verdict, finding.cause)
            may_be_inherited = is_listed and item.phase == "backward"
            groups.setdefault((way, may_be_inherited), []).append(item)
    return [
        items
        for (_, may_be_inherited), items in groups.items()
        if not may_be_inherited or _is_wrong_by_itself(replay, items[0])
    ]


def _is_wrong_by_itself(replay: Replay, item: Judged) -> bool:
    """Whether a backward pass is wrong on its own, and not only because its forward pass was."""
    seen = item.observation
    if seen is None or item.run or seen.key.is_result or item.role:
        return False
    return _blame(replay, seen, item.finding, None).is_measured


def _blame(replay: Replay, seen: Observation, finding: Finding, data_path: Path | None) -> Blame:
    if seen.cast and finding.cause == "narrowing":
        return Blame(OpAtFault(seen.cast.op, f"in {seen.cast.dtype}", seen.cast.source))
    if finding.cause == "overflow" and seen.results(ROUNDED):
        return Blame(decoded(OpAtFault, seen.results(ROUNDED)[0]["overflowed_in"]))
    # Saved traces use it.
    label = json.dumps([Path(replay.recording.folder).name, "op", seen.owner, seen.phase])
    path = str(data_path) if data_path else None
    found = replay.candidate.ask(
        BlameOp(
            replay.recording,
            seen.owner,
            seen.phase,
            seen.precision.unit,
            seen.terms,
            path,
            bool(finding.part),
        )
    )
    if found:
        replay.candidate.answers[label] = vars(found.at_fault)
    return found or Blame(decoded(OpAtFault, replay.candidate.answers.get(label, {})))


def _describe(row: Culprit, replay: Replay, seen: Observation, finding: Finding) -> None:
    """Give the row the pattern and the map of the tensor's error."""
    row.pattern = finding.detail
    if finding.verdict not in FAULTS or seen.problem or finding.cause == "signed_zero":
        return
    threshold = max(
        4 * seen.precision.unit, wrong_from((finding.part and finding.error) or seen.statistics.peak)
    )
    backward = seen.phase == "backward" or seen.key.is_result
    is_plain = seen.statistics.errors.get(finding.statistic or "", 0.0) > (finding.allowance or 0.0)
    scope = scope_of(seen.key, seen.owner)
    found = replay.reference.ask(
        DescribePattern(replay.recording, scope, seen.key, backward, threshold, is_plain, finding.place)
    )
    keys = [each.key for each in replay.observations]
    row.show(found, named_tensor(replay.calls, seen.key, seen.owner, keys).rstrip(","))
