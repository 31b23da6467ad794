"""Which job and model a trace is of."""

import hashlib
from pathlib import Path

from ..worker.protocol.records import Origin
from ..worker.protocol.schema import Job, Model


def model_label(model: Model) -> str:
    return (
        Path(model.path).name if model.path and model.source != "live" else model.name or model._target_ or ""
    )


def origin_of(job: Job) -> Origin:
    path = Path(job.model.path) if job.model.source == "file" and job.model.path else None
    text = path.read_bytes().replace(b"\r\n", b"\n") if path and path.is_file() else None
    return Origin(job, model_label(job.model), hashlib.sha256(text).hexdigest() if text else None)
