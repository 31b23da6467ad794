"""What a worker measures: all the numbers that the judge decides from."""

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from .formats import STATISTICS
from .keys import CallId, Key, Phase, Role
from .patterns import Pattern

# One experiment's result for one tensor. Each experiment names its own figures.
Figures = Dict[str, Any]
# Where a part of a tensor lies: for each dimension an index, or None for all of it.
Place = List[Optional[int]]


@dataclass
class Measurement:
    """How far one tensor is from the true one."""

    identical: bool
    max_abs: float
    worst_index: Optional[List[int]] = None
    # `exact` marks integers and booleans. They have no round-off, so only `differing` counts them.
    exact: bool = False
    differing: int = 0
    # Errors relative to the tensor's size, over its finite elements.
    rms: float = 0.0
    bias: float = 0.0  # the part of `rms` that lies along the true values, as a wrong factor does
    peak: float = 0.0  # of the worst element, relative to that element plus a typical one
    bulk: float = 0.0  # the same, where "typical" leaves out huge values, such as a mask's
    worst_part: Optional[float] = None  # the largest `rms` of a channel, row or token, relative to that part
    scales: List[float] = field(default_factory=list)  # what `rms`, `peak` and `bulk` are relative to
    signal: float = 0.0  # near 1, unless the true values are zero or underflow
    closeness: List[float] = field(default_factory=list)  # for each (rtol, atol): above 1 is not close
    share_cut: Optional[float] = None  # the share of values that equal the truth truncated toward zero
    signed_zeros: int = 0  # where the sign of a zero is the only difference
    # Whether either side has NaNs, infinities or values at the end of the range, and how those compare.
    has_extremes: bool = False
    non_finite: int = 0  # on one side only
    overflow: int = 0  # true values that are too large for the dtype
    shared_nan: int = 0
    shared_infinite: int = 0

    @property
    def has_one_sided_extremes(self) -> bool:
        """Whether only one side has a NaN, an infinity or an overflow. The finite errors leave those out."""
        return bool(self.non_finite or self.overflow)

    @property
    def errors(self) -> Dict[str, float]:
        return dict(zip(STATISTICS, (self.rms, self.bias, self.peak, self.bulk)))


@dataclass
class TensorRow:
    """One tensor, as recorded and as computed again."""

    key: Key
    owner: CallId  # the call whose code made it
    phase: Phase
    problem: Optional[str]  # why its values cannot be compared
    shape: Optional[List[int]]
    reference_shape: List[int]
    dtype: Optional[str]
    reference_dtype: str
    statistics: Optional[Measurement]
    terms: int = 1  # an upper bound on the terms in any one sum of its call
    reduction: int = 1  # how many times smaller it is than its call's largest tensor
    run: Optional[str] = None  # the unobserved run that it is a result of
    stored_in: Optional[str] = None  # the narrowest dtype in which a dump holds it or its inputs
    bypassed_autograd: bool = False  # a `.grad` to which autograd sent nothing


@dataclass
class UpdateRow:
    """One tensor that an update leaves."""

    weight: str
    role: Role  # update for the weight itself, optimizer_state or clipped_grad
    slot: str  # the state's name in the optimizer
    shape: List[int]
    dtype: str
    statistics: Measurement  # of the stored values
    # The error and allowance of the element furthest beyond its allowance, relative to its true change.
    error: float
    allowance: float
    visible: float  # the smallest wrong factor on the change that would have been noticed
    moving: int = 0  # elements that should change
    lost: int = 0  # of those, the ones that did not, unless the optimizer keeps their change for later
    comes_of_rounding: bool = False  # the reference repeats it, once it rounds each op's result
    suits_float32: bool = False  # it is no further off than float32 constants would put it
    pattern: Optional[Pattern] = None


@dataclass
class Counterpart:
    """One of this side's tensors, and the tensors in another implementation's recording that match it."""

    key: Key
    parts: List[Key]  # the other's tensors, which are joined along `dimension` if there is one
    dimension: Optional[int] = None
    start: int = 0  # with `length`, the slice of the joined parts that matches
    length: int = 0
    fits: bool = True  # false if only the name matches, and the shape or dtype does not
    is_derived: bool = False  # its module's weights were computed from the other side's
    is_reordered: bool = False  # a draw that this side took in the order of its own units
    error: float = 0.0  # relative, with nothing anchored
    position: int = 0  # grows in the order of computing, and is the same for all names of one tensor


@dataclass
class Variation:
    """A tensor that took several values from equal inputs."""

    key: Key
    distinct: int
    spread: Dict[str, float]  # how far apart they were, for each of STATISTICS


@dataclass
class SharedNan:
    """Where the first NaN that both sides have appears, and what share of the results is NaN."""

    owner: CallId
    phase: Phase
    is_given: bool  # it is in the batch
    share_of_outputs: float
    share_of_gradients: float


@dataclass
class MaskCheck:
    """By step size, how far the gradient is from finite differences, with dropout on and with it off."""

    allowed: float = 0.0
    errors: List[float] = field(default_factory=list)
    controls: List[float] = field(default_factory=list)
    error: Optional[str] = None  # the message, if the model raised


@dataclass
class Scatter:
    """How far dropout moves the outputs of a converted program, and of the model's own code."""

    kind: str  # strength: from a run without dropout. change: from a run with another seed.
    of_program: float
    of_code: float


@dataclass
class Draws:
    """A model's random draws, by whether they come again in each call."""

    stuck: List[Key]
    fresh: List[Key]


@dataclass
class InheritedError:
    """A tensor's error against an unanchored run, which includes the round-off of earlier layers."""

    key: Key
    rms: float
    signal: float


@dataclass
class Dropout:
    """All of one module's own dropout at one rate, in a forward pass."""

    module: str
    rate: float  # 0 if the module draws in another way, which may be hand-written dropout
    elements: int  # how many it could drop; 1 if only the rate is known, as in stochastic depth
    function: str = "dropout"


@dataclass
class DerivativeAnswer:
    answer: str  # right, wrong, not_differentiable or unchecked
    error: float = 0.0
    allowance: float = 1.0
    precision: str = "float64"  # the dtype that the function really computes in
    reason: str = ""  # why it is unchecked


@dataclass
class EndToEndRow:
    """One result of the two sides' unanchored runs."""

    key: Key
    max_abs: float
    error_energy: float = 0.0  # sums of squares
    energy: float = 0.0
    exact: bool = False
    is_spoilt_in_both: bool = False  # both sides have NaNs or infinities in the same places
