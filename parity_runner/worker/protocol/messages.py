"""Each request that the driver can make of a worker, and its reply. `requests.py` answers them.

A worker is opened, and then loads a workload. Every other request says all that it depends on, so it can be
made in any order, and of a worker that has replaced a lost one. The exceptions are those for training, which
take a side from one step to the next.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Dict, Generic, List, NamedTuple, Optional, TypeVar

from .batch_layout import BatchLayout
from .codec import decoded
from .draw_sharing import draw_sharing
from .formats import Precision
from .keys import CallId, Key, Phase
from .measurements import (
    Counterpart,
    DerivativeAnswer,
    EndToEndRow,
    Figures,
    SharedNan,
    TensorRow,
    UpdateRow,
)
from .partners import Partners
from .records import (
    BuiltWeights,
    CallRecord,
    Description,
    Failure,
    Loaded,
    Origin,
    RecordingHeader,
    Size,
    UpdateHeader,
)
from .schema import Job, Model, Optimizer, Setup

Reply = TypeVar("Reply")
REQUESTS: Dict[str, Any] = {}
OP_TABLE = "torch.testing._internal.common_methods_invocations"  # torch's own samples of each op


class Request(Generic[Reply]):
    activity: ClassVar[str]  # completes "The worker stopped while it was ..."

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        REQUESTS[cls.__name__] = cls

    def reply_from(self, parsed: Any) -> Reply:
        return decoded(self.__orig_bases__[0].__args__[0], parsed)  # type: ignore[attr-defined]

    @property
    def message(self) -> List[Any]:
        return [type(self).__name__, self]


def request_from(message: List[Any]) -> Request[Any]:
    name, fields = message
    return decoded(REQUESTS[name], fields)


class Recorded(NamedTuple):
    """Names one recording."""

    folder: str
    input_gradients: bool  # whether its pass asked for those of every float input


@dataclass
class AboutCall(Request[Reply]):
    recording: Recorded
    call: CallId


# Of any side


@dataclass
class ListVersions(Request[Dict[str, Any]]):
    activity = "listing its versions"


@dataclass
class ListOps(Request[List[str]]):
    activity = "listing torch's ops"


@dataclass
class TakesBatchSize(Request[bool]):
    activity = "reading the model file"
    path: str
    imports: List[str]


@dataclass
class ListWarnings(Request[List[str]]):
    activity = "listing its warnings"


@dataclass
class ScriptEnd:
    has_failed: bool
    raised: Optional[str] = None  # the exception's class, if that is how it ended


@dataclass
class RunScript(Request[ScriptEnd]):
    """Run a reproducer, in a new worker that has built no model."""

    activity = "running a reproducer"
    path: str
    may_hang: bool


@dataclass
class Open(Request[Description]):
    activity = "building the model"
    job: Job
    setup: Setup
    model: Model


@dataclass
class Rehearse(Request[Optional[Size]]):
    """Of a new worker that has built no model. None if the model cannot be built without values."""

    activity = "estimating the job's size"
    job: Job
    imports: List[str]
    model: Model


@dataclass
class ListInputs(Request[Dict[str, int]]):
    """Of a new worker: how many dimensions each input tensor has."""

    activity = "listing the model's inputs"
    job: Job


@dataclass
class DescribeWeights(Request[BuiltWeights]):
    """Before the side prepares or loads a workload. The fields are as in `Prepare`."""

    activity = "listing its weights"
    dtypes: List[str]
    built_dtypes: Dict[str, str]
    partners: Partners = field(default_factory=Partners)


@dataclass
class FindBatch(Request[BatchLayout]):
    activity = "finding where the batch lies"
    parts: int


@dataclass
class TakeBatchLayout(Request[None]):
    activity = "taking the batch's layout"
    layout: BatchLayout


@dataclass
class Prepare(Request[bool]):
    """The reply says whether the batch is a large one."""

    activity = "making the weights and the batch"
    trace: str
    dtypes: List[str]  # of the sides: values are rounded to the narrowest
    built_dtypes: Dict[str, str]  # the candidate's, under dtype=as_built
    draws: str
    leaves_cpu: bool  # whether either side does
    shared: List[str]  # the candidate's parameters and buffers
    partners: Partners = field(default_factory=Partners)

    @classmethod
    def between(cls, trace: str, candidate: Description, reference: Setup, can_watch_ops: bool) -> "Prepare":
        """`reference` is that side's set-up, and `can_watch_ops` is said of its release."""
        setups = [candidate.setup, reference]
        return cls(
            trace,
            dtypes=[setup.dtype for setup in setups],
            built_dtypes=candidate.built_dtypes,
            draws=draw_sharing(
                setups, candidate.can_watch_ops and can_watch_ops and not candidate.self_compiled
            ),
            leaves_cpu=any(setup.device != "cpu" for setup in setups),
            shared=candidate.state,
        )


