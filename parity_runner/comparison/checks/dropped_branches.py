"""A second look at branches that stochastic depth dropped, where no gradient arrived to show a fault."""

from collections.abc import Sequence

from ...judge.combine import Judged
from .findings import Findings
from .inquiry import judge
from .replay import Replay


def check_dropped_branches(layers: Replay, earlier: Sequence[Judged]) -> Findings:
    """Record the step again with every branch kept. The findings are to replace the earlier, blind ones."""
    blind = {i.key for i in earlier if i.finding.is_blind and i.role is None and i.phase == "backward"}
    if not blind or not layers.header.drops_branch:
        return Findings()
    into = layers.recording._replace(folder=str(layers.scratch / "branches"))
    if layers.recorded.record_step(into, [], keeps_branches=True) or not layers.recorded.is_live:
        return Findings()
    replay = layers.of(into)
    if replay.failure:
        return Findings()
    judged = judge(replay, [seen for seen in replay.observations if seen.key in blind])
    return Findings(
        judged, ["Random masks dropped whole branches, so a second step checked those."], replay=replay
    )
