"""Files for a candidate that runs elsewhere: a program that records its trace, or its batch."""

import zipfile
from pathlib import Path

from .candidates.origin import origin_of
from .config.validate import ConfigError
from .launch.workers import WorkerLost
from .scratch import scratch_folder
from .sides.sides import Sides
from .worker.protocol.codec import encoded
from .worker.protocol.errors import SetupError
from .worker.protocol.ports import SaveBatch
from .worker.protocol.schema import Job

_WORKER = Path(__file__).with_name("worker")
_MAIN = """import json
import os
import sys
import zipfile

with zipfile.ZipFile(sys.argv[0]) as archive:
    os.environ.update(json.loads(archive.read("order.json"))["job"]["env"])

from parity_runner_worker.standalone import main

sys.exit(main(sys.argv[0], sys.argv[1:]))
"""


def save_batch(job: Job) -> list[str]:
    """Write the batch to `job.save_batch`, and describe its arrays."""
    path = str(job.save_batch)
    if not path.endswith(".npz"):
        raise ConfigError(f"save_batch={path} must name an .npz file.")
    if Path(path).exists():
        raise ConfigError(f"save_batch={path} already exists. Remove it or name another file.")
    try:
        with scratch_folder(None) as scratch, Sides(job, scratch, lambda step: None, None) as sides:
            worker = sides.worker("reference", job.reference.setup, job.reference.model or job.model)
            return worker.ask(SaveBatch(job, path))
    except (SetupError, WorkerLost) as error:
        raise ConfigError(str(error)) from None


def export_recorder(job: Job, target: Path) -> None:
    """Pack the job and the worker into one file, for a computer that has nothing of ours."""
    model_file = Path(job.model.path) if job.model.source == "file" and job.model.path else None
    if model_file and not model_file.is_file():
        raise ConfigError(f"model.path: there is no file {model_file}.")
    if target.exists():
        raise ConfigError(f"export_recorder={target} already exists. Remove it or name another file.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.writestr("__main__.py", _MAIN)
            archive.writestr("order.json", encoded(origin_of(job)))
            for source in sorted(_WORKER.rglob("*.py")):
                archive.write(source, f"parity_runner_worker/{source.relative_to(_WORKER).as_posix()}")
            if model_file:
                archive.write(model_file, f"model/{model_file.name}")
    except OSError as error:
        if target.is_file():
            target.unlink()
        raise ConfigError(f"export_recorder={target} cannot be written: {error.strerror}.") from None
