"""Reading a trace of an older format as one of today's. No other code knows that there are older ones."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .formats import obeys_tf32_switch

_FORMAT_1 = (
    "This trace has format 1, which lacks arrays and numbers among the outputs, each final `.grad`, "
    "the state that the step leaves, and the repeats' values. None of that was compared."
)


def migrate_summary(fields: dict[str, Any], workload_index: Path) -> None:
    """Format 1 does not list the candidate's weights, but it lists how they differ from the workload's."""
    if "state" in fields:
        return
    lines = map(json.loads, workload_index.read_text().splitlines())
    stored = [line["tensor"][3] for line in lines if "is_parameter" in line]
    lone = {each["name"]: each["here"] for each in fields["unmatched"]}
    fields["state"] = [name for name in dict.fromkeys([*stored, *lone]) if lone.get(name, True)]
    fields["left_out"] = [_FORMAT_1]


def migrate_calls(calls: list[dict[str, Any]], header: dict[str, Any], summary: Path) -> None:
    finished = [call for call in calls if "ops" in call]
    for call in finished:  # before format 3, a move to another device looks like any cast
        call.setdefault("changes_device", "_to_copy" in call["ops"])
    # Format 1 has TF32's switches only for the whole job, so each call that obeys one is taken to use it.
    unmarked = [call for call in finished if "tf32_phases" not in call]
    for family in json.loads(summary.read_text())["narrowed"] if unmarked else ():
        for call in unmarked:
            if not header.get("saw_ops") or any(obeys_tf32_switch(op, family) for op in call["ops"]):
                call["tf32_phases"] = ["forward"]
