"""A second look at branches that stochastic depth dropped, where no gradient arrived to show a fault."""

from collections.abc import Iterator

from ...worker.protocol.messages import Recorded
from ..findings import Findings
from ..step import Step


def check_dropped_branches(step: Step) -> Iterator[Findings]:
    """Record the step again with every branch kept, and judge the unseen gradients from that."""
    blind = {i.key: i for i in step.judged if i.finding.is_blind and i.role is None and i.phase == "backward"}
    if not (blind and step.layers.header.drops_branch):
        return
    recording = step.layers.record_again([], keeps_branches=True)
    again = step.layers.of(recording) if isinstance(recording, Recorded) else None
    if again and not again.failure:
        judged = again.judged_where(lambda seen: seen.key in blind)
        yield Findings(
            revised={blind[item.key]: item for item in judged if item.place == blind[item.key].place},
            notes=["Random masks dropped whole branches, so a second step checked those."],
            shown_in=again,
        )
