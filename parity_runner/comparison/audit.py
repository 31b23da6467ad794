"""One recording judged by one reference: the replay, and the loop in which the judge asks for experiments."""

import json
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.schema import Tolerance
from ..judge.bounds import flipping_amplitude
from ..judge.combine import Judged
from ..judge.evidence import Finding, Observation, Request
from ..judge.policy import assess, closeness_pairs, matches, rule_for
from ..judge.precision import precision_of
from ..worker.formats import FORMATS
from ..worker.keys import LOSS, ROOT, CallId, Key, is_inside
from .examined import Examined
from .sides import Side, is_arbiter

_SAMPLED = ("noise", "flips", "ties", "rounded")  # done by the reference alone; the others are trials
_COPIED = ("phase", "shape", "reference_shape", "dtype", "reference_dtype", "terms", "reduction")


def module_name(call: CallId) -> str:
    """As the tables have it: the loss is code of the root's."""
    return ROOT if call.module == LOSS else call.module


@dataclass
class Audit:
    examined: Examined
    reference: Side
    folder: Path  # of the recording
    tolerance: Tolerance
    scratch: Path

    def replay(self, keep_in: Path | None = None) -> "Audit":
        setup, modules = self.examined.facts["setup"], self.examined.facts["modules"]
        self._pairs = closeness_pairs(
            self.tolerance, modules, [setup["dtype"], setup["autocast"] or setup["dtype"]]
        )
        request = {
            "folder": str(self.folder),
            "input_gradients": self.examined.facts["input_gradients"],
            "closeness": self._pairs,
        }
        self.reply: dict[str, Any] = self.reference.ask("replay", keep_in=keep_in and str(keep_in), **request)
        if not self.failure:
            self.reference.remember("replay", **request)
        self.calls = {CallId(*facts["call"]): facts for facts in self.reply["calls"]}
        for row in self.reply["rows"]:  # autograd adds gradients up outside any op of their owner's
            self.calls.get(CallId(*row["owner"]), {}).setdefault("dtypes", []).append(row["dtype"])
        variation = {Key(*found["key"]): found for found in self.examined.facts["variation"]}
        self.observations = [self._observation(row, variation) for row in self.reply["rows"]]
        _excuse_what_follows_non_finite(self.observations)
        return self

    @property
    def failure(self) -> dict[str, Any] | None:
        return self.reply["failure"]

    def _observation(self, row: dict[str, Any], variation: dict[Key, Any]) -> Observation:
        key, owner, facts = Key(*row["key"]), CallId(*row["owner"]), self.examined.facts
        call, saw_ops = self.calls.get(owner, {}), self.reply["facts"].get("saw_ops", False)
        is_unit = owner.module in self.reply["facts"].get("units", ())
        varied = variation.get(key, {})
        precision = precision_of(facts["setup"], facts["narrowed"], call, row["phase"], saw_ops)
        narrowest = call.get("narrowest")
        has_parts = is_unit and (
            owner.module == ROOT or any(is_inside(m, owner.module) for m in facts["modules"])
        )
        both_saw_ops = saw_ops and self.reference.description["can_watch_ops"]
        return Observation(
            key=key,
            owner=owner,
            precision=precision,
            statistics=row["statistics"] or {},
            problem=row["problem"] or ("dtype" if self._has_another_dtype(row) else None),
            is_opaque=has_parts,
            decisions_shared=both_saw_ops and not call.get("hides_ops"),
            hides_draws=call.get("hides_draws", False),
            cast=narrowest if narrowest and FORMATS[narrowest["dtype"]].unit > precision.unit else None,
            distinct=varied.get("distinct", 1),
            spread=varied.get("spread", {}),
            **{name: row[name] for name in _COPIED},
        )

    def _has_another_dtype(self, row: dict[str, Any]) -> bool:
        """Floating dtypes have to agree only between like set-ups, where the reference widens nothing."""
        dtypes, ours, theirs = (
            {row["dtype"], row["reference_dtype"]},
            self.examined.facts["setup"],
            self.reference.setup,
        )
        if len(dtypes) == 1 or row["phase"] == "backward":
            return False
        is_alike = (ours["dtype"], ours["autocast"]) == (theirs.dtype, theirs.autocast) and not is_arbiter(
            theirs
        )
        return dtypes <= {"int8", "int16", "int32", "int64"} or (
            is_alike and not theirs.autocast and dtypes <= set(FORMATS)
        )

    def judge(self) -> list[Judged]:
        by_call: dict[CallId, list[Observation]] = defaultdict(list)
        for observation in self.observations:
            by_call[observation.owner].append(observation)
        findings = {}
        for call, observations in by_call.items():
            findings.update(self._judge_call(call, observations))
        return [Judged(seen, findings[id(seen)], self.is_exempt(seen.owner)) for seen in self.observations]

    def is_exempt(self, call: CallId) -> bool:
        return any(matches(module_name(call), pattern) for pattern in self.tolerance.exempt)

    def _judge_call(self, call: CallId, observations: list[Observation]) -> dict[int, Finding]:
        rule = rule_for(self.tolerance, module_name(call))
        while True:
            answers = [assess(observation, rule, self._pairs) for observation in observations]
            requests = [answer for answer in answers if isinstance(answer, Request)]
            if not requests:
                return {
                    id(seen): a
                    for seen, a in zip(observations, answers, strict=True)
                    if isinstance(a, Finding)
                }
            # One run serves every tensor that waits for it.
            experiment = min((r.experiment for r in requests), key=lambda name: (name not in _SAMPLED, name))
            waiting = [
                seen for seen, a in zip(observations, answers, strict=True) if a == Request(experiment)
            ]
            waiting = [seen for seen in waiting if seen.precision == waiting[0].precision]
            if experiment not in _SAMPLED:
                waiting = [seen for seen in waiting if seen.phase == waiting[0].phase]
            results = (self._sample if experiment in _SAMPLED else self._trial)(call, experiment, waiting)
            for observation, result in zip(waiting, results, strict=True):
                observation.experiments.setdefault(experiment, []).append(result)

    def _sample(self, call: CallId, experiment: str, waiting: list[Observation]) -> list[Any]:
        if not is_arbiter(self.reference.setup):
            return [None] * len(waiting)
        if experiment == "ties":
            error = self.reference.ask("unconserved_error", folder=str(self.folder), call=call)
            return [None if error is None else {"rms": error}] * len(waiting)
        if experiment == "rounded":
            return self.reference.ask(
                "compare_with_rounded",
                folder=str(self.folder),
                call=call,
                keys=[seen.key for seen in waiting],
                dtype=waiting[0].precision.dtype,
                backward=any(seen.phase == "backward" for seen in waiting),
            )
        targets = [
            {
                "key": seen.key,
                "phase": seen.phase,
                "dtype": seen.dtype if seen.dtype in FORMATS else "float32",
                "scales": seen.statistics["scales"],
                "rms": seen.statistics["rms"],
            }
            for seen in waiting
        ]
        return self.reference.ask(
            "noise",
            folder=str(self.folder),
            call=call,
            targets=targets,
            precision=waiting[0].precision._asdict(),
            amplitude=flipping_amplitude(waiting[0]) if experiment == "flips" else None,
            seed=max(seen.tries(experiment) for seen in waiting),
        )

    def _trial(self, call: CallId, variant: str, waiting: list[Observation]) -> list[Any]:
        first, answers = waiting[0], self.examined.answers
        labels = [json.dumps([self.folder.name, variant, seen.tries(variant), seen.key]) for seen in waiting]
        trial = {
            "variant": variant,
            "seed": max(seen.tries(variant) for seen in waiting),
            "backward": first.phase == "backward",
            "terms": first.terms,
            "narrow": first.precision.is_narrow,
        }
        request = {
            "folder": str(self.folder),
            "call": call,
            "trial": trial,
            "into": str(self.scratch / "trial"),
        }
        if is_arbiter(self.reference.setup) and self.examined.ask("record_trial", **request):
            results = self.reference.ask("replay_trial", keys=[seen.key for seen in waiting], **request)
            answers.update(zip(labels, results, strict=True))
            shutil.rmtree(self.scratch / "trial")
        return [answers.get(label) for label in labels]


def _excuse_what_follows_non_finite(observations: list[Observation]) -> None:
    """Kernels differ in how they spread a NaN that they are given, and only the first one is at fault."""
    spoilt = [
        seen for seen in observations if seen.statistics.get("non_finite") or seen.statistics.get("overflow")
    ]
    for seen in spoilt[1:]:
        if seen.owner != spoilt[0].owner:
            seen.problem = "after_non_finite"
