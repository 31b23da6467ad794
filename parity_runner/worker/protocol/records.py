"""What a trace says besides its tensors. The names are those of the stored JSON, and must not change."""

from dataclasses import dataclass, field
from typing import Any, Dict, List, NamedTuple, Optional

from .batch_layout import BatchLayout
from .executions import EXECUTIONS, Execution
from .formats import nominal
from .kernel_checks import Overwrite
from .keys import ROOT, CallId, Key, Phase
from .measurements import Draws, Dropout, MaskCheck, Scatter, TensorRow, Variation
from .schema import Job, Setup
from .tokens import Continuation


def releases_differ(ours: Dict[str, Any], theirs: Dict[str, Any]) -> bool:
    """Whether two sides' environments have other releases of torch or torchvision."""
    return any(ours[name] != theirs[name] for name in {"torch", "torchvision"} & ours.keys() & theirs.keys())


@dataclass
class Failure:
    """How a pass ended early, and where the journal had it then."""

    cause: str  # raised, died or hung
    error: str
    activity: str = "starting"
    stage: Optional[str] = None  # the trace's stage that was being recorded, such as `trace.LAYERS`
    call: CallId = CallId(ROOT, 0)  # noqa: RUF009
    phase: Phase = "forward"
    node: Optional[str] = None  # the autograd node that was running
    op: Optional[str] = None
    rank: Optional[int] = None
    stands: Optional[str] = None  # where each rank was, in sentences
    op_error: Optional[str] = None  # as the op raised it, before autograd's thread could lose it

    @property
    def last_line(self) -> str:
        """The error's last line, which is usually the exception's message."""
        return self.error.splitlines()[-1]


@dataclass
class Cast:
    """The op that brought a call's narrowest dtype in."""

    dtype: str
    op: str
    source: Optional[str]


@dataclass
class CallRecord:
    """One module call of a recording. `observe/calls.py` explains the fields."""

    call: CallId
    parent: Optional[CallId] = None
    kind: Optional[str] = None
    source: Optional[str] = None  # the line that made the call
    defined_at: Optional[str] = None  # its module's `forward`, if that is not torch's
    is_leaf: Optional[bool] = None  # None if it never returned
    takes_unreadable: bool = False
    grad_enabled: bool = True
    argument_names: List[str] = field(default_factory=list)
    passed_through: List[str] = field(default_factory=list)
    fewest_channels: Optional[int] = None  # the shortest first dimension among its parameters
    largest_parameter: int = 0
    ops: List[str] = field(default_factory=list)
    dtypes: Optional[List[str]] = None
    narrowest: Optional[Cast] = None
    longest_sum: int = 1
    epsilons: List[str] = field(default_factory=list)
    hides_ops: bool = False
    hides_draws: bool = False
    changes_device: bool = False
    # Only in a step that is to be paired up: whether it drew from Python or numpy.
    draws_outside: bool = False
    tf32_phases: List[str] = field(default_factory=list)
    boundary_dtypes: List[str] = field(default_factory=list)
    autocast: Optional[str] = None
    used_autocast: Optional[str] = None
    leaves_autocast: bool = False

    @property
    def own_source(self) -> Optional[str]:
        """The line to show for a fault in its own code, where no op is known."""
        return self.defined_at or self.source


