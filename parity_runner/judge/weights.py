"""How one side's weight relates to the other's, as the two models were built."""

import math
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

import numpy as np

from ..worker.protocol import thresholds as t
from ..worker.protocol.formats import FORMATS
from ..worker.protocol.records import BuiltWeight


class Relation(Enum):
    EQUAL = "equal"
    LAST_DIGITS = "last digits"
    ROUNDED = "rounded"
    SCALED = "scaled"
    SHIFTED = "shifted"
    TRANSPOSED = "transposed"
    REORDERED = "reordered"
    EDITED = "edited"  # most elements are equal
    CLOSE = "close"
    CORRELATED = "correlated"
    OTHER_CONSTANT = "other constant"  # both are constants, masks or tables of integers
    UNRELATED = "unrelated"


class Difference(NamedTuple):
    relation: Relation
    figure: float = 0.0  # the factor, the shift, or else the relative distance


def difference_between(candidate: BuiltWeight, reference: BuiltWeight) -> Difference:
    """A buffer is compared as it was built. All else is rounded for the job on both sides anyway."""
    theirs, ours = (_finite(each.sample) for each in (candidate, reference))
    if len(theirs) != len(ours) or math.prod(candidate.shape) != math.prod(reference.shape):
        return Difference(
            Relation.UNRELATED if _is_rich(theirs) and _is_rich(ours) else Relation.OTHER_CONSTANT
        )
    fits = candidate.shape == reference.shape or len(candidate.shape) != len(reference.shape)
    dtypes = {candidate.dtype, reference.dtype}
    if len(dtypes) > 1 and not all("float" in each or "complex" in each for each in dtypes):
        return Difference(Relation.OTHER_CONSTANT)  # as a mask of booleans is from one of floats
    if fits and (
        candidate.digest == reference.digest
        or (reference.kind != "buffer" and candidate.rounded_digest == reference.rounded_digest)
    ):
        return Difference(Relation.EQUAL)
    if candidate.unordered_digest == reference.unordered_digest:
        is_transposed = candidate.sample == reference.transposed_sample and len(reference.shape) > 1
        return Difference(Relation.TRANSPOSED if is_transposed else Relation.REORDERED)
    if candidate.constant is not None or reference.constant is not None:
        is_one_sided = None in (candidate.constant, reference.constant)
        return Difference(Relation.UNRELATED if is_one_sided else Relation.OTHER_CONSTANT)
    norm = np.linalg.norm(ours) * math.sqrt(math.prod(reference.shape) / len(ours))
    if _distance(theirs, ours) <= t.LAST_DIGITS and _unit_of(theirs) == _unit_of(ours):
        is_all_close = abs(candidate.total - reference.total) <= t.LAST_DIGITS * norm
        return Difference(Relation.LAST_DIGITS if is_all_close else Relation.EDITED)
    return _of_samples(theirs, ours)


def _of_samples(theirs: np.ndarray, ours: np.ndarray) -> Difference:
    distance, units = _distance(theirs, ours), (_unit_of(theirs), _unit_of(ours))
    slack = 2 * max(*units, FORMATS["float32"].unit)
    if len(ours) > 2 and not (_is_rich(theirs) or _is_rich(ours)):
        return Difference(Relation.OTHER_CONSTANT, distance)
    if units[0] != units[1] and 0 < distance <= slack:
        return Difference(Relation.ROUNDED, distance)
    if np.mean(theirs == ours) >= t.MOSTLY_EQUAL and len(set(ours[theirs == ours])) > 1:
        return Difference(Relation.EDITED, distance)
    factor = float(theirs @ ours / (ours @ ours or 1))
    if len(ours) > 1 and _distance(theirs, factor * ours) <= slack:
        return Difference(Relation.SCALED, factor)
    shift = float(np.mean(theirs - ours))
    if len(ours) > 1 and _distance(theirs, ours + shift) <= slack:
        return Difference(Relation.SHIFTED, shift)
    if distance < t.CLOSE_WEIGHTS:
        return Difference(Relation.CLOSE if len(ours) > 2 else Relation.UNRELATED, distance)
    is_telling = len(ours) >= t.FEWEST_TO_CORRELATE and theirs.std() > 0 < ours.std()
    is_alike = is_telling and abs(np.corrcoef(theirs, ours)[0, 1]) > t.CORRELATED
    return Difference(Relation.CORRELATED if is_alike else Relation.UNRELATED, distance)


def with_common_factors(
    differences: Mapping[str, Difference], pairs: Mapping[str, tuple[BuiltWeight, BuiltWeight]]
) -> dict[str, Difference]:
    """Any single number is a multiple of any other. It counts as scaled if a larger weight is too."""
    factors = [each.figure for each in differences.values() if each.relation == Relation.SCALED]
    revised = dict(differences)
    for name, (candidate, reference) in pairs.items():
        if differences[name].relation != Relation.EQUAL and len(candidate.sample) == 1 == len(
            reference.sample
        ):
            for factor in factors:
                if math.isclose(candidate.sample[0], factor * reference.sample[0], rel_tol=t.LAST_DIGITS):
                    revised[name] = Difference(Relation.SCALED, factor)
    return revised


def _finite(sample: list[float]) -> np.ndarray:
    return np.clip(np.nan_to_num(np.array(sample, np.float64)), -t.HUGE, t.HUGE)


def _is_rich(values: np.ndarray) -> bool:
    """Whether it could be a drawn or trained weight, as against a mask or a table of indices."""
    return len(set(values)) > 2 and bool((values != np.round(values)).any())


def _distance(theirs: np.ndarray, ours: np.ndarray) -> float:
    size = max(np.linalg.norm(theirs), np.linalg.norm(ours))
    return float(np.linalg.norm(theirs - ours) / size) if size else 0.0


def _unit_of(values: np.ndarray) -> float:
    """Of the narrowest format that has digits enough for them all."""
    mantissas = np.frexp(values)[0]
    return max(form.unit for form in FORMATS.values() if not (mantissas / form.unit % 1).any())