class OptimizerChoice(NamedTuple):
    optimizer: Optimizer
    is_plain: bool  # with no fused or foreach kernels


@dataclass
class Load(Request[Loaded]):
    activity = "loading the weights and the batch"
    trace: str
    is_reference: bool = False  # or else it is to run just as it does for its user
    partners: Partners = field(default_factory=Partners)
    optimizer: Optional[OptimizerChoice] = None  # for a side that makes updates


# Of the candidate


@dataclass
class RecordTrace(Request[None]):
    activity = "recording"
    trace: str
    input_gradients: bool
    origin: Origin
    is_candidate: bool = True  # or else it takes no update


@dataclass
class RecordedStep:
    failure: Optional[Failure]
    narrowest: str  # of the dtypes that its ops took or gave


@dataclass
class RecordStep(Request[RecordedStep]):
    activity = "recording one more step"
    into: Recorded
    units: List[str] = field(default_factory=list)  # the modules to run as one program each
    keeps_branches: bool = False  # from being dropped by stochastic depth
    with_constants: bool = False  # as in `RecordingHeader`
    follows: Optional[Recorded] = None  # on a reference: the candidate's, whose constants and draws it takes


@dataclass
class Trial:
    """One call, made again by both sides on other data. `experiments/trial_data.py` has the variants."""

    variant: str
    seed: int
    backward: bool
    terms: int
    narrow: bool
    folder: str  # in which the candidate records it
    shared: Optional[List[str]] = None  # the parameters that may be varied, if the reference lacks some


@dataclass
class RecordTrial(AboutCall[bool]):
    activity = "running a suspect on other data"
    trial: Trial


@dataclass
class Check:
    """What a reproducer allows, for each of STATISTICS, and the scales that those are relative to.

    Both are empty for integers, which must be equal.
    """

    allowed: Dict[str, float]
    scales: List[float]


@dataclass
class OpScript:
    """What a script needs to run one op again. The arguments are Python source."""

    op: str
    arguments: List[str]
    index: Optional[int]  # of the wrong one among its results
    check: Check
    is_argument: bool = False  # `index` is that of an argument, which the op overwrites


@dataclass
class OpAtFault:
    op: Optional[str] = None
    arguments: Optional[str] = None  # their dtypes, shapes and strides
    source: Optional[str] = None


@dataclass
class Blame:
    at_fault: OpAtFault
    script: Optional[OpScript] = None
    is_measured: bool = False  # the op is wrong on the inputs that it got, and not only the one suspect left


@dataclass
class BlameOp(AboutCall[Blame]):
    activity = "looking for the op at fault"
    phase: Phase
    unit: float
    terms: int
    data_path: Optional[str]  # where to save the op's tensors


# Of the reference


class OwnAutocast(NamedTuple):
    """A call of the reference's for which the model itself had turned autocast on."""

    call: CallId
    dtype: str


