"""The program in an exported recorder: it records a trace where only torch and numpy are installed."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import zipfile
from dataclasses import replace

from .protocol import trace
from .protocol.codec import decoded
from .protocol.errors import SetupError
from .protocol.journal import Journal
from .protocol.messages import (
    DescribeWeights,
    FindBatch,
    GoOn,
    Load,
    Open,
    Prepare,
    RecordTrace,
    TakeBatchLayout,
)
from .protocol.optimizers import candidate_optimizer
from .protocol.records import Origin
from .protocol.schema import Model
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
            origin = decoded(Origin, json.loads(contents.read("order.json")))
            model = replace(origin.job.model)
            if model.source == "file":
                model.path = contents.extract(f"model/{origin.model_label}", unpacked)
            _record(origin, model, folder)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Recorded. Judge it with load_trace={arguments[0]} and the same model.")
    return 0


def _record(origin: Origin, model: Model, folder: str) -> None:
    job, session = origin.job, Session(Journal())
    description = answer(session, Open(job, replace(job.setup, python=None), model))
    prepare = Prepare.between(folder, description, job.reference, can_watch_ops=True)
    answer(session, DescribeWeights(prepare.dtypes, prepare.built_dtypes))
    answer(session, prepare)
    answer(session, Load(folder, optimizer=candidate_optimizer(job)))
    if job.micro_batches > 1:
        answer(session, TakeBatchLayout(answer(session, FindBatch(job.micro_batches))))
    answer(session, RecordTrace(folder, True, origin))
    for step in range(2, job.steps + 1):
        earlier, present = (trace.folder_of_step(folder, each) for each in (step - 1, step))
        if not trace.load_summary(earlier).runs.is_finished:
            break
        answer(session, GoOn(present, prepares_from=earlier))
        answer(session, RecordTrace(present, True, origin))
    trace.seal(folder)
