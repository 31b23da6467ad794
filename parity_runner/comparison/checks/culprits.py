"""From faulty tensors to what a bug report needs: the op, the source line, the pattern and a script."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...judge.combine import Judged
from ...reproduce import write_reproducer
from ...verdicts import VERDICTS
from ...worker.protocol.keys import LOSS, ROOT, CallId
from .replay import Replay, module_name

# Each costs a few runs of one module. A broken kernel makes one culprit, however many layers use it.
_MOST_EXAMINED = 12


class Culprits:
    def __init__(self, output_dir: Path | None) -> None:
        """With no `output_dir`, no reproducers are written."""
        self._output_dir = output_dir
        self.rows: list[dict[str, Any]] = []

    def add_faults(self, audit: Replay, judged: Sequence[Judged]) -> None:
        """One row for each op or kind of layer that fails in one way, the worst and earliest first."""
        groups: dict[tuple[Any, ...], list[Judged]] = {}
        faulty_calls = set()
        for item in sorted(judged, key=lambda item: VERDICTS.index(item.finding.verdict)):
            seen = item.observation
            # A call's backward pass reads what its forward pass made, so it is no independent culprit.
            if (
                item.is_fault or item.finding.verdict == "nondeterministic"
            ) and seen.owner not in faulty_calls:
                faulty_calls.add(seen.owner)
                kind = audit.calls.get(seen.owner, {}).get("kind")
                groups.setdefault((kind, seen.phase, item.finding.verdict, item.finding.cause), []).append(
                    item
                )
        for items in groups.values():
            self._add_group(audit, items)

    def _add_group(self, audit: Replay, items: list[Judged]) -> None:
        first, modules = items[0], [module_name(item.observation.owner) for item in items]
        seen, finding, call = first.observation, first.finding, audit.calls.get(first.observation.owner, {})
        row = {
            "verdict": finding.verdict,
            "cause": finding.cause,
            "modules": list(dict.fromkeys(modules)),
            "module_type": call.get("kind"),
            "phase": seen.phase,
            "source": call.get("source"),
            "error": finding.error,
            "allowance": finding.allowance,
        }
        if first.role == "derivative":
            row.update(
                first.known, pattern=finding.detail, reproducer=self._derivative_reproducer(audit, first)
            )
        elif first.role == "masks" or first.run:  # no call can be made again to show it
            row["pattern"] = finding.detail
        elif seen.is_result:
            row["pattern"] = self._pattern(audit, first, CallId(ROOT, 0))
        elif len(self.rows) < _MOST_EXAMINED:
            row.update(self._examine(audit, first))
        first.known = row
        same_op = [
            r
            for r in self.rows
            if row.get("op") and all(r.get(n) == row[n] for n in ("op", "verdict", "phase"))
        ]
        if same_op:
            same_op[0]["modules"] += [
                module for module in row["modules"] if module not in same_op[0]["modules"]
            ]
        else:
            self.rows.append(row)

    def _examine(self, audit: Replay, item: Judged) -> dict[str, Any]:
        seen, finding = item.observation, item.finding
        place = {"folder": str(audit.folder), "call": seen.owner}
        label = json.dumps([audit.folder.name, "op", seen.owner, seen.phase])
        path = self._specimen_path(seen.owner)
        found: dict[str, Any]
        if seen.cast and finding.cause == "narrowing":
            found = {
                "op": seen.cast["op"],
                "arguments": f"in {seen.cast['dtype']}",
                "source": seen.cast["source"],
            }
        elif finding.cause == "overflow" and seen.results("rounded"):
            found = dict(seen.results("rounded")[0]["overflowed_in"])
        else:
            request = {"phase": seen.phase, "unit": seen.precision.unit, "terms": seen.terms}
            found = audit.examined.ask("blame_op", specimen_path=path and str(path), **place, **request)
            found = dict(audit.examined.answers.get(label, {}) if found is None else found)
        specimen = found.pop("specimen", None)
        audit.examined.answers[label] = dict(found)
        found = {name: value for name, value in found.items() if value}
        if not item.is_fault:
            return found
        found["pattern"] = self._pattern(audit, item, seen.owner)
        floor = 2 * seen.precision.unit if seen.precision.is_narrow else 32 * seen.precision.unit
        return {**found, "reproducer": self._reproducer(audit, seen.owner, seen.phase, floor, specimen)}

    def _pattern(self, audit: Replay, item: Judged, scope: CallId) -> str | None:
        seen, finding = item.observation, item.finding
        if finding.verdict != "mismatch" or seen.problem or finding.cause == "signed_zero":
            return finding.detail
        threshold = max(4 * seen.precision.unit, min(seen.statistics.get("peak", 0.0) / 8, 1e-3))
        request = {
            "key": seen.key,
            "backward": seen.phase == "backward" or seen.is_result,
            "threshold": threshold,
        }
        return (
            audit.reference.ask("pattern", folder=str(audit.folder), call=scope, **request) or finding.detail
        )

    def add_crash(self, audit: Replay | None, failure: dict[str, Any]) -> dict[str, Any]:
        call = CallId(*failure["call"])
        facts = audit.calls.get(call, {}) if audit else {}
        missing_op = re.search(r"(?:Could not run|The operator) '([\w:]+)", failure["error"])
        op = missing_op[1].replace("::", ".") if missing_op else failure.get("op") or failure.get("node")
        row = {
            "verdict": "crash",
            "cause": "unsupported_op" if missing_op else failure["cause"],
            "modules": [module_name(call)],
            "module_type": facts.get("kind"),
            "phase": failure["phase"],
            "op": op,
            "source": facts.get("source"),
        }
        if audit and audit.reference.is_usable:
            row["reproducer"] = self._reproducer(audit, call, failure["phase"], None, None)
        self.rows.insert(0, row)
        return row

    def _specimen_path(self, call: CallId) -> Path | None:
        if self._output_dir is None:
            return None
        name = re.sub(r"\W+", "_", module_name(call), flags=re.ASCII) or "model"
        return self._output_dir / "reproducers" / f"culprit{len(self.rows) + 1}_{name[-80:]}.npz"

    def _derivative_reproducer(self, audit: Replay, item: Judged) -> str | None:
        if item.finding.cause == "wrong_formula":
            differences = {
                "steps": [1e-2, 1e-3, 1e-4, 1e-5, 1e-6],
                "allowed": min((item.finding.error or 0) / 4, 0.03),
            }
        elif audit.examined.facts["setup"]["dtype"] == "float64":  # too short a step for float32 to notice
            differences = {"steps": [1e-8, 1e-9], "allowed": 1e-3}
        else:
            return None
        return self._reproducer(audit, item.observation.owner, "backward", None, None, differences)

    def _reproducer(
        self,
        audit: Replay,
        call: CallId,
        phase: str,
        floor: float | None,
        specimen: dict[str, Any] | None,
        differences: dict[str, Any] | None = None,
    ) -> str | None:
        """`specimen` is a single op's, if one is at fault. `differences` asks for finite differences."""
        path = self._specimen_path(call)
        # The derivative check ran on the reference, and its script does too.
        facts = {**audit.examined.facts, **(audit.reference.description if differences else {})}
        if path is None or self._output_dir is None:
            return None
        if specimen is None and facts["recipe"] and call.module != LOSS:
            request = {"phase": phase, "dtype": facts["setup"]["dtype"], "floor": floor, "path": str(path)}
            specimen = audit.reference.ask("module_specimen", folder=str(audit.folder), call=call, **request)
        if specimen is None or (differences and not specimen["seeds"]):
            return None
        if differences:
            specimen["differences"] = differences
        return str(write_reproducer(path, specimen, call.module, phase, facts).relative_to(self._output_dir))
