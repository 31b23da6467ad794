"""One record for several calls that together stand for one: a module's on each rank, or at each token."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Sequence

from ..protocol.formats import FORMATS
from ..protocol.records import CallRecord, Cast


def merged_record(records: Sequence[CallRecord]) -> CallRecord:
    """The first record, with all that any of them did."""

    def union(field: str) -> list[str]:
        return sorted({each for record in records for each in getattr(record, field) or ()})

    return replace(
        records[0],
        is_leaf=all(record.is_leaf for record in records),
        ops=union("ops"),
        dtypes=union("dtypes"),
        boundary_dtypes=union("boundary_dtypes"),
        tf32_phases=union("tf32_phases"),
        narrowest=coarsest_cast(record.narrowest for record in records),
        longest_sum=max(record.longest_sum for record in records),
        largest_parameter=max(record.largest_parameter for record in records),
        epsilons=max((record.epsilons for record in records), key=len),
        hides_ops=any(record.hides_ops for record in records),
        hides_draws=any(record.hides_draws for record in records),
    )


def coarsest_cast(casts: Iterable[Cast | None]) -> Cast | None:
    return max(filter(None, casts), key=lambda cast: FORMATS[cast.dtype].unit, default=None)