@dataclass
class Replayed:
    header: RecordingHeader
    calls: List[CallRecord]
    rows: List[TensorRow]
    failure: Optional[Failure]
    widened: bool  # whether the model's own casts were kept from narrowing the reference
    shared_nan: Optional[SharedNan]
    unread: Dict[str, str]  # the type of each output that either side could not read
    only_recorded: List[CallId]
    only_replayed: List[CallId]
    own_autocast: List[OwnAutocast] = field(default_factory=list)
    in_float32: List[str] = field(default_factory=list)  # the ops that have no float64 form
    recorded_gradients: List[str] = field(default_factory=list)  # the candidate's parameters that got one
    unwatched: List[str] = field(default_factory=list)  # the modules that either side left alone
    changed_statistics: List[str] = field(default_factory=list)  # if any of the reference's state is its own
    has_rounded_buffers: bool = False  # the job's dtype took digits from some


@dataclass
class ReplayStep(Request[Replayed]):
    activity = "replaying"
    recording: Recorded
    closeness: List[List[float]] = field(default_factory=list)  # (rtol, atol) pairs to test
    bitwise: bool = False  # whether any module is held to the very bits
    keep_in: Optional[str] = None  # the folder for the tensors that `keep` asks for


class OtherDraw(NamedTuple):
    """A draw that pairs up, but is made with another argument on each side."""

    key: Key  # of the operand
    theirs: float
    ours: float


@dataclass
class Pairing:
    failure: Optional[Failure]
    distance: float = 0.0  # the largest relative difference between the two steps' results
    forward_distance: float = 0.0  # the same without the gradients, and without single elements
    shapes_differ: bool = False  # of the outputs
    counterparts: List[Counterpart] = field(default_factory=list)
    has_draws: bool = False
    has_other_weights: bool = False
    draws: List[Counterpart] = field(default_factory=list)
    other_draws: List[OtherDraw] = field(default_factory=list)
    # By weight that each side keeps: how far apart its gradients are, as far as they can be compared.
    kept_gradients: Dict[str, float] = field(default_factory=dict)
    unfit: List[Key] = field(default_factory=list)  # tensors with namesakes that no joining makes them fit
    calls: List[CallRecord] = field(default_factory=list)


@dataclass
class PairUp(Request[Pairing]):
    """Record a step with nothing anchored, and find its tensors' counterparts in another implementation's."""

    activity = "pairing its calls with the candidate's"
    recording: Recorded  # the candidate's, whose constants it takes
    theirs: str  # the folder of the recording to pair with
    micro_batches: int  # in that
    own: str  # the folders to write in
    draws: str


@dataclass
class Align(Request[None]):
    """Write the other recording again under this side's keys, with these tensors alone."""

    activity = "pairing its calls with the candidate's"
    paired: PairUp
    counterparts: List[Counterpart]
    opaque: List[str]  # the modules to judge as one unit each
    folder: str


@dataclass
class CompareResults(Request[List[TensorRow]]):
    activity = "comparing two recordings"
    judged: Recorded
    other: Recorded


@dataclass
class FreeRunSetting:
    """Of the reference's unanchored run."""

    trace: str
    input_gradients: bool
    widens: bool
    draws: Optional[str] = None  # the recording to take them from, if not the trace's


@dataclass
class CountMoves(Request[Optional[int]]):
    """Those of its own step. The reply is None if it needs more than `at_most`, or raises."""

    activity = "counting the calls and ops that it needs"
    at_most: int


@dataclass
class RunAhead(Request[bool]):
    """Do that run while the candidate is still recording. The reply says whether its results stand."""

    activity = "running on its own"
    setting: FreeRunSetting


@dataclass
class TopTokens:
    changed: int
    positions: int  # that were compared, which leaves padding out


@dataclass
class Differences:
    rows: List[EndToEndRow] = field(default_factory=list)
    flipped: Optional[int] = None  # decisions
    failure: Optional[Failure] = None
    top_tokens: Optional[TopTokens] = None  # of a language model
    losses: List[float] = field(default_factory=list)  # the candidate's and the reference's, if any


@dataclass
class CompareEndToEnd(Request[Differences]):
    activity = "running on its own"
    setting: FreeRunSetting


@dataclass
class Target:
    """A suspect tensor, and the error that it showed."""

    key: Key
    phase: Phase
    dtype: str
    scales: List[float]
    rms: float


