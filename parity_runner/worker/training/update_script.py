"""Saving what a script needs to make one weight's update again."""

from __future__ import annotations

from ..base.tensors import dtype_name
from ..diagnosis.reproducer_data import ReproducerData, Written
from ..protocol.keys import Key
from ..protocol.messages import UpdateScript
from .allowance import Change
from .recorded_update import RecordedUpdate
from .update_record import BEFORE, OUTSIDE_MASTER, STATE_BEFORE, update_key


def save_update(recording: RecordedUpdate, wrong: Key, change: Change, path: str) -> UpdateScript:
    data, weight = ReproducerData(), wrong.module

    def source(key: Key) -> str:
        if key not in recording.entries:
            return "None"
        values, stride = recording[key], recording.entries[key]["stride"]
        return data.tensor(f"{key.role}.{key.name}", values, stride, dtype_name(values))

    before = recording.entries[update_key(weight, BEFORE)]
    slots = [key for key in recording.entries if (key.module, key.role) == (weight, STATE_BEFORE)]
    slots = [key for key in slots if key.name != OUTSIDE_MASTER]
    script = UpdateScript(
        weight,
        slot=wrong.name,
        values=source(update_key(weight, BEFORE)),
        gradient=source(update_key(weight, recording.given)),
        settings=data.source(before["settings"]),
        state=data.source({**before["numbers"], **{key.name: Written(source(key)) for key in slots}}),
    )
    data.add("expected", change.true)
    data.add("allowed", change.allowed)
    data.save(path)
    return script
