"""The words in which a job is refused for want of room."""

import pytest

from parity_runner.sides.room import Room, refuse_what_cannot_finish
from parity_runner.worker.protocol.errors import SetupError
from parity_runner.worker.protocol.records import Size
from parity_runner.worker.protocol.schema import Job


@pytest.mark.parametrize(("free", "words"), [(0, "0 B"), (4096, "4.1 kB"), (12e6, "12.0 MB")])
def test_a_nearly_full_disk_is_not_rounded_to_nothing(free, words):
    with pytest.raises(SetupError, match=f"40.0 MB of disk for its trace, where {words} is free"):
        refuse_what_cannot_finish(Job(), Size(weights=10_000_000), Room(1e12, free))
