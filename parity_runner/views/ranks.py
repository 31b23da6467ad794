"""A line for each rank of a run: what it holds, and how near its tensors come."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ..wording import NOTHING, in_a_column
from .run import Row, Run


class RankRow(NamedTuple):
    rank: int
    whole_weights: int
    parts_of_weights: int
    tensors: int
    furthest: str
    distance: str
    faults: int  # the culprits that first show on it


def rank_rows(run: Run) -> list[RankRow]:
    pieces: dict[int, list[Row]] = defaultdict(list)
    for pair in run.pair_table.to_pylist() if run.has_ranks else ():
        if pair["rank"] is not None:
            pieces[pair["rank"]].append(pair)
    faults = Counter(culprit["rank"] for culprit in run.culprits)
    return [_row_of(rank, own, faults[rank]) for rank, own in sorted(pieces.items())]


def _row_of(rank: int, pieces: list[Row], faults: int) -> RankRow:
    views = [each["view"] for each in pieces if each["kind"] == "weight"]
    measured = [each for each in pieces if each["distance"] is not None]
    nothing: Row = {"reference": NOTHING, "distance": None}
    furthest = max(measured, key=lambda each: each["distance"], default=nothing)
    whole = views.count("whole")
    counts = whole, len(views) - whole, len(pieces) - len(views)
    return RankRow(rank, *counts, furthest["reference"], in_a_column(furthest["distance"]), faults)
