"""Checking one step of the loop, on copies: the program behind each backward pass, and then the update."""

import contextlib
import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from ...comparison.checks.non_finite import explain_non_finite, explain_unrepeated
from ...comparison.history import History
from ...comparison.result import Drift, Result
from ...job import compared, finished_tables
from ...judge.updates import UPDATE
from ...verdicts import VERDICTS
from ...views.files import write_report
from ...wording import some_names
from ...worker.base import compat
from ...worker.base.frames import describe_error
from ...worker.base.tensors import is_all_zero
from ...worker.models.source import SeenStep
from ...worker.protocol import thresholds
from ...worker.protocol.errors import SetupError
from ...worker.protocol.formats import AS_BUILT
from ...worker.protocol.keys import STEP, Key, is_within
from ...worker.protocol.schema import Job, Model
from ...worker.step.loss import seeded_loss
from ...worker.training.optimizers import weights_of
from ..live import Arguments, callers_state_kept, float_dtypes, own_setup, source_of
from ..local_worker import LocalWorker
from ..options import job_from
from ..report import Report
from .assembly import Assembly
from .backward_pass import BackwardPass
from .entry import Entry
from .excerpt import Excerpt
from .findings import StepFindings
from .finite import are_finite, has_spoilt_outputs
from .gradient_path import GradientPath
from .optimizer_state import check_skipped_update
from .outside_state import put_back_after
from .recipes import drop_unused_pickles, recipe_of_program
from .seen_update import SeenUpdate
from .tape import Tape
from .update_check import check_update

_COLLECTIVES = (
    "all",
    "_all",
    "reduce",
    "_reduce",
    "broadcast",
    "gather",
    "scatter",
    "send",
    "recv",
    "barrier",
)
_SAMPLED = "Of the calls of {} that no gradient passes through, {} were checked."
_NO_PART = "The gradient of {} comes from code that was not recorded, so it was not checked."
_GRAPHS = (
    "Under CUDA graphs no compiled copy may run, and with dropout the loop's own results cannot be compared. "
    "Watch a step with dropout off, or in another compile mode."
)
_DREW_OTHERWISE = (
    "The loop drew other random numbers than its copy, so its own results could not be compared. "
    "Draw from torch's global generator, or from one that `forward` is given."
)


