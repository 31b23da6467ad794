"""The set-ups of a job, each with a role and a worker of its own."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from ..config.schema import Job, Model, Setup
from ..launch.server import warm_up
from ..launch.workers import LocalWorker, ProcessWorker, Progress, Worker

_SLOW_IMPORTS = {"torchvision": ["torchvision"], "timm": ["timm"], "hf": ["transformers.modeling_utils"]}


def setup_of(config: Setup) -> Setup:
    """The set-up keys alone, of a job or of its reference."""
    return Setup(**{each.name: getattr(config, each.name) for each in fields(Setup)})


def is_arbiter(setup: Setup) -> bool:
    return setup.dtype == "float64" and setup.execution == "eager"


def arbiter_for(setup: Setup) -> Setup:
    """The same release and code, computing as exactly as it can."""
    has_float64 = setup.device.split(":")[0] in ("cpu", "cuda")
    device = setup.device if has_float64 else "cpu"
    return Setup(
        device=device, dtype="float64", python=setup.python, imports=setup.imports, threads=setup.threads
    )


class Side:
    def __init__(self, role: str, setup: Setup, worker: Worker) -> None:
        self.role, self.setup, self.worker = role, setup, worker
        self.description: dict[str, Any] = {}

    def ask(self, command: str, **arguments: Any) -> Any:
        return self.worker.ask(command, **arguments)

    def wait_until_open(self) -> "Side":
        self.description = self.worker.receive()
        return self


class Sides:
    """Starts workers, and ends them all on exit."""

    def __init__(
        self, job: Job, scratch: Path, progress: Progress, live: Callable[[Model], Any] | None
    ) -> None:
        """`live` gives the source of a model that exists only in this process."""
        self._job, self._scratch, self._progress, self._live = job, scratch, progress, live
        self._workers: list[Worker] = []
        for python in () if live else (job.reference.python, *([] if job.load_trace else [job.python])):
            warm_up(python)

    def __enter__(self) -> "Sides":
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.close()

    def start(self, role: str, setup: Setup, model: Model, **job_changes: Any) -> Side:
        """Returns while the side is still building its model, so that sides start together."""
        worker: Worker
        if self._live:
            worker = LocalWorker(self._live(model))
        else:
            folder = self._scratch / f"worker-{len(self._workers)}"
            folder.mkdir(parents=True)
            worker = ProcessWorker(
                role, setup.python, _preloads(model), folder, self._job.timeout, self._progress
            )
        self._workers.append(worker)
        worker.send(
            "open", job=asdict(replace(self._job, **job_changes)), setup=asdict(setup), model=asdict(model)
        )
        return Side(role, setup, worker)


def _preloads(model: Model) -> list[str]:
    if model.source != "file" or model.path is None:
        return _SLOW_IMPORTS.get(model.source, [])
    try:
        # Only a guess: at worst a worker imports it for itself.
        return ["torchvision"] if b"import torchvision" in Path(model.path).read_bytes() else []
    except OSError:
        return []
