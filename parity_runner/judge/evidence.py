"""What is known about one compared tensor, and what the judge makes of it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..worker.protocol.formats import STATISTICS
from ..worker.protocol.keys import STEP, CallId, Key
from .precision import Precision

Limits = dict[str, float]  # a relative error for each of STATISTICS


@dataclass
class Observation:
    key: Key
    owner: CallId  # the call whose code made the tensor
    phase: str
    precision: Precision
    statistics: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why there are no statistics
    shape: list[int] | None = None
    reference_shape: list[int] | None = None
    dtype: str | None = None
    reference_dtype: str | None = None
    terms: int = 1  # in the longest sum that its call can hold
    reduction: int = 1  # how many times smaller it is than its call's largest tensor
    is_opaque: bool = False  # its call ran as one program, with nothing anchored inside
    decisions_shared: bool = True  # the reference took the candidate's side of each near tie
    hides_draws: bool = False  # a kernel of its call drew random numbers that the reference could not take
    cast: dict[str, str] | None = None  # where its call brings in a narrower dtype than was asked for
    distinct: int = 1  # values that it took, from equal inputs
    spread: Limits = field(default_factory=dict)  # how far apart they were
    # By experiment, its results so far. None is the result of one that could not be done.
    experiments: dict[str, list[dict[str, Any] | None]] = field(default_factory=dict)

    @property
    def errors(self) -> Limits:
        """Of two runs that differ, one is wrong by at least half the difference."""
        return {name: max(self.statistics[name], self.spread.get(name, 0.0) / 2) for name in STATISTICS}

    @property
    def size(self) -> int:
        return math.prod(self.shape or [])

    @property
    def has_equal_values(self) -> bool:
        """Whether the sides agree, but for the signs of zeros."""
        return bool(self.statistics.get("identical") or self.statistics.get("signed_zeros"))

    @property
    def is_result(self) -> bool:
        """Whether it is what the step left behind, and not a tensor at a call's boundary."""
        return self.key.module == STEP

    @property
    def is_given(self) -> bool:
        """Whether it is one of the batch's inputs."""
        return self.key.role == "input" and self.key.call == self.owner

    @property
    def is_own_input(self) -> bool:
        """Of a gradient: whether it is that of an argument of its call, and not of an inner call's output."""
        return "[" not in self.key.name

    def is_within(self, limits: Limits) -> bool:
        return all(error <= limits[name] for name, error in self.errors.items())

    def results(self, experiment: str) -> list[dict[str, Any]]:
        return [result for result in self.experiments.get(experiment, ()) if result is not None]

    def tries(self, experiment: str) -> int:
        return len(self.experiments.get(experiment, ()))


class Request(NamedTuple):
    """The judge cannot decide before this experiment has been done once more."""

    experiment: str


@dataclass(frozen=True)
class Finding:
    verdict: str
    cause: str | None = None
    detail: str | None = None
    statistic: str | None = None
    error: float | None = None
    allowance: float | None = None
    smallest_visible_fault: float | None = None

    @property
    def is_blind(self) -> bool:
        """Nothing could be seen here, as against something seen and not understood."""
        return self.verdict == "inconclusive" and self.cause == "unseen"