@dataclass
class RunExperiment(AboutCall[List[Optional[Figures]]]):
    """The reply has a result for each target, or None where the experiment could not be done."""

    activity = "experimenting on a suspect"
    name: str  # in `experiments/registry.py`
    targets: List[Target]
    precision: Precision
    seed: int
    amplitude: Optional[float]  # of a jitter that is meant to flip decisions
    unanchored: bool = False  # on the whole step, with nothing to hold round-off back
    same_forward: bool = False  # but for the forward pass, in which the runs in question agreed

    @property
    def keys(self) -> List[Key]:
        return [target.key for target in self.targets]

    @property
    def backward(self) -> bool:
        return any(target.phase == "backward" for target in self.targets)

    @property
    def jittered_call(self) -> Optional[CallId]:
        """None for all calls: any may have had the last word on a result of the step."""
        return None if self.targets[0].key.is_result else self.call


@dataclass
class ReplayTrial(AboutCall[List[Optional[Figures]]]):
    activity = "replaying a suspect on other data"
    trial: Trial
    keys: List[Key]


@dataclass
class DescribePattern(AboutCall[Optional[str]]):
    activity = "describing an error's pattern"
    key: Key
    backward: bool
    threshold: float  # the relative error above which an element counts as wrong


@dataclass
class ScriptInput:
    source: str
    requires_grad: bool


@dataclass
class CallScript:
    """What a script needs to make one module call again. The tensors and arguments are Python source."""

    grad_enabled: bool
    autocast: Optional[str]
    inputs: Dict[str, ScriptInput]
    arguments: List[str]
    seeds: Dict[str, str]  # the gradient of each output
    check: Optional[Check] = None  # without one, the call only has to finish
    result: Optional[Key] = None  # the tensor to check


@dataclass
class SaveCall(AboutCall[Optional[CallScript]]):
    activity = "saving a reproducer's tensors"
    phase: Phase
    dtype: str
    floor: Optional[float]  # the least error that the script should allow; None for no check
    data_path: str


@dataclass
class DerivativeCheck:
    call: CallId
    name: str  # of the tensor that was moved
    formula: OpAtFault  # with no op, for a whole module
    exempt: bool
    found: DerivativeAnswer


# For training

OPTIMIZER_FORMS = ("fused", "foreach", "capturable")  # settings that choose the kernels, and not the formula


@dataclass
class UpdateScript:
    """What a script needs to make one weight's update again. All but the names are Python source."""

    weight: str
    slot: str  # of the state that is wrong, if it is not the weight
    values: str
    gradient: str
    settings: str  # of its parameter group
    state: str


@dataclass
class UpdateReplayed:
    header: UpdateHeader
    rows: List[UpdateRow] = field(default_factory=list)
    failure: Optional[Failure] = None
    shares_state: bool = True  # or else the reference's optimizer is another, and keeps its own
    draws: bool = False  # the reference's optimizer drew random numbers
    computes_in: Optional[str] = None  # a dtype that it uses of its own accord
    script: Optional[UpdateScript] = None


@dataclass
class ReplayUpdate(Request[UpdateReplayed]):
    activity = "replaying the update"
    folder: str
    closeness: List[List[float]]  # (rtol, atol) pairs to test
    data_path: Optional[str]  # where to save the tensors of the first wrong update


@dataclass
class GoOn(Request[None]):
    """To the next step, from the weights and the state that the candidate's last step left."""

    activity = "going on to the next step"
    trace: str  # of the next step
    # Any side but the candidate first runs that last step once more, for what its modules keep in attributes.
    follows: Optional[Recorded] = None
    is_anchored: bool = False  # in that run
    prepares_from: Optional[str] = None  # the last step's trace, for the one side that writes the workload


@dataclass
class Trained:
    loss: Optional[float] = None
    distance: float = 0.0
    failure: Optional[Failure] = None


@dataclass
class TrainFreely(Request[Trained]):
    activity = "training on its own"
    setting: FreeRunSetting
    apart_from: str  # the recording whose weights its own are measured against
    keep_in: Optional[str] = None  # the folder for its own
    jitter: Optional[Precision] = None  # of a twin that imitates the candidate's round-off
    twin: int = 0