@dataclass
class RecordingHeader:
    dtype: Optional[str] = None
    device: Optional[str] = None
    units: List[str] = field(default_factory=list)  # the modules that each ran as one program
    with_constants: bool = False  # exported layers held their weights, which no trial can then vary
    unwatched: List[str] = field(default_factory=list)  # the modules that observing would upset
    saw_ops: bool = False
    # By module with quantised weights: their relative distance from the workload's.
    quantized: Dict[str, float] = field(default_factory=dict)
    graph: List[Dict[str, Any]] = field(default_factory=list)  # rows of graph.parquet
    overwritten_views: List[Key] = field(default_factory=list)
    drops_branch: bool = False  # a random mask was all zeros
    has_results: bool = False  # the step's outputs, gradients and state, as its caller gets them
    unread: Dict[str, str] = field(default_factory=dict)  # the type of each output that cannot be read
    lacks_gradient: bool = False
    failed_ops: List[Failure] = field(default_factory=list)  # ops that raised, and then ran on the CPU
    ops_on_cpu: List[str] = field(default_factory=list)  # ops that the backend itself ran on the CPU
    is_aligned: bool = False  # rewritten from another implementation's, with only paired tensors
    is_by_value: bool = False  # those were paired by value, so a call's inputs may be missing
    is_assembled: bool = False  # put together from ranks or steps of decoding, without what has no place
    gradients_sent_in: Optional[Cast] = None  # the narrowest dtype in which those ranks exchanged any
    # If it is of generation: the tokens for the reference to score, with a pass for each of these.
    continuations: List[Continuation] = field(default_factory=list)
    has_seeds: bool = False  # its backward pass began with the stored gradients of the outputs, and no loss
    most_moves: Optional[int] = None  # a limit for its replay, if it is the cut-off start of an endless pass
    complete: bool = False

    @property
    def is_partial(self) -> bool:
        """Whether it holds only the tensors that could be found by value, so that a lack means nothing."""
        return self.is_by_value or self.is_assembled


@dataclass
class WorkloadHeader:
    draws: str  # see `draw_sharing`
    batch: Any  # the batch's structure, or None if only the model's code can make it
    batch_size: Optional[int]
    notes: List[str]
    trains_rnns: bool = False
    input_gradients: List[str] = field(default_factory=list)  # the inputs that came requiring one
    dtypes: List[str] = field(default_factory=list)  # both sides': values are rounded to the narrowest
    step: int = 1
    varied: List[str] = field(default_factory=list)  # the constants that are stored with other values
    varied_alone: List[str] = field(default_factory=list)  # one-sided constants, varied on loading
    kept_wide: List[str] = field(default_factory=list)  # the weights that the candidate's dtype spares
    loss_in_float32: bool = False  # a built-in loss widens outputs of 16 bits


@dataclass
class OptimizerClass:
    module: str = ""
    name: str = ""
    source: Optional[str] = None  # the file and line of its `step`


@dataclass
class UpdateHeader:
    optimizer: OptimizerClass = field(default_factory=OptimizerClass)
    is_skipped: bool = False  # the scaled gradients overflowed
    complete: bool = False


@dataclass
class Origin:
    """The job that a trace was recorded for, to be checked against a later one."""

    job: Job
    model_label: str
    model_digest: Optional[str]


@dataclass
class Size:
    """The size of a model and its step, in float elements."""

    weights: int = 0
    trained: int = 0
    paged: int = 0  # the weights that a reference can leave in the trace
    largest: int = 0  # the size of the largest parameter
    # Only a rehearsal finds the rest.
    built_bytes: int = 0
    activations: int = 0  # the outputs of all its modules
    saved: int = 0  # the activations that the backward pass needs
    batch_size: Optional[int] = None


@dataclass
class BuiltWeight:
    """A parameter or buffer, before anything of ours has touched it."""

    kind: str  # parameter, statistic or buffer
    dtype: str
    shape: List[int]
    is_saved: bool  # in the state dict
    is_trained: bool
    is_drawn: Optional[bool]  # see `models/drawn.py`. None if its release cannot tell.
    constant: Optional[float]  # the one value of all its elements, or None if they differ
    digest: str
    rounded_digest: str  # of its values after rounding to the job's dtype
    unordered_digest: str
    total: float
    sample: List[float]
    transposed_sample: List[float]


@dataclass
class BuiltWeights:
    dtypes: List[str]  # both sides' dtypes, for `rounded_digest`
    tensors: Dict[str, BuiltWeight] = field(default_factory=dict)
    variable: List[str] = field(default_factory=list)  # the constants that may be given other values
    attributes: List[str] = field(default_factory=list)  # plain tensors, which no optimizer would find


