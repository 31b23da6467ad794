"""The set-ups of a job, each with a role and a worker of its own."""

import contextlib
import functools
import math
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..launch.group import RankGroup
from ..launch.server import Interpreter, start_worker, warm_up
from ..launch.workers import ProcessWorker, Progress, Worker, WorkerLost
from ..worker.protocol.footprint import IS_LARGE
from ..worker.protocol.layout_names import of_reference
from ..worker.protocol.messages import (
    OP_TABLE,
    GoOn,
    Load,
    Open,
    OptimizerChoice,
    Recorded,
    Rehearse,
    Reply,
    Request,
    RunScript,
    ScriptEnd,
)
from ..worker.protocol.partners import Partners
from ..worker.protocol.records import Description, Loaded, Size
from ..worker.protocol.schema import Job, Model, Setup

_LONGEST_HANG_S = 60.0  # for the reproducer of a hang, since the job has already waited a full timeout
_LONGEST_REHEARSAL_S = 30.0
_REFERENCES = ("reference", "arbiter")  # roles
_SLOW_IMPORTS = {"torchvision": ["torchvision"], "timm": ["timm"], "hf": ["transformers.modeling_utils"]}
_FOR_RANKS = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]

RunsScript = Callable[[Path, bool], ScriptEnd]  # a reproducer, and whether it may hang


def interpreter_for(setup: Setup, model: Model) -> Interpreter:
    imports = (OP_TABLE,) if model.source == "op" else ()
    return Interpreter(setup.python, tuple(sorted(setup.env.items())), imports)


def interpreters_of(job: Job) -> list[Interpreter]:
    reference = interpreter_for(job.reference, job.reference.model or job.model)
    return [reference] if job.load_trace else [interpreter_for(job, job.model), reference]


def implementations_differ(job: Job) -> bool:
    return job.reference.model is not None or job.micro_batches != job.reference.micro_batches


def arbiter_for(setup: Setup) -> Setup:
    """The float64 set-up with the same torch release and imports, on the CPU if the device lacks float64."""
    has_float64 = setup.device.split(":")[0] in ("cpu", "cuda")
    device = setup.device if has_float64 else "cpu"
    return Setup(
        device=device,
        dtype="float64",
        python=setup.python,
        imports=setup.imports,
        env=setup.env,
        threads=setup.threads,
        micro_batches=setup.micro_batches,
    )


class Side:
    """One model in one worker. If an experiment kills the worker, the next request starts a new one."""

    def __init__(
        self,
        role: str,
        setup: Setup,
        new_worker: Callable[[], Worker],
        opening: Open,
        is_replaceable: bool,
        run_script: RunsScript,
    ) -> None:
        """Returns while the worker is still building its model, so that sides start together."""
        self.run_script = run_script
        self.role, self.setup, self._worker = role, setup, new_worker()
        self._new_worker, self.is_replaceable = new_worker, is_replaceable
        self._opened: Callable[[], Description] = functools.cache(self._worker.send(opening))
        self._catch_up: list[Request[Any]] = [opening]  # the requests to repeat on a new worker
        self._awaits_replacement, self._first_worker = False, self._worker
        # Set these before `start_loading`.
        self.partners = Partners()
        self.optimizer: OptimizerChoice | None = None

    def builds_a_large_model(self) -> bool:
        """Whether the model is large, which is known early in its build. Ask before reading `description`."""
        return bool(self._worker.wait_for(IS_LARGE))

    def postpone(self) -> None:
        """Stop building the model, to free memory. A new worker starts over when the side is next needed."""

        def open_anew() -> Description:
            self._worker = self._first_worker = self._new_worker()
            return self._worker.ask(self._catch_up[0])

        self._worker.close()
        self._opened = functools.cache(open_anew)

    @property
    def description(self) -> Description:
        return self._opened()

    @property
    def is_usable(self) -> bool:
        return self._worker.is_alive or self._awaits_replacement

    @property
    def is_original(self) -> bool:
        return self._first_worker.is_alive

    @property
    def worker(self) -> Worker:
        self._opened()
        if self._awaits_replacement:
            self._awaits_replacement, self._worker = False, self._new_worker()
            for request in self._catch_up:
                self._worker.ask(request)
        return self._worker

    def close(self) -> None:
        self._worker.close()

    def keep(self, request: Request[None]) -> None:
        """Send a request now, and again to any worker that replaces this one."""
        self._catch_up.append(request)
        self.ask(request)

    def start_loading(self, trace: Path) -> Callable[[], Loaded]:
        request = Load(str(trace), self.role in _REFERENCES, self.partners, self.optimizer)
        self._catch_up.append(request)
        return self.worker.send(request)

    def go_on(self, trace: Path, follows: Recorded | None = None, prepares_from: Path | None = None) -> None:
        """Advance to the step whose trace is in `trace`. `GoOn` explains the other arguments."""
        self._catch_up = [
            replace(each, trace=str(trace)) if isinstance(each, Load) else each for each in self._catch_up
        ]
        is_anchored = self.role == "reference" or self.description.is_arbiter
        self.ask(GoOn(str(trace), follows, is_anchored, str(prepares_from) if prepares_from else None))

    def ask(self, request: Request[Reply]) -> Reply:
        worker = self.worker
        try:
            reply = worker.ask(request)
        except WorkerLost as lost:
            # Each further hang would cost a whole timeout.
            self._awaits_replacement = self.is_replaceable and lost.failure.cause != "hung"
            raise
        self._awaits_replacement = self.is_replaceable and not worker.is_alive
        return reply


