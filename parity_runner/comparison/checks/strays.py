"""Judging the results of unobserved runs that are not the recorded run's.

That run has been judged, so a stray result passes if round-off could move it as far from there.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...judge.combine import Judged
from ...judge.observations import of_stray
from .findings import Findings
from .inquiry import judge
from .replay import Replay


def check_strays(layers: Replay, earlier: Sequence[Judged]) -> Findings:
    rows = layers.recorded.runs.strays or []
    judged = judge(layers, [of_stray(row, layers.coarsest_precision) for row in rows], are_strays=True)
    has_exempt_race = any(item.exempt and item.finding.cause == "race" for item in earlier)
    judged = [
        replace(item, role="end_to_end", run=row.run, exempt=item.exempt or has_exempt_race)
        for item, row in zip(judged, rows, strict=True)
    ]
    return Findings(judged, replay=layers, fail_together=True)
