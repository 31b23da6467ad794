"""A second look at branches that stochastic depth dropped, where no gradient arrived to show a fault."""

from dataclasses import replace

from ...judge.combine import Judged
from .replay import Replay


def judge_dropped_branches(layers: Replay, judged: list[Judged]) -> tuple[Replay, list[Judged]] | None:
    """Record the step again with every branch kept. Its findings replace the blind ones in `judged`.

    Returns that audit and those findings, or None if there was nothing to gain.
    """
    blind = {
        item.observation.key: position
        for position, item in enumerate(judged)
        if item.finding.is_blind and item.role is None and item.observation.phase == "backward"
    }
    if not blind or not layers.reply["facts"].get("drops_branch"):
        return None
    folder = layers.scratch / "branches"
    failure = layers.examined.record(folder, [], keeps_branches=True)
    if failure or not layers.examined.is_live:
        return None
    audit = replace(layers, folder=folder).replay()
    if audit.failure:
        return None
    audit.observations = [seen for seen in audit.observations if seen.key in blind]
    found = audit.judge()
    for item in found:
        judged[blind[item.observation.key]] = item
    return audit, found
