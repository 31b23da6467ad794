"""Requests about a model that decodes with its own generate(), and what a plain pass finds in its tensors."""

from dataclasses import dataclass, field
from typing import List, NamedTuple, Optional

from .keys import CallId, Key
from .messages import Request
from .records import CallRecord, Failure, Runs

DECODED, WIDENED = "decoded", "widened"  # in a trace: the steps of decoding, and the same in float64


@dataclass
class DecodedHeader:
    chosen: List[List[int]] = field(default_factory=list)  # by row and step, with the padding after an end
    has_draws: bool = False  # inside the model, where no plain pass could share them
    recomputes: bool = False  # each step works out the earlier positions again, for want of a cache
    is_unquantized: bool = False  # we left out its rounding to integers


class Spot(NamedTuple):
    """Each is counted from 1. A position in the prompt counts as the first token, which it is scored for."""

    prompt: int
    token: int


class SpotOf(NamedTuple):
    key: Key
    spot: Spot


@dataclass
class Slip:
    """The tensor at which decoding parts from a plain pass."""

    key: Key
    owner: CallId
    calls: List[CallRecord]  # of those two, which the trace may lack
    error: float
    spot: Spot  # where the scores first go wrong
    integers: List[int]  # its first wrong value and the plain pass's, if it holds integers
    needs_padding: bool  # some prompts are right, and only padded ones are wrong
    is_padded_on_the_right: bool


@dataclass
class InFloat64:
    agreeing: List[Key]  # the tensors that mean the same in decoding and in a plain pass
    slip: Optional[Slip]


@dataclass
class Stitched:
    failure: Optional[Failure] = None  # the reference's
    spots: List[SpotOf] = field(default_factory=list)  # where each tensor's error begins
    in_float64: Optional[InFloat64] = None


@dataclass
class Decode(Request[Runs]):
    activity = "generating"
    trace: str


@dataclass
class DecodeWidened(Request[bool]):
    """Feed the candidate's tokens to generate() in float64. Returns whether that gave more digits."""

    activity = "generating in float64"
    trace: str


@dataclass
class SurveyWidened(Request[Optional[InFloat64]]):
    """Returns None where float64 says nothing of the candidate."""

    activity = "holding the decoding in float64 against a plain pass"
    trace: str
    excused: List[str]  # modules whose tensors count as agreeing


@dataclass
class Stitch(Request[Stitched]):
    """Write the candidate's trace, as if it had made one plain pass for each prompt."""

    activity = "putting the steps of decoding together"
    trace: str
    agreeing: Optional[List[Key]]  # as in `InFloat64`
    with_scores: bool