class StepCheck:
    def __init__(
        self, model: torch.nn.Module, step: int, tape: Tape, output_dir: Path | None, keys: dict[str, Any]
    ) -> None:
        self._model, self.step, self._keys, self._started = model, step, keys, time.time()
        rank = f"rank_{torch.distributed.get_rank()}" if is_distributed() else ""
        self._folder = output_dir and (output_dir / rank / f"step_{step}").absolute()
        self._job = self._job_with({})
        self.findings = StepFindings(model, step, self._job.tolerance)
        self.path = GradientPath(tape, model, self.findings, self._of_edits)
        self._worst: Result | None = None  # the worst result among this step's programs
        self._batches = 0
        self._forward_only: Counter[Any] = Counter()
        self._notes: list[str] = []
        self._ran: set[str] = set()  # the modules that any of this step's programs called
        self._deferred: list[Callable[[], None]] | None = None
        self.has_non_finite = False  # not set by an overflow that GradScaler is there to catch
        self.is_chosen = self.has_moved_weights = False

    @property
    def has_fault(self) -> bool:
        return self.findings.result.has_fault or (self._worst is not None and self._worst.has_fault)

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters(), torch.empty(0)).device

    @property
    def is_empty(self) -> bool:
        return self._worst is None and not self.findings.result.judged

    @property
    def is_deferred(self) -> bool:
        return self._deferred is not None

    def defer(self) -> None:
        """Queue the checks of this step's programs until `catch_up`, as they may not be worth their time."""
        self._deferred = []

    def catch_up(self) -> None:
        waiting, self._deferred = self._deferred, None
        for check in waiting or ():
            check()

    def _in_time(self, check: Callable[..., None], *args: Any) -> None:
        if self._deferred is None:
            check(*args)
        else:
            self._deferred.append(functools.partial(check, *args))

    def _job_with(self, setup: dict[str, Any]) -> Job:
        """The job for these set-up keys. It leaves torch's switches as the loop has them."""
        options = {**self._keys, "determinism": "stock", **setup}
        return job_from(options, type(self._model).__name__, has_reference_model=False)

    def of_backward(
        self, seen: BackwardPass, taken_out: Sequence[Entry], is_finite: bool, scale: float
    ) -> None:
        """Check one backward pass. `taken_out` are calls whose results the loop made numbers or arrays of."""
        spoilt = (
            None
            if is_finite
            else next((n for n, p in self._model.named_parameters() if not are_finite([p.grad])), None)
        )
        self._in_time(self._of_backward, seen, taken_out, is_finite, scale, spoilt)

    def _of_backward(
        self,
        seen: BackwardPass,
        taken_out: Sequence[Entry],
        is_finite: bool,
        scale: float,
        spoilt: str | None,
    ) -> None:
        for obstacle in seen.obstacles if seen.is_thorough else ():
            self.findings.gap(obstacle)
        self._of_forward_only([*seen.excerpt.left_out, *taken_out], is_finite)
        # If code between two calls was not recorded, check each call that gave a NaN alone. Otherwise the
        # second would blame the first one's NaN on the batch.
        for call in (
            filter(has_spoilt_outputs, seen.excerpt.included) if seen.obstacles and not is_finite else ()
        ):
            self._of_forward_pass(Excerpt.of_call(self._model, call), is_finite=False)
        if self.has_non_finite or (is_finite and self.has_fault):
            return
        loss_is_finite = are_finite(seen.losses)
        is_scalers = not is_finite and loss_is_finite and scale > 1
        lowered = min(thresholds.SAFE_SCALE, scale / thresholds.SCALE_BACKOFF) if is_scalers else scale
        seeds = {name: seed * (lowered / scale) for name, seed in seen.seeds.items()}
        seeds = {} if is_scalers and not are_finite(seeds.values()) else seeds
        gradients = {} if is_scalers else seen.expected_gradients()
        if any(entry.op for entry in seen.excerpt.included):
            job, result = self._compare(seen.excerpt, seeds, gradients, seen.leaves)
            result.loss, self._batches = float(seen.losses[0].detach().sum().real) / scale, self._batches + 1
            self.has_non_finite = not is_finite and explain_non_finite(result, self._spoilt_weight())
            self._take(job, result, wins_ties=True)
        if is_scalers and not self.has_non_finite:
            self._notes.append(
                f"The gradients overflowed at the scaler's {scale:g}, so it skips this step. "
                f"They were checked at {lowered:g}."
            )
        elif not (is_finite or self.has_non_finite):
            explain_unrepeated(
                self._worst or self.findings.result, spoilt if loss_is_finite else None, is_distributed()
            )
            self.has_non_finite = True

    def _of_forward_only(self, calls: Sequence[Entry], is_finite: bool = True) -> None:
        """Check a sample of the calls that no gradient passes through, such as a teacher's."""
        by_callee: dict[Any, list[Entry]] = defaultdict(list)
        for call in dict.fromkeys(calls):
            by_callee[call.callee] += [call] if call.is_thorough and not call.is_checked else []
        chosen = set()
        for callee, own in by_callee.items():
            count = min(len(own), thresholds.MOST_FORWARD_ONLY - self._forward_only[callee])
            chosen |= {own[round(n * (len(own) - 1) / max(count - 1, 1))] for n in range(count)}
            self._forward_only[callee] += count
            self._notes += [_SAMPLED.format(type(callee).__name__, thresholds.MOST_FORWARD_ONLY)] * (
                count < len(own)
            )
        for call in dict.fromkeys(calls):
            is_spoilt = not is_finite and has_spoilt_outputs(call)
            if not self.has_non_finite and (is_spoilt or (call in chosen and not self.has_fault)):
                self._of_forward_pass(Excerpt.of_call(self._model, call), is_finite=not is_spoilt)

    def _of_forward_pass(self, excerpt: Excerpt, is_finite: bool = True) -> None:
        for entry in excerpt.included:
            entry.is_checked |= not entry.nodes or not (entry.op and entry.op.grad_enabled)
        for obstacle in excerpt.obstacles if self.is_chosen else ():
            self.findings.gap(obstacle, "forward")
        self._of_forward_only(excerpt.left_out, is_finite)
        has_work = any(entry.op for entry in excerpt.included)
        if has_work and not (self.has_non_finite or (is_finite and self.has_fault)):
            job, result = self._compare(excerpt, None, {}, ())
            self.has_non_finite = not is_finite and explain_non_finite(result, self._spoilt_weight())
            self._take(job, result, wins_ties=False)

    def of_taken_out(self, calls: Sequence[Entry]) -> None:
        """Check the calls whose results the loop has made numbers of, since its last backward pass."""
        self._in_time(self._of_forward_only, calls)

    def _of_edits(self, excerpt: Excerpt) -> None:
        self._in_time(self._of_forward_pass, excerpt)

    def of_dropped(self, call: Entry) -> None:
        """Check a call whose NaN or infinity made the loop skip the backward pass."""
        self._of_forward_pass(Excerpt.of_call(self._model, call), is_finite=False)
        self.has_non_finite = True

    def _spoilt_weight(self) -> str | None:
        return next((name for name, p in self._model.named_parameters() if not are_finite([p])), None)

    def _take(self, job: Job, result: Result, wins_ties: bool) -> None:
        """Keep the worst result so far. A crash is only a gap, since the loop itself ran this program."""
        if result.crash or (result.error and not result.has_fault):
            error = result.crash.error if result.crash else result.error
            self.findings.gap(
                f"A copy of this step could not be run, so it was not checked.\n{error}", "forward"
            )
        elif self.has_non_finite or self._worst is None or _rank(result) < _rank(self._worst) + wins_ties:
            self._job, self._worst = job, result

    def _compare(
        self,
        excerpt: Excerpt,
        seeds: Mapping[str, torch.Tensor] | None,
        gradients: Mapping[torch.Tensor, torch.Tensor],
        leaves: Sequence[torch.Tensor],
    ) -> tuple[Job, Result]:
        """Compare a part of the tape. `seeds` start its backward pass; `gradients` are the loop's own."""
        with self._leaving_no_mark(), excerpt.as_it_began(leaves) as rewind:
            assembly = Assembly(excerpt)
            program = assembly.program
            inputs: Arguments = tuple(assembly.inputs), {}
            setup = own_setup(program, inputs)
            if len(float_dtypes([*program.parameters(), *assembly.inputs])) > 1:
                setup["dtype"] = AS_BUILT
            setup |= {"autocast": excerpt.autocast, "backward": bool(seeds)} | ({} if seeds else {"keep": []})
            job, seen = self._job_with(setup), _as_seen(assembly, gradients, rewind)
            if strays := _gradients_outside(assembly, gradients):
                self.findings.gap(_NO_PART.format(some_names(list(map(self.findings.name_of, strays)))))
            recipe = recipe_of_program(program, self._folder) if self._folder else None
            own: dict[str, Any] = {"loss": seeded_loss(seeds or {}), "seen": seen, "recipe": recipe}

            def side(wanted: Model) -> LocalWorker:
                return LocalWorker(replace(source_of(program, inputs, None), **own))

            _, history = compared(job, self._folder, None, side)
        if not seen.is_compared and compat.cuda_graphs_on(self._device):
            self.findings.gap(_GRAPHS, "forward")
        elif seen.is_unmatched:
            self.findings.gap(_DREW_OTHERWISE, "forward")
        self._ran.update(call.module for call in history.latest.calls)
        history.latest.step, history.latest.drift = self.step, Drift()
        return job, history.latest

    def of_update(self, seen: SeenUpdate, optimizer: Any) -> None:
        if self.has_non_finite:
            return
        if seen.obstacle:
            self.findings.gap(f"The optimizer's update was not checked. {seen.obstacle}", UPDATE)
            self.has_moved_weights = True
            return
        with self._leaving_no_mark(), put_back_after(optimizer):
            try:
                if seen.is_skipped:
                    check_skipped_update(seen, optimizer, self.findings)
                else:
                    self._replay_update(seen, optimizer)
            except SetupError:
                raise
            except Exception as error:
                detail = (
                    f"The update was not checked: the optimizer raises in float64.\n{describe_error(error)}"
                )
                self.findings.gap(detail, UPDATE)
                self.has_moved_weights = True
        is_spoilt = not are_finite(weights_of(optimizer))
        self.has_non_finite = is_spoilt and explain_non_finite(self.findings.result, None)

    def _replay_update(self, seen: SeenUpdate, optimizer: Any) -> None:
        job = self._job_with(own_setup(self._model, ((), {})))
        self._job, self.findings.result.calls = (self._job, self._worst.calls) if self._worst else (job, {})
        modules = [name for name, _ in self._model.named_modules()]
        self.has_moved_weights = check_update(seen, optimizer, self.findings, job, modules, self._folder)

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        """Keep the caller's state as it is, and forbid collectives, which other ranks would never join."""

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise RuntimeError("It talks to other ranks, and each rank checks for itself.")

        group = torch.distributed.ProcessGroup if is_distributed() else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(callers_state_kept())
            if compat.cuda_graphs_on(self._device):
                stack.enter_context(compat.never_compiling())
            for name in (name for name in (vars(group) if group else ()) if name.startswith(_COLLECTIVES)):
                stack.enter_context(patch.object(group, name, refuse))
            yield

    def tidy_up(self) -> None:
        if self._folder:
            drop_unused_pickles(self._folder)

    def report(self) -> Report:
        rest = self.findings.result
        result = rest if self._worst is None else self._worst.followed_by(rest)
        result.unused = [name for name in result.unused if not any(is_within(m, name) for m in self._ran)]
        history = History(self._job.tolerance.fail_on, result)
        history.notes = list(self._notes)
        if self._batches > 1:
            history.notes.append(
                f"{self._batches:,} backward passes of this step were checked, and the worst is shown."
            )
        return Report(finished_tables(self._job, history, self._started, self._folder), self._folder)

    def write(self, report: Report) -> None:
        if self._folder:
            write_report(report._tables, self._folder)


def _as_seen(
    assembly: Assembly, gradients: Mapping[torch.Tensor, torch.Tensor], rewind: Callable[[], None]
) -> SeenStep:
    results = {Key(STEP, 0, "output", name): values for name, values in assembly.results.items()}
    for name, weight in assembly.program.named_parameters():
        results |= {Key(STEP, 0, "param_grad", name): gradients[weight]} if weight in gradients else {}
    for leaf, position in assembly.input_of.items():
        results |= {Key(STEP, 0, "grad_input", str(position)): gradients[leaf]} if leaf in gradients else {}
    return SeenStep(results, drew_alike=lambda program: program.drew_alike, rewind=rewind)


def _gradients_outside(
    assembly: Assembly, gradients: Mapping[torch.Tensor, torch.Tensor]
) -> list[torch.Tensor]:
    """The weights that got a gradient in the loop, and that the program takes as constants or not at all."""
    held = {*assembly.program.parameters(), *assembly.input_of}
    weights = (leaf for leaf in gradients if isinstance(leaf, torch.nn.Parameter) and leaf not in held)
    return [weight for weight in weights if not is_all_zero(gradients[weight])]


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _rank(result: Result) -> int:
    return VERDICTS.index(result.outcome.verdict)