@dataclass
class Description:
    """A side, once it has found its device and built its model."""

    setup: Setup
    environment: Dict[str, Any]  # flat, for the report
    narrowed: Dict[str, float]  # the op families that could use TF32 as the job began
    can_watch_ops: bool
    notes: List[str]
    recipe: Optional[str]  # Python source that builds the model
    modules: List[str]
    state: List[str] = field(default_factory=list)  # its parameters and buffers
    trained: List[str] = field(default_factory=list)  # those that require a gradient
    # By weight that is not cast to the side's dtype: all under as_built, else those that its library spares.
    built_dtypes: Dict[str, str] = field(default_factory=dict)
    self_compiled: List[str] = field(default_factory=list)  # the modules that the model itself compiles
    size: Size = field(default_factory=Size)
    weights: Optional[BuiltWeights] = None  # if they were asked for
    argument_names: List[str] = field(default_factory=list)  # of its forward; `**` if it takes any keyword
    has_parallelize: bool = False  # its model file says how to spread it over ranks
    lacks_loss: bool = False  # it has none of its own, so its outputs are projected

    @property
    def dtype(self) -> str:
        return nominal(self.setup.dtype, self.built_dtypes.values())

    @property
    def execution(self) -> Execution:
        return EXECUTIONS[self.setup.execution]

    @property
    def is_arbiter(self) -> bool:
        """Whether it computes so exactly that it can stand for the truth."""
        return self.setup.dtype == "float64" and self.execution.sees_ops

    @property
    def takes_experiments(self) -> bool:
        """Whether it has digits enough to show a jitter apart from its own round-off."""
        return self.setup.dtype in ("float64", "float32") and self.execution.sees_ops


@dataclass
class Unmatched:
    """A parameter or buffer that only this side has (`here`), or only the workload."""

    name: str
    here: bool
    is_parameter: bool


@dataclass
class Loaded:
    """A side, once it has taken the workload's weights and batch."""

    unmatched: List[Unmatched]
    dropouts_off: int
    batch_size: Optional[int]
    workload_notes: List[str]
    trains_rnns: bool = False
    refuses_train: bool = False
    varied: List[str] = field(default_factory=list)  # as in the workload's header
    batch_layout: Optional[BatchLayout] = None  # if any side runs in micro-batches


class Recomputed(NamedTuple):
    """An op that gave another result when the backward pass ran it again."""

    recomputer: CallId
    op: str
    is_draw: bool


class Distinct(NamedTuple):
    key: Key
    values: int


@dataclass
class Runs:
    """What the candidate's passes showed."""

    input_gradients: bool  # whether the recorded passes took the gradient of every float input
    recordings: List[str] = field(default_factory=list)
    failures: Dict[str, Failure] = field(default_factory=dict)  # by stage
    runs: int = 0  # how many runs count as repeats
    distinct: List[Distinct] = field(default_factory=list)  # the results that varied among those
    variation: List[Variation] = field(default_factory=list)
    strays: Optional[List[TensorRow]] = None  # None if the other runs were not held against the recorded one
    masks: Optional[MaskCheck] = None
    recomputed: Optional[Recomputed] = None
    dropouts: Optional[List[Dropout]] = None  # the model's dropout, if it was switched off
    draws: Optional[Draws] = None  # listed if the reference may draw otherwise
    scatter: Optional[Scatter] = None  # only if dropout's strength differs after conversion
    stages: List[str] = field(default_factory=list)  # the stages that were begun
    overwrites: List[Overwrite] = field(default_factory=list)
    warnings: List[str] = field(default_factory=list)
    unconverted: List[str] = field(default_factory=list)  # the layers that ran eagerly, for want of a program
    unwatched: List[str] = field(default_factory=list)  # as in `RecordingHeader`
    declined: List[str] = field(default_factory=list)  # the units whose programs ran only torch's own ops
    adaptations: List[str] = field(default_factory=list)  # what was changed to make the model run
    left_out: List[str] = field(default_factory=list)  # notes on what the trace's release did not record
    loss: Optional[float] = None  # from the run that the next step continues
    is_finished: bool = False  # that run and its update ended, and what they left is stored


class TraceSummary(NamedTuple):
    """capture.json, in which the fields of the four parts lie side by side."""

    origin: Origin
    side: Description
    loaded: Loaded
    runs: Runs