class Sides:
    """Starts workers, and ends them all on exit."""

    def __init__(
        self, job: Job, scratch: Path, progress: Progress, live: Callable[[Model], Worker] | None
    ) -> None:
        """`live` gives a worker for a model that exists only in this process."""
        self._job, self._scratch, self._progress, self._live = job, scratch, progress, live
        self._workers: list[Worker] = []
        self.step = 1
        for interpreter in () if live else interpreters_of(job):
            warm_up(interpreter)

    def __enter__(self) -> "Sides":
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.close()

    def worker(self, role: str, setup: Setup, model: Model) -> Worker:
        """A worker that has built no model yet."""
        process = functools.partial(
            _new_process, role, setup, model, self._scratch, self._job.timeout, self._show
        )
        if self._live:
            worker = self._live(model)
        elif setup.ranks > 1:
            worker = RankGroup(role, [process() for _ in range(setup.ranks)], self._show)
        else:
            worker = process()
        self._workers.append(worker)
        return worker

    def start(self, role: str, setup: Setup, model: Model, **job_changes: Any) -> Side:
        if role in _REFERENCES:
            job_changes |= of_reference(self._job.gradient_layout)
        opening = Open(replace(self._job, **job_changes), setup, model)
        return Side(
            role,
            setup,
            functools.partial(self.worker, role, setup, model),
            opening,
            not self._live and setup.ranks == 1,
            script_runner(role, self._job, setup, model, self._scratch),
        )

    def rehearse(self) -> Size | None:
        """The job's size, from a run on the meta device in a new process. None if that cannot be done."""
        job = self._job
        if self._live:
            return None
        worker = _new_process(
            "rehearsal", job.setup, job.model, self._scratch, _LONGEST_REHEARSAL_S, self._show
        )
        with contextlib.closing(worker), contextlib.suppress(WorkerLost):
            return worker.ask(Rehearse(job, job.imports, job.model))
        return None

    def _show(self, position: str) -> None:
        self._progress(
            f"step {self.step} of {self._job.steps}, {position}" if self._job.steps > 1 else position
        )


def script_runner(role: str, job: Job, setup: Setup, model: Model, scratch: Path) -> RunsScript:
    """A function that runs reproducers in a new process with this set-up's Python."""

    def run(script: Path, may_hang: bool) -> ScriptEnd:
        timeout = min(job.timeout, _LONGEST_HANG_S if may_hang else math.inf)
        with contextlib.closing(
            _new_process(role, setup, model, scratch, timeout, lambda at: None)
        ) as worker:
            return worker.ask(RunScript(str(script), may_hang))

    return run


def _new_process(
    role: str, setup: Setup, model: Model, scratch: Path, timeout: float, progress: Progress
) -> ProcessWorker:
    folder = Path(tempfile.mkdtemp(prefix="worker-", dir=scratch))
    process = start_worker(
        interpreter_for(setup, model),
        _preloads(model) + _FOR_RANKS * (setup.ranks > 1),
        uses_accelerator=setup.device != "cpu",
    )
    return ProcessWorker(role, process, folder, timeout, progress)


def _preloads(model: Model) -> list[str]:
    if model.source != "file" or model.path is None:
        return _SLOW_IMPORTS.get(model.source, [])
    try:
        text = Path(model.path).read_bytes()
    except OSError:
        return []
    # Only a guess: at worst a worker imports it for itself.
    imported = {name.decode() for name in re.findall(rb"^(?:from|import) (\w+)", text, re.MULTILINE)}
    return [name for names in _SLOW_IMPORTS.values() for name in names if name.partition(".")[0] in imported]
