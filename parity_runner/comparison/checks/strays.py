"""Judging the results of unobserved runs that are not the recorded run's.

That run has been judged, so a stray result passes if round-off could move it as far from there.
"""

from dataclasses import dataclass
from typing import Any

from ...judge.bounds import NEAR_TIE, flipping_amplitude
from ...judge.combine import Judged
from ...judge.evidence import Observation
from ...judge.policy import Rule
from ...worker.protocol.keys import CallId, Key
from ..sides.sides import is_arbiter
from .replay import Replay, noise_targets

_COPIED = ("phase", "problem", "statistics", "shape", "reference_shape", "dtype", "reference_dtype")
_MORE_FLIPS = 5  # times as many as one sample has


def judge_strays(layers: Replay, judged: list[Judged]) -> list[Judged]:
    rows = layers.examined.facts.get("strays") or []
    audit = _StrayReplay(layers.examined, layers.reference, layers.folder, layers.tolerance, layers.scratch)
    audit.observations = [
        Observation(
            key=Key(*row["key"]),
            owner=CallId(*row["owner"]),
            precision=layers.coarsest_precision,
            is_opaque=True,
            decisions_shared=False,
            **{name: row[name] for name in _COPIED},
        )
        for row in rows
    ]
    found = audit.judge()
    has_exempt_race = any(item.exempt and item.finding.cause == "race" for item in judged)
    for item, row in zip(found, rows, strict=True):
        item.role, item.run, item.exempt = "end_to_end", row["run"], item.exempt or has_exempt_race
    return found


@dataclass
class _StrayReplay(Replay):
    pairs = ()

    def _rule_for(self, call: CallId) -> Rule:
        """Fixed tolerances are for the two sides' differences, and only `bitwise` forbids a run to vary."""
        rule = super()._rule_for(call)
        return rule if rule.policy == "bitwise" else rule._replace(policy="calibrated")

    def _sample(self, call: CallId, experiment: str, waiting: list[Observation]) -> list[Any]:
        if experiment not in ("noise", "flips", "near_ties") or not is_arbiter(self.reference.setup):
            return [None] * len(waiting)
        flipping = flipping_amplitude(waiting[0])
        samples = self.reference.ask(
            "whole_noise",
            folder=str(self.folder),
            input_gradients=self.examined.facts["input_gradients"],
            targets=noise_targets(waiting),
            precision=waiting[0].precision._asdict(),
            amplitude={"flips": flipping, "near_ties": flipping * NEAR_TIE}.get(experiment),
            seed=max(seen.tries(experiment) for seen in waiting),
            same_forward=all(seen.phase == "backward" for seen in self.observations),
        )
        if experiment != "near_ties":
            return samples
        return [
            sample and {"unexplained": max(0, seen.statistics["differing"] - _MORE_FLIPS * sample["flipped"])}
            for seen, sample in zip(waiting, samples, strict=True)
        ]
