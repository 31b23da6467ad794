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
    Place,
    SharedNan,
    TensorRow,
    UpdateRow,
)
from .partners import Partners
from .patterns import Pattern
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
from .tokens import TokenRow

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
    input_gradients: bool  # whether its pass took the gradient of every float input


@dataclass
class AboutCall(Request[Reply]):
    recording: Recorded
    call: CallId


# Requests to any side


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
    """The first request to a side: find the device and build the model."""

    activity = "building the model"
    job: Job
    setup: Setup
    model: Model
    rank: int = 0


@dataclass
class Rehearse(Request[Optional[Size]]):
    """Have a new worker size the job on the meta device. The reply is None if that is impossible."""

    activity = "estimating the job's size"
    job: Job
    imports: List[str]
    model: Model


@dataclass
class ListInputs(Request[Dict[str, int]]):
    """Ask a new worker how many dimensions each input tensor has."""

    activity = "listing the model's inputs"
    job: Job


@dataclass
class DescribeWeights(Request[BuiltWeights]):
    """Summarise the weights as built, before `Prepare` or `Load`. The fields are as in `Prepare`."""

    activity = "listing its weights"
    dtypes: List[str]
    built_dtypes: Dict[str, str]
    partners: Partners = field(default_factory=Partners)


@dataclass
class FindBatch(Request[BatchLayout]):
    activity = "finding where the batch lies"
    parts: int
    key: str = "micro_batches"  # the job's key that splits it


@dataclass
class TakeBatchLayout(Request[None]):
    activity = "taking the batch's layout"
    layout: BatchLayout


@dataclass
class Prepare(Request[bool]):
    """Write the workload, the weights and batch that all sides load. The reply is true for a large batch."""

    activity = "making the weights and the batch"
    trace: str
    dtypes: List[str]  # both sides' dtypes: values are rounded to the narrowest
    built_dtypes: Dict[str, str]  # the candidate's, as in `Description`
    draws: str
    leaves_cpu: bool  # whether either side runs on another device than the CPU
    shared: List[str]  # the candidate's parameters and buffers
    partners: Partners = field(default_factory=Partners)
    keywords: Optional[List[str]] = None  # that the candidate's forward takes, if it is another model's

    @classmethod
    def between(cls, trace: str, candidate: Description, reference: Setup, can_watch_ops: bool) -> "Prepare":
        """The request for these two sides. `can_watch_ops` is about the reference's torch release."""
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
    """Load the workload's weights and batch, and build the optimizer."""

    activity = "loading the weights and the batch"
    trace: str
    is_reference: bool = False  # if false, the model runs just as it does for its user
    partners: Partners = field(default_factory=Partners)
    optimizer: Optional[OptimizerChoice] = None  # for a side that makes updates


# Requests to the candidate


@dataclass
class RecordTrace(Request[None]):
    """Make all the runs of one step, and store them in the folder `trace`."""

    activity = "recording"
    trace: str
    input_gradients: bool
    origin: Origin
    is_candidate: bool = True  # false for another side in its place, which makes no update


@dataclass
class RecordedStep:
    failure: Optional[Failure]
    narrowest: str  # the narrowest dtype that its ops took or gave


@dataclass
class RecordStep(Request[RecordedStep]):
    activity = "recording one more step"
    into: Recorded
    units: List[str] = field(default_factory=list)  # the modules to run as one program each
    keeps_branches: bool = False  # stop stochastic depth from dropping any branch
    with_constants: bool = False  # as in `RecordingHeader`
    follows: Optional[Recorded] = None  # for a reference: the recording to take epsilons and draws from
    keeps_subjects: bool = False  # with `follows`: also store what each draw is for, such as dropout's input


@dataclass
class Trial:
    """One call, made again by both sides on other data. `experiments/trial_data.py` has the variants."""

    variant: str
    seed: int
    backward: bool
    terms: int
    precision: Precision
    folder: str  # where the candidate records the trial
    shared: Optional[List[str]] = None  # the parameters that may be varied, if the reference lacks some


@dataclass
class RecordTrial(AboutCall[bool]):
    activity = "running a suspect on other data"
    trial: Trial


@dataclass
class RehearseTrial(RecordTrial):
    """The same on the reference, to learn whether the call takes that data."""


