"""What is known about one compared tensor, and what the judge makes of it."""

import math
from dataclasses import dataclass, field

from ..worker.protocol import thresholds as t
from ..worker.protocol.formats import Precision
from ..worker.protocol.keys import CallId, Key, Phase
from ..worker.protocol.measurements import Figures, Measurement, Place
from ..worker.protocol.records import Cast
from .experiments import Experiment

Limits = dict[str, float]  # a relative error for each of STATISTICS
DECLINED = "declined"  # the cause for a layer that a compiler's backend left to torch


class Needs(Exception):
    """The judge cannot decide before this experiment has been done once more."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment


@dataclass
class Observation:
    key: Key
    owner: CallId  # the call whose code made the tensor
    phase: Phase
    precision: Precision
    measured: Measurement | None = None
    problem: str | None = None  # why its values cannot be judged
    shape: list[int] | None = None
    reference_shape: list[int] | None = None
    dtype: str | None = None
    reference_dtype: str | None = None
    terms: int = 1  # an upper bound on the terms in any one sum of its call
    reduction: int = 1  # how many times smaller it is than its call's largest tensor
    window_terms: int = 1  # in a sum along a convolution's window and channels, which `terms` leaves out
    is_opaque: bool = False  # its call ran as one program, with nothing anchored inside
    is_by_value: bool = False  # it was paired by value, so the candidate's own call is unknown
    decisions_shared: bool = True  # the reference took the candidate's side of each near tie
    hides_draws: bool = False  # a kernel of its call drew random numbers that the reference could not take
    weight_error: float | None = None  # relative error of its call's weights, if they are quantised
    quantizes: bool = False  # its call rounds values to integers
    approximates: bool = False  # its call ran a kernel that is known to approximate a function
    cast: Cast | None = None  # where its call brings in a narrower dtype than was asked for
    distinct: int = 1  # how many different values it took in repeats on equal inputs
    spread: Limits = field(default_factory=dict)  # how far apart those values were
    # By experiment, its results so far. None is the result of one that could not be done.
    experiments: dict[str, list[Figures | None]] = field(default_factory=dict)

    @property
    def statistics(self) -> Measurement:
        """`measured`, for an observation that has no `problem`."""
        assert self.measured is not None
        return self.measured

    @property
    def errors(self) -> Limits:
        """The measured errors, but at least half the spread between repeats: one repeat is that wrong."""
        return {n: max(error, self.spread.get(n, 0.0) / 2) for n, error in self.statistics.errors.items()}

    @property
    def is_quantized(self) -> bool:
        return self.weight_error is not None or self.quantizes

    @property
    def is_off_by_a_factor(self) -> bool:
        return self.errors["bias"] > t.MOSTLY_BIAS * self.errors["rms"]

    @property
    def size(self) -> int:
        return math.prod(self.shape or [])

    @property
    def has_equal_values(self) -> bool:
        """Whether the sides agree, but for the signs of zeros."""
        return self.measured is not None and (self.measured.identical or self.measured.signed_zeros > 0)

    @property
    def is_given(self) -> bool:
        """Whether it is one of the batch's inputs."""
        return self.key.role == "input" and self.key.call == self.owner

    @property
    def is_narrow_parameter_gradient(self) -> bool:
        return self.precision.is_narrow and self.key.role == "param_grad"

    def is_within(self, limits: Limits) -> bool:
        return all(error <= limits[name] for name, error in self.errors.items())

    def results(self, experiment: Experiment) -> list[Figures]:
        return [result for result in self.experiments.get(experiment.name, ()) if result is not None]

    def tries(self, experiment: Experiment) -> int:
        return len(self.experiments.get(experiment.name, ()))

    def gave_up(self, experiment: Experiment) -> bool:
        return None in self.experiments.get(experiment.name, ())

    def need(self, experiment: Experiment, count: int = 1) -> None:
        """Raises `Needs` until it has been done this often, or has proved impossible."""
        if self.tries(experiment) < count and not self.gave_up(experiment):
            raise Needs(experiment)

    def result(self, experiment: Experiment) -> Figures | None:
        """The first result, or None if it cannot be done. Raises `Needs` if it has not been tried yet."""
        self.need(experiment)
        return next(iter(self.results(experiment)), None)


@dataclass(frozen=True)
class Finding:
    verdict: str
    cause: str | None = None
    detail: str | None = None
    statistic: str | None = None
    error: float | None = None
    allowance: float | None = None
    smallest_visible_fault: float | None = None
    precedent: CallId | None = None  # the earlier call whose verdict was copied, to save experiments
    part: tuple[int | None, ...] | None = None  # where the error lies, if only one part shows it

    @property
    def place(self) -> Place | None:
        return None if self.part is None else list(self.part)

    @property
    def is_blind(self) -> bool:
        """Whether it is inconclusive because nothing could be seen, and not for unclear evidence."""
        return self.verdict == "inconclusive" and self.cause in ("unseen", DECLINED)
