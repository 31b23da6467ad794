"""From a worker's rows to observations: each tensor, with all that bears on how it is judged."""

from collections import defaultdict
from dataclasses import replace

from ..worker.protocol.formats import FORMATS, Precision, nominal
from ..worker.protocol.keys import ROOT, CallId, Key, is_inside
from ..worker.protocol.measurements import TensorRow, Variation
from ..worker.protocol.messages import Replayed
from ..worker.protocol.records import CallRecord, Description
from .evidence import Observation
from .precision import precision_of

_INTEGERS = {"int8", "int16", "int32", "int64"}


def scope_of(key: Key, owner: CallId) -> CallId:
    """The call that experiments on a tensor make again. Only the whole model gives a step's results."""
    return CallId(ROOT, 0) if key.is_result else owner


def of_stray(row: TensorRow, precision: Precision) -> Observation:
    """A result of an unobserved run, in which nothing was anchored."""
    return replace(_of_row(row, precision), is_opaque=True, decisions_shared=False)


def _of_row(row: TensorRow, precision: Precision) -> Observation:
    return Observation(
        row.key,
        row.owner,
        row.phase,
        precision,
        row.statistics,
        row.problem,
        row.shape,
        row.reference_shape,
        row.dtype,
        row.reference_dtype,
        row.terms,
        row.reduction,
    )


class ReplayEvidence:
    def __init__(
        self, replayed: Replayed, candidate: Description, reference: Description, variation: list[Variation]
    ) -> None:
        self._header, self._candidate, self._reference = replayed.header, candidate, reference
        self._variation = {each.key: each for each in variation}
        # Where the candidate's ops went unseen, only the reference can tell that the model turned it on.
        own = replayed.header.autocast or (None if replayed.header.saw_ops else replayed.autocast)
        self._setup = {**candidate.setup, "autocast": own or candidate.setup["autocast"]}
        self._calls = _with_dtypes_of_rows(replayed)
        precisions = [self._precision(call, "backward") for call in self._calls.values()]
        plain = Precision.of(candidate.dtype)
        self.coarsest_precision = max(precisions, key=lambda each: each.unit, default=plain)
        self.observations = [self._observation(row) for row in replayed.rows]

    def _precision(self, call: CallRecord, phase: str) -> Precision:
        return precision_of(self._setup, self._candidate.narrowed, call, phase, self._header.saw_ops)

    def _observation(self, row: TensorRow) -> Observation:
        if row.key.is_result:  # any call may have made it, but a gradient has been judged up to its hooks
            call = CallRecord(row.owner, hides_ops=True)
            plain = Precision.of(nominal(self._setup["dtype"], [row.dtype or ""]))
            seen = _of_row(row, self.coarsest_precision if row.phase == "forward" else plain)
        else:
            call = self._calls.get(row.owner) or CallRecord(row.owner)
            seen = _of_row(row, self._precision(call, row.phase))
        seen.problem = row.problem or ("dtype" if self._has_another_dtype(row) else None)
        seen.is_opaque = self._has_parts(scope_of(row.key, row.owner).module)
        seen.decisions_shared = self._header.saw_ops and self._reference.can_watch_ops and not call.hides_ops
        seen.hides_draws, seen.is_quantized = call.hides_draws, call.is_quantized
        if call.narrowest and FORMATS[call.narrowest.dtype].unit > seen.precision.unit:
            seen.cast = call.narrowest
        if varied := self._variation.get(row.key):
            seen.distinct, seen.spread = varied.distinct, varied.spread
        return seen

    def _has_parts(self, module: str) -> bool:
        """Whether it ran as one program, though it holds other modules."""
        return module in self._header.units and (
            module == ROOT or any(is_inside(inner, module) for inner in self._candidate.modules)
        )

    def _has_another_dtype(self, row: TensorRow) -> bool:
        """Floating dtypes have to agree only between like set-ups, where the reference widens nothing."""
        dtypes, ours, theirs = {row.dtype, row.reference_dtype}, self._candidate.setup, self._reference.setup
        if len(dtypes) == 1 or row.phase == "backward" or row.key.role == "parameter":
            return False
        is_alike = ours["dtype"] == theirs["dtype"] and not (ours["autocast"] or theirs["autocast"])
        return dtypes <= _INTEGERS or (is_alike and not self._reference.is_arbiter and dtypes <= set(FORMATS))


def _with_dtypes_of_rows(replayed: Replayed) -> dict[CallId, CallRecord]:
    """Autograd adds gradients up outside any op of their owner's, so its ops do not show all its dtypes."""
    made: dict[CallId, list[str]] = defaultdict(list)
    for row in replayed.rows:
        if not row.key.is_result:
            made[row.owner].append(row.dtype or "")
    return {
        record.call: replace(record, dtypes=[*(record.dtypes or ()), *made[record.call]])
        if record.call in made
        else record
        for record in replayed.calls
    }