@dataclass
class Check:
    """What a reproducer allows, for each of STATISTICS, and the scales that those are relative to.

    Both are empty for integers, which must be equal.
    """

    allowed: Dict[str, float]
    scales: List[float]
    part: Optional[Place] = None  # the only part of the tensor that is compared


@dataclass
class OpScript:
    """What a script needs to run one op again. The arguments are Python source."""

    op: str
    arguments: List[str]
    index: Optional[int]  # which of the op's results is wrong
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
    is_measured: bool = False  # the op was seen to be wrong, and not merely found by elimination


@dataclass
class BlameOp(AboutCall[Blame]):
    activity = "looking for the op at fault"
    phase: Phase
    unit: float
    terms: int
    data_path: Optional[str]  # where to save the op's tensors
    in_parts: bool = False  # the fault shows only in a part of its tensor


# Requests to the reference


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
    recorded_gradients: List[str] = field(default_factory=list)  # the candidate's weights with a .grad
    has_gradient: Dict[str, bool] = field(default_factory=dict)  # for each of the reference's weights
    unwatched: List[str] = field(default_factory=list)  # the modules that either side left alone
    changed_statistics: List[str] = field(default_factory=list)
    has_rounded_buffers: bool = False  # rounding to the job's dtype changed some buffer
    unused: List[str] = field(default_factory=list)  # the layers whose weights took no part in the step
    unshared_choices: List[CallId] = field(default_factory=list)  # the trace lacks a decomposition of theirs


@dataclass
class ReplayStep(Request[Replayed]):
    """Run the step, compare each tensor with the recording, and go on from the recorded value."""

    activity = "replaying"
    recording: Recorded
    closeness: List[List[float]] = field(default_factory=list)  # (rtol, atol) pairs to test
    bitwise: bool = False  # whether any module is held to the very bits
    keep_in: Optional[str] = None  # the folder for the tensors that `keep` asks for


class OtherDraw(NamedTuple):
    """A draw that pairs up, but is made with another argument on each side."""

    key: Key  # the argument that differs
    theirs: float
    ours: float


@dataclass
class Pairing:
    failure: Optional[Failure]
    distance: float = 0.0  # the largest relative difference between the two steps' results
    forward_distance: float = 0.0  # the same without the gradients, and without single elements
    shapes_differ: bool = False  # some output is one-sided, or has another shape or dtype
    counterparts: List[Counterpart] = field(default_factory=list)
    has_draws: bool = False
    has_other_weights: bool = False
    draws: List[Counterpart] = field(default_factory=list)
    other_draws: List[OtherDraw] = field(default_factory=list)
    # By weight that each side keeps: how far apart its gradients are, as far as they can be compared.
    kept_gradients: Dict[str, float] = field(default_factory=dict)
    # Running statistics whose new values none of the candidate's has, under any name.
    other_statistics: List[str] = field(default_factory=list)
    unfit: List[Key] = field(default_factory=list)  # same name on both sides, but shapes that never fit
    calls: List[CallRecord] = field(default_factory=list)


@dataclass
class PairUp(Request[Pairing]):
    """Record a step with nothing anchored, and find its tensors' counterparts in another implementation's."""

    activity = "pairing its calls with the candidate's"
    recording: Recorded  # the candidate's recording, to take epsilons from
    theirs: str  # the folder of the recording to pair with
    micro_batches: int  # how many micro-batches that recording ran in
    own: str  # the folder for this side's own recording. `draws` is the one for the paired draws.
    draws: str
    weights: Optional[str] = None  # where to store its weights and their gradients, to be paired by value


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
    """The conditions of the reference's unanchored run."""

    trace: str
    input_gradients: bool
    widens: bool
    draws: Optional[str] = None  # the recording to take random draws from, if not the trace's


@dataclass
class CountMoves(Request[Optional[int]]):
    """Count the calls and ops of this side's step. The reply is None past `at_most`, or if it raises."""

    activity = "counting the calls and ops that it needs"
    at_most: int


@dataclass
class RunAhead(Request[bool]):
    """Start the unanchored run while the candidate still records. The reply says whether it can be used."""

    activity = "running on its own"
    setting: FreeRunSetting


