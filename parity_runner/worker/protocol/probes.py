"""Questions that a side answers by running its model, and that change nothing. See `worker/probes.py`."""

from dataclasses import dataclass, field
from typing import Any, Dict, Generic, List, Optional, Sequence

from .codec import decoded
from .kernel_checks import NanSource
from .keys import ROOT, CallId, Key
from .measurements import Draws, Dropout, InheritedError
from .messages import DerivativeCheck, Recorded, Reply, Request
from .tokens import LayerShare

_PROBES: Dict[str, "Probe[Any]"] = {}


@dataclass
class RunProbe(Request[Reply]):
    activity: str  # type: ignore[misc]
    recording: Recorded  # the candidate's, unless the probe says otherwise
    call: CallId
    keys: List[Key] = field(default_factory=list)

    def reply_from(self, parsed: Any) -> Reply:
        return decoded(_PROBES[self.activity].__orig_class__.__args__[0], parsed)  # type: ignore[attr-defined]


class Probe(Generic[Reply]):
    """A question about a recording. If its reply is Optional, None means that the model raised."""

    def __init__(self, activity: str) -> None:
        self.activity = activity
        _PROBES[activity] = self

    def of(
        self, recording: Recorded, call: Optional[CallId] = None, keys: Sequence[Key] = ()
    ) -> RunProbe[Reply]:
        return RunProbe(self.activity, recording, call or CallId(ROOT, 0), list(keys))


# Probes of the candidate

VARIES_WHEN_STRICT = Probe[Optional[bool]]("repeating under strict determinism")
CALLS_WITH_USUAL_KERNELS = Probe[List[CallId]]("running without deterministic algorithms")
OVERFLOWS = Probe[List[CallId]]("looking for all overflows")  # on a recording of the reference's own step
OWN_DROPOUTS = Probe[Optional[List[Dropout]]]("listing its dropout")

# Probes of a reference

DROPOUTS = Probe[Optional[List[Dropout]]]("listing its dropout, as a reference")
DRAWS = Probe[Optional[Draws]]("listing its random draws")
NAN_SOURCE = Probe[NanSource]("finding where the NaNs come from")
# The parameters that get a gradient when the inputs require one only as the user set them up.
OWN_GRADIENTS = Probe[Optional[List[str]]]("running with the user's own input gradients")
EFFECTS = Probe[Optional[List[float]]]("measuring how much a tensor matters")  # on the outputs, by key
INHERITED_ERRORS = Probe[Optional[List[InheritedError]]]("following round-off from layer to layer")
SHARES = Probe[Optional[List[LayerShare]]]("ranking the layers by their effect on the log-probs")
OTHER_CHOICES = Probe[Optional[List[Key]]]("trying other decompositions")  # the keys that those could explain
DERIVATIVES = Probe[List[DerivativeCheck]]("checking derivatives")  # those that the job asks for
DERIVATIVES_OF_CALL = Probe[Optional[List[DerivativeCheck]]]("checking one call's derivatives")
