"""One recording judged by one reference: the replay, and the loop in which the judge asks for experiments."""

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.schema import Tolerance
from ...judge.bounds import NEAR_TIE, flipping_amplitude
from ...judge.combine import Judged
from ...judge.evidence import Finding, Observation, Request
from ...judge.policy import Rule, assess, closeness_pairs, matches, rule_for
from ...judge.precision import Precision, precision_of
from ...worker.protocol.formats import FORMATS
from ...worker.protocol.keys import LOSS, ROOT, STEP, CallId, Key, is_inside
from ..sides.recorded_side import RecordedSide
from ..sides.sides import Side, is_arbiter

# These are done by the reference alone. The others are trials.
_SAMPLED = ("noise", "flips", "ties", "near_ties", "rounded")
_COPIED = ("phase", "shape", "reference_shape", "dtype", "reference_dtype", "terms", "reduction")


def module_name(call: CallId) -> str:
    """As the tables have it: the loss is code of the root's."""
    return ROOT if call.module == LOSS else call.module


def _scope_of(key: Key, owner: CallId) -> CallId:
    """The call that experiments on a tensor make again. Only the whole model gives a step's results."""
    return CallId(ROOT, 0) if key.module == STEP else owner


@dataclass
class Replay:
    examined: RecordedSide
    reference: Side
    folder: Path  # of the recording
    tolerance: Tolerance
    scratch: Path

    def replay(self, keep_in: Path | None = None) -> "Replay":
        setup, modules = self.examined.facts["setup"], self.examined.facts["modules"]
        self.pairs: Sequence[tuple[float, float]] = closeness_pairs(
            self.tolerance, modules, [setup["dtype"], setup["autocast"] or setup["dtype"]]
        )
        request = {
            "folder": str(self.folder),
            "input_gradients": self.examined.facts["input_gradients"],
            "bitwise": any(self._rule_for(CallId(module, 0)).policy == "bitwise" for module in modules),
            "closeness": self.pairs,
        }
        self.reply: dict[str, Any] = self.reference.ask("replay", keep_in=keep_in and str(keep_in), **request)
        if not self.failure:
            self.reference.remember("replay", **request)
        self.calls = {CallId(*facts["call"]): facts for facts in self.reply["calls"]}
        for row in self.reply["rows"]:  # autograd adds gradients up outside any op of their owner's
            if row["key"][0] != STEP:
                self.calls.get(CallId(*row["owner"]), {}).setdefault("dtypes", []).append(row["dtype"])
        precisions = [self._precision_of(call, "backward") for call in self.calls.values()]
        self.coarsest_precision = max(precisions, key=lambda p: p.unit, default=Precision.of(setup["dtype"]))
        variation = {Key(*found["key"]): found for found in self.examined.facts["variation"]}
        self.observations = [self._observation(row, variation) for row in self.reply["rows"]]
        return self

    @property
    def failure(self) -> dict[str, Any] | None:
        return self.reply["failure"]

    def _precision_of(self, call: dict[str, Any], phase: str) -> Precision:
        facts, saw_ops = self.examined.facts, self.reply["facts"].get("saw_ops", False)
        return precision_of(facts["setup"], facts["narrowed"], call, phase, saw_ops)

    def _observation(self, row: dict[str, Any], variation: dict[Key, Any]) -> Observation:
        key, owner, facts = Key(*row["key"]), CallId(*row["owner"]), self.examined.facts
        varied, scope = variation.get(key, {}), _scope_of(key, owner)
        if key.module == STEP:  # any call may have made it, but a gradient has been judged up to its hooks
            call = {"hides_ops": True}
            precision = (
                self.coarsest_precision
                if row["phase"] == "forward"
                else Precision.of(facts["setup"]["dtype"])
            )
        else:
            call = self.calls.get(owner, {})
            precision = self._precision_of(call, row["phase"])
        narrowest: Any = call.get("narrowest")
        has_parts = scope.module in self.reply["facts"].get("units", ()) and (
            scope.module == ROOT or any(is_inside(m, scope.module) for m in facts["modules"])
        )
        both_saw_ops = (
            self.reply["facts"].get("saw_ops", False) and self.reference.description["can_watch_ops"]
        )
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
        if len(dtypes) == 1 or row["phase"] == "backward" or row["key"][2] == "parameter":
            return False
        is_alike = (ours["dtype"], ours["autocast"]) == (theirs.dtype, theirs.autocast) and not is_arbiter(
            theirs
        )
        return dtypes <= {"int8", "int16", "int32", "int64"} or (
            is_alike and not theirs.autocast and dtypes <= set(FORMATS)
        )

    def judge(self) -> list[Judged]:
        groups: dict[tuple[CallId, bool], list[Observation]] = defaultdict(list)
        for seen in self.observations:
            groups[_scope_of(seen.key, seen.owner), seen.is_result].append(seen)
        findings = {}
        for (call, _), observations in groups.items():
            findings.update(self._judge_call(call, observations))
        return [Judged(seen, findings[id(seen)], self.is_exempt(seen.owner)) for seen in self.observations]

    def is_exempt(self, call: CallId) -> bool:
        return any(matches(module_name(call), pattern) for pattern in self.tolerance.exempt)

    def _rule_for(self, call: CallId) -> Rule:
        return rule_for(self.tolerance, module_name(call))

    def _judge_call(self, call: CallId, observations: list[Observation]) -> dict[int, Finding]:
        while True:
            answers = [assess(seen, self._rule_for(seen.owner), self.pairs) for seen in observations]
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
        if experiment == "near_ties":
            return self.reference.ask(
                "near_ties",
                folder=str(self.folder),
                call=call,
                keys=[seen.key for seen in waiting],
                precision=waiting[0].precision._asdict(),
                amplitude=flipping_amplitude(waiting[0]) * NEAR_TIE,
            )
        return self.reference.ask(
            "noise",
            folder=str(self.folder),
            call=call,
            targets=noise_targets(waiting),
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


def noise_targets(waiting: list[Observation]) -> list[dict[str, Any]]:
    return [
        {
            "key": seen.key,
            "phase": seen.phase,
            "dtype": seen.dtype if seen.dtype in FORMATS else "float32",
            "scales": seen.statistics.get("scales"),
            "rms": seen.statistics.get("rms"),
        }
        for seen in waiting
    ]
