"""Requests about a model that is spread over several ranks, and what the reference finds in their tensors."""

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from .keys import CallId, Key, Phase
from .measurements import Dropout, TensorRow
from .messages import Request
from .records import Cast, Distinct, Failure

SCHEMES = ("ddp", "fsdp", "tp", "file")  # the values of `parallel`
SPLIT_THE_BATCH = ("ddp", "fsdp")
WITH_DROPOUT = "with-dropout"  # the recording of a rank's results with dropout on
SEEDS = "seeds"  # beside watched ranks' folders: the gradients that their loss gave the outputs
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")  # ops' namespaces

# What a wrong tensor's values show
NOT_SUMMED = "not_summed"  # the ranks' copies add up to it
BIAS_ON_EACH = "bias_on_each"  # they would, but that each has the whole of a bias
NON_FINITE = "non_finite"
SCALED = "scaled"
COPIES_DIFFER = "copies_differ"
REORDERED = "reordered"
UNCOVERED = "uncovered"  # the pieces are right, and leave a part out
ZERO = "zero"


def is_collective(op: Optional[str]) -> bool:
    return op is not None and op.partition(".")[0] in _COLLECTIVES


@dataclass
class Holding:
    """A part of one of the model's weights, as it lies in a tensor that a rank holds."""

    local: str  # the rank's name for its tensor
    weight: str
    shape: List[int]  # of the weight, or its size alone if the part is a run of its flattened values
    box: List[Any]  # which indices along each of those dimensions: see `ranks/boxes.py`
    start: int = 0  # where the part begins in the rank's flattened tensor
    is_transposed: bool = False
    is_moved: bool = False  # one device has no such weight under the name `local`


@dataclass
class Collective:
    """One kind of exchange between ranks, and the call that made it. None is the step's own code."""

    call: Optional[CallId]
    phase: Phase
    op: str
    dtype: Optional[str]
    source: Optional[str]

    @property
    def cast(self) -> Optional[Cast]:
        return Cast(self.dtype, self.op, self.source) if self.dtype else None


@dataclass
class RankHeader:
    """What a rank's recording says besides what any recording does."""

    holdings: List[Holding] = field(default_factory=list)
    unplaced: List[str] = field(default_factory=list)  # its trained tensors that hold no known weight
    collectives: List[Collective] = field(default_factory=list)
    dropouts: Optional[List[Dropout]] = None  # in the run with dropout on
    parts: List[int] = field(
        default_factory=list
    )  # for each of its calls of PART, which of one device's it is
    clipped_by: Optional[float] = None  # in float64: the factor that clipping gave its gradients
    has_own_step: bool = False  # the model file's, so that only gradients are results


@dataclass
class RankReply:
    """The ranks wait for each other, so a failure on one ends them all."""

    failure: Optional[Failure] = None


@dataclass
class Spread(Request[RankReply]):
    """Join the process group, and spread the loaded model over it."""

    activity = "spreading the model over the ranks"
    store: str  # the file through which the ranks find each other
    scheme: str


@dataclass
class RankRuns(RankReply):
    runs: List[str] = field(default_factory=list)  # the unobserved runs, as a summary names them
    loss: Optional[float] = None
    warnings: List[str] = field(default_factory=list)
    notes: List[str] = field(default_factory=list)


@dataclass
class RecordRank(Request[RankReply]):
    """Record one step, in the rank's own subfolder."""

    activity = "recording each layer"
    folder: str
    follows: Optional[str] = None  # for ranks in float64: the candidate's folder, to take epsilons from


@dataclass
class RunRank(Request[RankRuns]):
    """Run the step with nothing attached, as often as `repeats` asks, and then make any update."""

    activity = "running plainly"
    folder: str


@dataclass
class RankGoOn(Request[None]):
    activity = "going on to the next step"
    trace: str  # of the next step
    takes_state_from: Optional[str] = None  # for ranks in float64: the candidate's folder of the last step


@dataclass
class Placed:
    """Where one rank's piece of a tensor lies in the whole."""

    kind: str  # weight, tensor, gradient or output
    key: Key
    rank: Optional[int]  # None if no rank's piece could be placed
    local: Optional[str] = None  # the rank's own name for it, if it is a weight
    view: Optional[str] = None
    distance: Optional[float] = None


@dataclass
class Parting:
    """A tensor at which the ranks together stop computing what one device does."""

    key: Key
    owner: CallId
    phase: Phase
    error: Optional[float]
    ranks: List[int]  # those on which it shows
    symptom: Optional[str] = None  # such as NOT_SUMMED
    factors: List[float] = field(default_factory=list)  # the ranks' values over the true ones
    shows_in: Optional[Key] = None  # the later tensor that is wrong, if this one is only in the wrong form
    collectives: List[Collective] = field(default_factory=list)  # of its call, in that pass


@dataclass
class RanksAtFault:
    key: Key
    ranks: List[int]


@dataclass
class RankDropouts:
    theirs: List[Dropout]
    ours: List[Dropout]  # in the modules that this rank calls


@dataclass
class Clipping:
    true_factor: float
    factors: List[Optional[float]]  # by rank


@dataclass
class Assembled:
    failure: Optional[Failure] = None  # the reference's
    in_float64: bool = False  # the partings were found in float64, and so need no judge
    formula_distance: Optional[float] = None  # the largest among the results there
    gradient_factor: Optional[float] = None  # the ranks' gradient over ours, at the median weight
    partings: List[Parting] = field(default_factory=list)  # the culprit first
    worst_ranks: List[RanksAtFault] = field(default_factory=list)
    placed: List[Placed] = field(default_factory=list)
    strays: List[TensorRow] = field(default_factory=list)
    distinct: List[Distinct] = field(default_factory=list)
    unplaced: List[str] = field(default_factory=list)  # weights, of either side, that have no layout
    idle_copies: Dict[str, int] = field(default_factory=dict)  # a weight, and a rank that never uses its copy
    other_buffers: List[str] = field(
        default_factory=list
    )  # that a step of the user's leaves with other values
    has_draws: bool = False
    is_divided: bool = True  # false if every rank held and computed everything
    dropouts: List[RankDropouts] = field(default_factory=list)  # by rank, if there is any
    parted_by_dropout: List[RanksAtFault] = field(default_factory=list)  # gradients whose copies then differ
    clipping: Optional[Clipping] = None  # if the ranks clipped in float64
    parted_updates: List[RanksAtFault] = field(default_factory=list)  # copies that the update left unequal


@dataclass
class Assemble(Request[Assembled]):
    """Find our tensors' pieces on the ranks, and write them whole into the trace, for us to replay."""

    activity = "putting the ranks' tensors together"
    trace: str
    folder: str  # of the candidate's ranks
    widened: Optional[str]  # the folder of the ranks in float64
    asks_formulas: bool  # false under a policy that does not go by round-off
    runs: List[str]
    has_update: bool
    excused: List[str]  # the modules that the job's tolerance judges by other rules


def folder_of_rank(folder: str, rank: int, recording: str) -> str:
    return f"{folder}/{rank}/{recording}"


def plain_run(number: int) -> str:
    return f"plain-{number}"
