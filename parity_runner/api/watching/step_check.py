"""Checking one step of the loop, on copies: each call after its backward pass, and then the update."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...comparison.checks.drift import Drift
from ...comparison.checks.updates import Update, update_request
from ...comparison.history import History
from ...comparison.origin import explain_non_finite, explain_unrepeated
from ...comparison.result import Result
from ...comparison.sides.sides import script_runner, setup_of
from ...config.schema import Job, Model
from ...job import compared, finished_tables
from ...tables.store import write_tables
from ...verdicts import VERDICTS
from ...views.files import write_views
from ...wording import first_few
from ...worker.base import nest
from ...worker.base.frames import describe_error
from ...worker.base.recording import Writer
from ...worker.protocol.errors import SetupError
from ...worker.protocol.formats import AS_BUILT
from ...worker.protocol.records import Description
from ...worker.setup import environment
from ...worker.step.loss import seeded_loss
from ...worker.training.optimizers import weights_of
from ...worker.training.trainer import Trainer
from ...worker.training.update_record import write_end, write_start
from ...worker.training.update_replay import UpdateReplay
from ..copying import model_copy
from ..live import callers_state_kept, float_dtypes, own_setup, source_of
from ..local_worker import LocalWorker
from ..options import job_from
from ..report import Report
from .backward_pass import BackwardPass
from .finite import are_finite
from .random_state import RandomState
from .recipes import drop_unused_pickles, recipe_for
from .seen_call import SeenCall
from .seen_update import SeenUpdate

_SAFE_SCALE = 256.0  # low enough for float16's gradients not to overflow, and high enough for most to survive
_BYPASSED = (
    "But the loss also takes values that `forward` does not return, "
    "and the backward pass from those was not checked."
)
_UNSEEN = (
    "But the layers of {} were not checked: no call that was seen led to their gradients by `backward`. "
    "A reentrant checkpoint, torch.func, a compiled function or `autograd.grad` can hide one."
)


class StepCheck:
    def __init__(
        self, model: torch.nn.Module, step: int, output_dir: Path | None, keys: dict[str, Any]
    ) -> None:
        self._model, self.step, self._keys, self._started = model, step, keys, time.time()
        rank = f"rank_{torch.distributed.get_rank()}" if _is_distributed() else ""
        self._folder = output_dir and (output_dir / rank / f"step_{step}").absolute()
        self._job = self._job_with({})
        self._result: Result | None = None  # of the call that fared worst
        self._calls = 0
        self._notes: list[str] = []
        self._covered: set[int] = set()  # the ids of the weights of the calls that were checked
        self._gaps: dict[str, None] = {}  # sentences on what was not
        self.has_non_finite = False  # but for an overflow that a scaler is there to catch

    @property
    def has_fault(self) -> bool:
        return self._result is not None and self._result.has_fault

    def _job_with(self, setup: dict[str, Any]) -> Job:
        """With torch's switches as the loop has them."""
        options = {**setup, "determinism": "stock", **self._keys}
        return job_from(options, type(self._model).__name__, has_reference_model=False)

    def of_backward(self, seen: BackwardPass, calls: list[SeenCall], is_finite: bool, scale: float) -> None:
        if set(calls).intersection(seen.bypassed):
            self._gaps[_BYPASSED] = None
        loss_is_finite = are_finite(seen.losses)
        is_scalers = not is_finite and loss_is_finite and scale > 1
        lowered = min(_SAFE_SCALE, scale / 16) if is_scalers else scale
        for call in calls:
            if self.has_non_finite or (is_finite and self.has_fault):
                return
            job, result = self._of_call(call, lowered / scale)
            result.loss = float(seen.losses[0].detach().sum()) / scale
            self.has_non_finite = not is_finite and explain_non_finite(result, self._spoilt_weight())
            if self.has_non_finite or self._result is None or _rank(result) <= _rank(self._result):
                self._job, self._result = job, result
        if is_scalers and not self.has_non_finite:
            self._notes.append(
                f"The gradients overflowed at the scaler's {scale:g}, so it skips this step. "
                f"They were checked at {lowered:g}, if the loss's own gradient was finite."
            )
        elif not (is_finite or self.has_non_finite) and self._result:
            spoilt = next((n for n, p in self._model.named_parameters() if not are_finite([p.grad])), None)
            explain_unrepeated(self._result, spoilt if loss_is_finite else None, _is_distributed())
            self.has_non_finite = True

    def of_dropped(self, call: SeenCall) -> None:
        """One with a NaN or an infinity, which the loop noticed, and ran no backward pass for."""
        self._job, self._result = self._of_call(call, None)
        explain_non_finite(self._result, self._spoilt_weight())
        self.has_non_finite = True

    def _spoilt_weight(self) -> str | None:
        return next((name for name, p in self._model.named_parameters() if not are_finite([p])), None)

    def _of_call(self, call: SeenCall, factor: float | None) -> tuple[Job, Result]:
        """`factor` is on the gradients that the loss gave, if it gave any."""
        seeds = {name: seed * factor for name, seed in call.seeds.items()} if factor else {}
        self._calls += 1
        self._covered.update(map(id, call.module.parameters()))
        with self._leaving_no_mark(), call.as_it_began():
            model = call.as_model()
            setup = own_setup(model, call.inputs)
            given = [tensor for _, tensor in nest.tensors_in(call.inputs)]
            if len(float_dtypes([*model.parameters(), *given])) > 1:
                setup["dtype"] = AS_BUILT
            backward = factor is not None and (factor == 1 or are_finite(seeds.values()))
            job = self._job_with({**setup, "autocast": call.autocast, "backward": backward})
            own: dict[str, Any] = {
                "loss": seeded_loss(seeds),
                "seen": call.as_step(model, with_gradients=factor == 1),
            }
            recipe = self._recipe_of(model, is_whole=not call.name)

            def side(wanted: Model) -> LocalWorker:
                return LocalWorker(replace(source_of(model, call.inputs, None), recipe=recipe, **own))

            _, history = compared(job, self._folder, None, side)
        history.latest.step, history.latest.drift = self.step, Drift()
        return job, history.latest

    def _recipe_of(self, model: torch.nn.Module, is_whole: bool) -> str | None:
        with contextlib.suppress(SetupError):  # the job will say that it cannot be copied
            if self._folder:
                duplicate = model_copy(model)
                if is_whole:  # trainers wrap it for autocast, in ways that refuse to be pickled
                    vars(duplicate).pop("forward", None)
                return recipe_for("model", duplicate, self._folder)
        return None

    def of_update(self, seen: SeenUpdate, optimizer: Any) -> None:
        if self.has_non_finite or (not seen.obstacle and seen.is_skipped):
            return
        result = self._result = self._result or Result(self.step)
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        trained = [id(w) for w in weights_of(optimizer) if w.grad is not None]
        if unseen := [f"`{names[each]}`" for each in trained if each in names and each not in self._covered]:
            self._gaps[_UNSEEN.format(", ".join(first_few(unseen, 2)))] = None
        if seen.obstacle:
            self._gaps[f"But the optimizer's update was not checked. {seen.obstacle}"] = None
            return
        labels = [names.get(id(w), f"outside_the_model_{n}") for n, w in enumerate(weights_of(optimizer))]

        def trainer(of: Any) -> Trainer:
            return Trainer({name: [w] for name, w in zip(labels, weights_of(of), strict=True)}, of)

        with self._leaving_no_mark(), tempfile.TemporaryDirectory() as scratch:
            with Writer(scratch) as writer:
                write_start(trainer(seen.as_it_was()), writer)
                write_end(trainer(optimizer), writer, is_skipped=False)
            modules = [name for name, _ in self._model.named_modules()]
            request = update_request(Path(scratch), self._job.tolerance, modules, self._folder)
            try:
                replay = UpdateReplay(trainer(seen.in_float64()), request)
                replay.run()
            except Exception as error:
                result.error = f"The optimizer raises in float64.\n{describe_error(error)}"
                return
            self._add_update(
                result, Update(request, replay.reply, self._job.tolerance), optimizer, Path(scratch)
            )
        self.has_non_finite = not are_finite(weights_of(optimizer)) and explain_non_finite(result, None)

    def _add_update(self, result: Result, update: Update, optimizer: Any, scratch: Path) -> None:
        job = self._job_with(own_setup(self._model, ((), {})))
        self._job, setup = self._job if self._calls else job, asdict(setup_of(job))
        recipe = recipe_for("optimizer_class", type(optimizer), self._folder) if self._folder else None
        side = Description(setup, environment.describe(setup), {}, True, [], recipe, [])
        result.add_update(
            update, side, job, script_runner("candidate", job, setup_of(job), job.model, scratch)
        )

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        random_state = RandomState(next(self._model.parameters(), torch.empty(0)).device)
        try:
            with callers_state_kept():
                yield
        finally:
            random_state.restore()

    def tidy_up(self) -> None:
        if self._folder:
            drop_unused_pickles(self._folder)

    def report(self) -> Report:
        assert self._result
        gaps = () if self.has_fault or self.has_non_finite else self._gaps
        result = replace(self._result, conclusion=" ".join(gaps)) if gaps else self._result
        history = History(self._job.tolerance.fail_on, result)
        history.notes = list(self._notes)
        if self._calls > 1:
            history.notes.append(f"{self._calls:,} calls of this step were checked, and the worst is shown.")
        tables = finished_tables(self._job, history, self._started, self._folder)
        if self._folder:
            write_tables(tables, self._folder)
            write_views(tables, self._folder)
        return Report(tables, self._folder)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _rank(result: Result) -> int:
    return VERDICTS.index(result.outcome.verdict)
