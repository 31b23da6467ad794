"""A row of the tables in `acquit.py` and `classify.py`. Four principles are behind them.

1. An explanation predicts a size: its `limit`.
2. Taking its cause away takes the error away: `confirmed_by`.
3. An error that comes again on fresh data is a fault.
4. A limit above 25% is blind, and acquits nothing: see `findings.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .evidence import Finding, Limits
from .findings import acquitted, weighed
from .suspect import Suspect

Question = Callable[[Suspect], object]


@dataclass(frozen=True)
class Explanation:
    name: str
    verdict: str
    cause: str
    applies: Question = lambda s: True  # from what is known without further experiments
    limit: Callable[[Suspect], Limits] | None = None
    confirmed_by: Question = lambda s: True
    detail: Callable[[Suspect], str | None] | str | None = None
    # For the report. By default a pass shows its limit, and a fault the limit for rounding.
    allowance: Callable[[Suspect], Limits] | None = None
    resolution: Callable[[Suspect], float] | None = None  # the smallest fault that its evidence would show
    may_last: bool = False  # the error that it excuses can be beyond a part's deviation, and outlast a nudge

    def holds(self, s: Suspect) -> bool:
        fits = self.applies(s) and (self.limit is None or s.seen.is_within(self.limit(s)))
        return bool(fits and self.confirmed_by(s))

    def detail_of(self, s: Suspect) -> str | None:
        return self.detail(s) if callable(self.detail) else self.detail

    def finding(self, s: Suspect) -> Finding:
        passes = self.verdict == "round_off"
        shown = self.allowance or (self.limit if passes else None)
        limits = shown(s) if shown else s.bounds.rounding
        if passes:
            return acquitted(s.seen, limits, self.cause, self.resolution(s) if self.resolution else None)
        return weighed(s.seen, limits, self.verdict, self.cause, self.detail_of(s))
