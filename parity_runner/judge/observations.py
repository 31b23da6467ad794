"""From a worker's rows to observations: each tensor, with all that bears on how it is judged."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ..worker.protocol.formats import AS_BUILT, FORMATS, Precision, nominal
from ..worker.protocol.keys import APPROXIMATES_TANH, ROOT, ROUNDS_TO_INTEGERS, CallId, Key, Phase, is_inside
from ..worker.protocol.measurements import TensorRow, Variation
from ..worker.protocol.messages import Replayed
from ..worker.protocol.records import CallRecord, Description
from ..worker.protocol.schema import Setup
from .evidence import Observation
from .precision import precision_of

_INTEGERS = {"int8", "int16", "int32", "int64"}


def scope_of(key: Key, owner: CallId) -> CallId:
    """The call that experiments on a tensor make again. Only the whole model gives a step's results."""
    return CallId(ROOT, 0) if key.is_result else owner


def of_stray(row: TensorRow, precision: Precision) -> Observation:
    """The observation for a result of an unobserved run, in which nothing was anchored."""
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
        self._calls, self._unwatched = _with_dtypes_of_rows(replayed), set(replayed.unwatched)
        self._autocast = {
            call: each.used_autocast for call, each in self._calls.items() if each.used_autocast
        }
        if not replayed.header.saw_ops:  # then only the reference saw the model turn autocast on
            self._autocast.update(replayed.own_autocast)
        self._autocast_dtypes = set(self._autocast.values())
        given = [
            row.dtype or "" for row in replayed.rows if row.key.role == "input" and row.key.call == row.owner
        ]
        self._built = {*candidate.built_dtypes.values(), *given, candidate.setup.dtype}
        precisions = [self._precision(call, "backward") for call in self._calls.values()]
        plain = Precision.of(candidate.dtype)
        self.coarsest_precision = max(precisions, key=lambda each: each.unit, default=plain)
        # Autocast also narrows the ops that a kernel calls itself, but not while ops are observed.
        autocast = [self._precision(replace(call, dtypes=None), "backward") for call in self._calls.values()]
        self.unobserved_precision = max([self.coarsest_precision, *autocast], key=lambda each: each.unit)
        self.observations = [self._observation(row) for row in replayed.rows]

    def _dtype_among(self, dtypes: Collection[str]) -> str:
        """The side's dtype, or the narrowest of these if some of its weights were not cast to that."""
        is_mixed = self._candidate.built_dtypes and FORMATS.keys() & dtypes
        return nominal(AS_BUILT if is_mixed else self._candidate.setup.dtype, dtypes)

    def _precision(self, call: CallRecord, phase: Phase, heeds_autocast: bool = True) -> Precision:
        """The precision asked of a call. With mixed dtypes, that of its narrowest weight, input or output.

        The model's own autocast covers the calls under it, and those that are handed its results.
        """
        handed = self._autocast_dtypes.intersection(call.boundary_dtypes)
        autocast = (
            self._autocast.get(call.call) or self._candidate.setup.autocast or min(handed, default=None)
        )
        # A dtype that no weight and no input has comes from a cast, and was not built in.
        dtype = self._dtype_among(self._built.intersection(call.boundary_dtypes))
        setup = Setup(dtype=dtype, autocast=autocast if heeds_autocast else None)
        return precision_of(setup, call, phase, self._header.saw_ops)

    def _observation(self, row: TensorRow) -> Observation:
        if row.key.is_result:  # any call may have made an output; only hooks can change a .grad
            call = CallRecord(row.owner, hides_ops=True)
            plain = Precision.of(self._dtype_among([row.dtype or ""]))
            if row.bypassed_autograd and row.owner in self._calls:  # so the call's own kernel wrote it
                plain = self._precision(self._calls[row.owner], row.phase)
            seen = _of_row(row, self.coarsest_precision if row.phase == "forward" else plain)
        else:
            call = self._calls.get(row.owner) or CallRecord(row.owner)
            # Autocast casts a weight once, and its users' gradients are added up in that dtype.
            if row.key.is_total_of_parameter:
                call = replace(call, dtypes=None)
            is_wide = call.leaves_autocast and row.dtype in ("float32", "float64")
            seen = _of_row(row, self._precision(call, row.phase, heeds_autocast=not is_wide))
        if self._header.is_by_value:
            own, stored = seen.precision, Precision.of(row.stored_in or "float64")
            coarser = stored if stored.unit > own.unit else own
            # The other side may have rounded its weights otherwise.
            seen.is_by_value, seen.precision = True, coarser._replace(operand_unit=coarser.unit)
        if self._header.is_assembled and not self._header.continuations:
            # Each rank rounds its partial sum, as if it had rounded the terms.
            seen.precision = seen.precision._replace(operand_unit=seen.precision.unit)
        seen.problem = row.problem or ("dtype" if self._has_another_dtype(row) else None)
        module = scope_of(row.key, row.owner).module
        seen.is_opaque = self._has_parts(module) or (
            self._header.with_constants and module in self._header.units
        )
        seen.decisions_shared = self._header.saw_ops and self._reference.can_watch_ops and not call.hides_ops
        seen.hides_draws, seen.weight_error = call.hides_draws, self._weight_error(row)
        seen.quantizes = ROUNDS_TO_INTEGERS in call.ops
        if "convolution" in call.ops and seen.key.role != "param_grad":
            seen.window_terms = call.largest_parameter // (call.fewest_channels or 1)
        seen.approximates = APPROXIMATES_TANH in call.ops
        is_of_weight = row.key.differentiated.role == "parameter"
        for cast in (self._header.gradients_sent_in if is_of_weight else None, call.narrowest):
            if cast and FORMATS[cast.dtype].unit > seen.precision.unit:
                seen.cast = cast
        if varied := self._variation.get(row.key):
            seen.distinct, seen.spread = varied.distinct, varied.spread
        return seen

    def _weight_error(self, row: TensorRow) -> float | None:
        module = scope_of(row.key, row.owner).module
        is_whole = row.key.is_result or module in self._header.units
        errors = self._header.quantized.items()
        return max(
            (e for name, e in errors if name == module or (is_whole and is_inside(name, module))),
            default=None,
        )

    def _has_parts(self, module: str) -> bool:
        """Whether the module ran as one program, though it holds other modules."""
        return (module in self._header.units or module in self._unwatched) and (
            module == ROOT or any(is_inside(inner, module) for inner in self._candidate.modules)
        )

    def _has_another_dtype(self, row: TensorRow) -> bool:
        """Floating dtypes have to agree only between like set-ups, where the reference widens nothing."""
        dtypes, ours, theirs = {row.dtype, row.reference_dtype}, self._candidate.setup, self._reference.setup
        if (
            len(dtypes) == 1
            or row.phase == "backward"
            or row.key.role == "parameter"
            or self._header.is_by_value
        ):
            return False
        is_alike = ours.dtype == theirs.dtype and not (ours.autocast or theirs.autocast)
        return dtypes <= _INTEGERS or (is_alike and not self._reference.is_arbiter and dtypes <= set(FORMATS))


def _with_dtypes_of_rows(replayed: Replayed) -> dict[CallId, CallRecord]:
    """The calls, with their tensors' dtypes added: autograd sums gradients outside any op of the call's."""
    made: dict[CallId, list[str]] = defaultdict(list)
    for row in replayed.rows:
        if not row.key.is_result:
            made[row.owner].append(row.dtype or "")
    return {
        record.call: replace(record, dtypes=[*(record.dtypes or ()), *made[record.call]])
        if record.call in made and record.call.module not in replayed.unwatched
        else record
        for record in replayed.calls
    }