@dataclass
class Differences:
    rows: List[EndToEndRow] = field(default_factory=list)
    flipped: Optional[int] = None  # how many decisions, such as a ReLU's, went the other way
    failure: Optional[Failure] = None
    tokens: List[TokenRow] = field(default_factory=list)  # of a language model
    scores: Optional[str] = None  # the name of the output that those are of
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
    screen: Dict[str, float]  # the errors that need no explaining


@dataclass
class RunExperiment(AboutCall[List[Optional[Figures]]]):
    """The reply has a result for each target, or None where the experiment could not be done."""

    activity = "experimenting on a suspect"
    name: str  # in `experiments/registry.py`
    targets: List[Target]
    precision: Precision
    seed: int
    amplitude: Optional[float]  # the jitter's size, if it is meant to flip decisions
    unanchored: bool = False  # run the whole step with no anchoring, so that round-off adds up
    same_forward: bool = False  # but keep the forward pass, in which the compared runs agreed

    @property
    def keys(self) -> List[Key]:
        return [target.key for target in self.targets]

    @property
    def backward(self) -> bool:
        return any(target.phase == "backward" for target in self.targets)

    @property
    def jittered_call(self) -> Optional[CallId]:
        """The call to jitter. None means all, for a result of the step, which any call may have changed."""
        return None if self.targets[0].key.is_result else self.call


@dataclass
class ReplayTrial(AboutCall[List[Optional[Figures]]]):
    activity = "replaying a suspect on other data"
    trial: Trial
    keys: List[Key]
    places: List[List[Place]]  # for each key, its parts that are suspects


@dataclass
class DescribePattern(AboutCall[Optional[Pattern]]):
    activity = "describing an error's pattern"
    key: Key
    backward: bool
    threshold: float  # the relative error above which an element counts as wrong
    is_plain: bool  # the fault shows against the size of the whole tensor
    part: Optional[Place]  # or else the part in which it was found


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
    part: Optional[Place] = None  # the part of a result that shows the fault, if the whole does not


@dataclass
class DerivativeCheck:
    call: CallId
    name: str  # the tensor that was perturbed
    formula: OpAtFault  # its `op` is None if a whole module was checked
    exempt: bool
    found: DerivativeAnswer


# For training

OPTIMIZER_FORMS = ("fused", "foreach", "capturable")  # settings that choose the kernels, and not the formula


@dataclass
class UpdateScript:
    """What a script needs to make one weight's update again. All but the names are Python source."""

    weight: str
    slot: str  # the name of the optimizer state that is wrong; empty if the weight is
    values: str
    gradient: str
    settings: str  # the options of the weight's parameter group
    state: str


@dataclass
class UpdateReplayed:
    header: UpdateHeader
    rows: List[UpdateRow] = field(default_factory=list)
    failure: Optional[Failure] = None
    shares_state: bool = True  # false if the reference has another optimizer, with its own state
    draws: bool = False  # the reference's optimizer drew random numbers
    keeps_state_outside: bool = False  # copies of it give other updates from the same operands
    computes_in: Optional[str] = None  # a narrower dtype that the optimizer itself chooses, as Muon does
    # The wrong tensors that another right decomposition could explain, if the candidate's went unseen.
    unshared_choices: List[Key] = field(default_factory=list)
    script: Optional[UpdateScript] = None
    # The weights with a gradient of zeros on one side and none on the other. True if the candidate has zeros.
    lone_zeros: Dict[str, bool] = field(default_factory=dict)


@dataclass
class ReplayUpdate(Request[UpdateReplayed]):
    activity = "replaying the update"
    folder: str
    closeness: List[List[float]]  # (rtol, atol) pairs to test
    data_path: Optional[str]  # where to save the tensors of the first wrong update
    has_gradient: Dict[str, bool] = field(default_factory=dict)  # as in `Replayed`


@dataclass
class GoOn(Request[None]):
    """Advance to the next step, from the weights and the state that the candidate's last step left."""

    activity = "going on to the next step"
    trace: str  # the folder of the next step's trace
    # The candidate's last step. Other sides first run it again, to update their modules' plain attributes.
    follows: Optional[Recorded] = None
    is_anchored: bool = False  # whether that run is anchored to the recording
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
    keep_in: Optional[str] = None  # where to save its own weights
    jitter: Optional[Precision] = None  # for a twin: the precision whose round-off it imitates
    twin: int = 0
