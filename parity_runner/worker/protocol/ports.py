"""Requests about a port: running one that is not a torch model, and pairing any port's tensors by value.

*Ours* is the side that answers the request, and *theirs* the one whose values it is given.
"""

from dataclasses import dataclass, field
from typing import Any, Dict, List, NamedTuple, Optional

from .keys import ROOT, CallId, Key
from .messages import Recorded, Request
from .records import Failure
from .schema import Job

FOREIGN_SOURCES = ("arrays", "onnx", "jax")  # the values of `model` that are no torch model
PADDING_MASK = "attention_mask"  # other masks have no fixed meaning: in some, true marks the padding


def value_key(name: str) -> Key:
    """The key of a value that has a name, and no call that made it."""
    return Key(name, 0, "output", "")


def seed_key(output: str) -> Key:
    """The key of the gradient that the backward pass gives this output of the model."""
    return Key(ROOT, 0, "seed", output)


@dataclass
class PortRun:
    environment: Dict[str, Any]
    dtype: Optional[str] = None  # that most of its weights have
    failure: Optional[Failure] = None
    notes: List[str] = field(default_factory=list)


@dataclass
class RunPort(Request[PortRun]):
    """Store each value of `job.model`, which is no torch model, for the batch in the workload."""

    activity = "running the port"
    job: Job
    workload: str
    argument_names: List[str]  # of the reference's forward
    values: str  # the folder for all values, weights and gradients
    as_it_is: str  # the folder for the outputs of the untouched program, if they have other bits


@dataclass
class SaveBatch(Request[List[str]]):
    """Have a new worker write the job's batch to an .npz file. The reply describes each array."""

    activity = "saving the batch"
    job: Job
    path: str


@dataclass
class PairRow:
    """One pair, or one tensor that has none."""

    kind: str  # weight, tensor or output
    ours: Optional[str]
    theirs: Optional[str]
    view: Optional[str] = None  # how their values lie, compared with ours
    distance: Optional[float] = None
    key: Optional[Key] = None  # of our tensor
    charged_to: Optional[CallId] = None  # the smallest call that holds all our work since the pairs before


class Break(NamedTuple):
    """The first of our tensors that should pair and does not, or in whose place they use another."""

    key: Key
    charged_to: CallId
    before: Key  # the pair, or the output, that is off because of it
    is_no_end: bool  # they have arrays for the layers behind it, so a dump was not just cut short there
    right_call: Optional[CallId] = None  # which takes the tensor, and gives their result from their array:
    given: Optional[str] = None


@dataclass
class PairedByValue:
    failure: Optional[Failure] = None
    rows: List[PairRow] = field(default_factory=list)
    dtype: str = "float64"  # that they compute in, as far as their values show
    has_pairs: bool = False  # whether any tensor shows that the two sides are the same model
    lacking: Dict[str, CallId] = field(default_factory=dict)  # our outputs with no partner, and their makers
    needed: List[str] = field(default_factory=list)  # those of them that a port may not leave out
    unchecked_outputs: List[str] = field(default_factory=list)  # theirs
    unchecked_gradients: List[str] = field(default_factory=list)
    first_break: Optional[Break] = None
    gradients_part_in: Optional[CallId] = None


@dataclass
class PairByValue(Request[PairedByValue]):
    """Find our tensors among their values, and write those under our keys, for us to replay."""

    activity = "pairing its tensors by value"
    follows: Recorded  # the recording to take epsilons and random draws from
    values: str
    weights: str  # the recording with their weights and gradients
    dtype: str  # that they were asked to compute in
    folder: str  # for our own recording
    into: str
    as_it_is: Optional[str] = None  # as in `RunPort`
    whole: Optional[str] = None  # where to write those outputs alone, under our keys
    plain: Optional[str] = None  # where to write their results, for the end-to-end figures


@dataclass
class FindOutputs(Request[List[PairRow]]):
    """Find the candidate's outputs among ours. If other names or views are needed, store those."""

    activity = "pairing its outputs with the candidate's"
    recording: Recorded
    into: str


@dataclass
class TakeOutputs(Request[None]):
    """From now on, give the outputs as `FindOutputs` stored in that folder."""

    activity = "taking the candidate's names for its outputs"
    folder: str
