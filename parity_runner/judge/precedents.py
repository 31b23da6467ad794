"""Copying a fault's verdict to later calls that show the same fault, to save their experiments.

Only a conviction is carried over. A tensor passes on its own evidence, or not at all.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from ..verdicts import FAULTS
from ..wording import module_name
from ..worker.protocol import thresholds as t
from .evidence import Finding, Observation


@dataclass(frozen=True)
class Case:
    seen: Observation
    computation: Hashable  # the same for calls of one class that run the same ops, under the same rule

    @property
    def kind(self) -> Hashable:
        """What two cases must have in common, besides their errors and sizes, to share a verdict."""
        seen = self.seen
        circumstances = seen.is_opaque, seen.decisions_shared, seen.hides_draws, seen.weight_error
        return (
            self.computation,
            seen.precision,
            seen.cast and seen.cast.dtype,
            seen.distinct > 1,
            circumstances,
        )

    @property
    def is_measured(self) -> bool:
        found = self.seen.measured
        return found is not None and not (found.exact or found.non_finite or self.seen.key.is_result)


class Precedents:
    def __init__(self) -> None:
        self._convicted: dict[Hashable, list[tuple[Case, Finding]]] = defaultdict(list)

    def add(self, case: Case, finding: Finding) -> None:
        is_own = case.seen.experiments and not finding.precedent
        if finding.verdict in FAULTS and case.is_measured and is_own and finding.part is None:
            self._convicted[case.kind].append((case, finding))

    def finding_for(self, case: Case) -> Finding | None:
        for earlier, finding in self._convicted[case.kind] if case.is_measured else ():
            if _covers(earlier.seen, finding, case.seen):
                return _carried_over(earlier.seen, finding, case.seen)
        return None


def _covers(earlier: Observation, finding: Finding, seen: Observation) -> bool:
    """Whether `earlier`'s verdict can be copied to `seen`.

    Not if `seen` has longer sums, which might excuse it. It must be the same tensor of its call, or be in a
    module that is a `mismatch` anyway.
    """
    is_its_counterpart = (seen.key.role, seen.key.name) == (earlier.key.role, earlier.key.name)
    is_already_wrong = seen.owner.module == earlier.owner.module and finding.verdict == "mismatch"
    return (
        (is_its_counterpart or is_already_wrong)
        and seen.terms <= earlier.terms
        and seen.is_off_by_a_factor == earlier.is_off_by_a_factor
        and all(_is_as_large(seen.errors[name], earlier.errors[name]) for name in ("rms", "peak"))
        and seen.errors[finding.statistic or "rms"] > (finding.allowance or 0)
    )


def _is_as_large(error: float, earlier: float) -> bool:
    return t.SAME_AT_LEAST * earlier < error < t.SAME_AT_MOST * earlier


def _carried_over(earlier: Observation, finding: Finding, seen: Observation) -> Finding:
    source = f"The verdict was carried over from `{module_name(earlier.owner.module)}`."
    return replace(
        finding,
        detail=" ".join(filter(None, [finding.detail, source])),
        error=seen.errors[finding.statistic or "rms"],
        precedent=earlier.owner,
    )
