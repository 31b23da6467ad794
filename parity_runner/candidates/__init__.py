"""The kinds of candidate, the side under test. Each has a file here, and no other code tells them apart."""

import contextlib
from pathlib import Path

from ..worker.protocol.schema import Job
from .candidate import Candidate
from .foreign import Foreign
from .generating import Generating
from .live import Live
from .ranks import Ranks
from .saved import Saved
from .saving import Saving
from .watched_ranks import WatchedRanks

# A job gets the first kind whose `takes` accepts it.
KINDS: tuple[type[Candidate], ...] = (Foreign, WatchedRanks, Ranks, Generating, Saved, Saving, Live)


def candidate_for(job: Job, scratch: Path, cleanup: contextlib.ExitStack) -> Candidate:
    return next(kind for kind in KINDS if kind.takes(job)).opened(job, scratch, cleanup)
