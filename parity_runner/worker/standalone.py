"""The program in an exported recorder: it records a trace where only torch and numpy are installed."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import zipfile
from typing import Any

from .protocol import trace
from .protocol.codec import decoded
from .protocol.errors import SetupError
from .protocol.journal import Journal
from .protocol.messages import (
    BuildOptimizer,
    DescribeWeights,
    FindBatch,
    GoOn,
    Load,
    Open,
    Prepare,
    PrepareNext,
    RecordTrace,
    TakeBatchLayout,
)
from .protocol.records import Origin
from .requests import answer
from .session import Session


def main(archive: str, arguments: list[str]) -> int:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        print(f"usage: python {os.path.basename(archive)} NEW_FOLDER\nRecords a trace there, for load_trace.")
        return 2
    folder = os.path.abspath(arguments[0])
    try:
        if os.path.exists(folder) and (not os.path.isdir(folder) or os.listdir(folder)):
            raise SetupError(f"{folder} already exists. Remove it or name another folder.")
        with zipfile.ZipFile(archive) as contents, tempfile.TemporaryDirectory() as unpacked:
            order = json.loads(contents.read("order.json"))
            model = dict(order["job"]["model"])
            if model["source"] == "file":
                model["path"] = contents.extract(f"model/{order['model_label']}", unpacked)
            _record(order, model, folder)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Recorded. Judge it with load_trace={arguments[0]} and the same model.")
    return 0


def _record(order: dict[str, Any], model: dict[str, Any], folder: str) -> None:
    origin, session = decoded(Origin, order), Session(Journal())
    description = answer(session, Open(origin.job, order["setup"], model))
    prepare = Prepare.between(folder, description, origin.job["reference"], can_watch_ops=True)
    answer(session, DescribeWeights(prepare.dtypes, prepare.built_dtypes))
    answer(session, prepare)
    answer(session, Load(folder))
    if order["setup"]["micro_batches"] > 1:
        answer(session, TakeBatchLayout(answer(session, FindBatch(order["setup"]["micro_batches"]))))
    if origin.job["optimizer"]["name"] != "none":
        answer(session, BuildOptimizer(origin.job["optimizer"], is_plain=False))
    answer(session, RecordTrace(folder, True, origin))
    for step in range(2, origin.job["steps"] + 1):
        earlier, present = (trace.folder_of_step(folder, each) for each in (step - 1, step))
        if not trace.load_summary(earlier).runs.is_finished:
            break
        answer(session, PrepareNext(earlier, present))
        answer(session, GoOn(present, is_candidate=True))
        answer(session, RecordTrace(present, True, origin))
    trace.seal(folder)
