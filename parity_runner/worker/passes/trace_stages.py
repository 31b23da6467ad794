"""The stages of a candidate's trace: its recordings, its plain runs, and what those showed."""

from __future__ import annotations

import functools
import os
import re
import shutil
import time
from dataclasses import replace
from typing import Any, Callable, Sequence, TypeVar

from ..base import compat, devices
from ..base.recording import Recording, Writer
from ..base.tensors import on_cpu
from ..observe.observer import Listener
from ..observe.results import Results
from ..protocol import builds, kernel_checks
from ..protocol.keys import ROOT
from ..protocol.measurements import MaskCheck
from ..protocol.records import Distinct, TraceSummary
from ..protocol.trace import (
    DRAWS,
    DROPOUTS,
    GOING_ON,
    LAYERS,
    LOST,
    MASKS,
    OWN,
    PLAIN,
    PROBE,
    RECOMPUTATION,
    SCATTER,
    UPDATE,
    VARIATION,
    WHOLE,
    save_summary,
)
from ..step.failure import failure_of, leave_inputs_on_cpu
from ..step.step import Stepper
from .capture import CallLogs, Digests, locate_variation, record
from .dropouts import list_dropouts
from .fresh_draws import list_draws
from .interference import is_upset, leave_changed_modules_alone, leave_raising_modules_alone
from .ledger import Strays
from .masks import check_masks
from .overwrites import find_overwrites
from .program_noise import other_scatter
from .recomputation import first_other_result

_Found = TypeVar("_Found")

_ASKS_FOR_A_GRADIENT = re.compile(r"requires?.grad")
_RECORDING = {
    LAYERS: "recording each layer",
    WHOLE: "recording the whole program",
    OWN: "recording the whole program with its own inputs",
}


class TraceStages:
    """Record by layer and whole, run plainly, and repeat.

    The recorded program takes the gradient of every float input. The user's *own* program may take fewer.
    The summary is filled in and saved as the stages go, since any of them may end the process.
    """

    def __init__(
        self,
        stepper: Stepper,
        folder: str,
        summary: TraceSummary,
        logs: CallLogs,
        finish_step: Callable[[], None] | None,
    ) -> None:
        """`finish_step` is called after a plain run, in a job that updates the weights or goes on."""
        self._finish_step = finish_step
        self._stepper, self._own = stepper, replace(stepper, input_gradients=False)
        self._placed, self._folder, self._logs = stepper.placed, folder, logs
        self._summary, self._runs = summary, summary.runs
        self._recorded: dict[str, Digests] = {}
        self._plain: list[Digests] = []
        self._strays: Strays | None = None
        self._repeated = stepper  # the program that stands for the user's
        self._has_own_program = stepper.adds_input_gradients

    def run(self) -> None:
        runs_through = self._record_all() and self._run_unobserved()
        if runs_through and self._leave_upset_modules_alone():
            runs_through = self._record_all() and self._run_unobserved()
        self._runs.unwatched = sorted(self._placed.unwatched)
        if runs_through and self._train():
            self._runs.strays = list(self._strays.rows.values()) if self._strays else None
            if LAYERS in self._recorded and self._placed.job.repeats > 1 and self._may_vary():
                self._locate_variation()
            self._find_declined()
        else:
            self._go_on()

    def _leave_upset_modules_alone(self) -> bool:
        """Stop watching modules that observing upsets. Returns True if so, and all must be recorded again."""
        runs, stepper, folder = self._runs, self._stepper, self._path(LAYERS)
        if not (self._placed.execution.sees_ops and compat.CAN_WATCH_OPS) or runs.distinct:
            return False
        before, strays = self._placed.unwatched, self._strays.rows.values() if self._strays else ()

        def search() -> None:
            if LAYERS in runs.failures:
                leave_raising_modules_alone(stepper, lambda: record(stepper, folder + "-probe", (), {}))
                shutil.rmtree(folder + "-probe")
            else:
                leave_changed_modules_alone(stepper, Recording(folder))

        if LAYERS in runs.failures or any(is_upset(self._placed, row.statistics) for row in strays):
            self._stage(PROBE, "finding the modules that observing upsets", search)
        if self._placed.unwatched == before:
            return False
        shutil.rmtree(self._path(WHOLE), ignore_errors=True)
        runs.failures, runs.recordings, self._recorded, self._plain = {}, [], {}, []
        return True

    def _may_vary(self) -> bool:
        """Whether the runs differ. A lazy device fuses other ops when observed, so only plain runs count."""
        defers_work = devices.of(self._placed.device).defers_work
        return bool(self._runs.strays and (self._runs.distinct or not defers_work))

    def _go_on(self) -> None:
        """If an op raised, record again with the CPU running it. It is last, as a model may catch errors."""
        failure = self._runs.failures.get(LAYERS)
        if failure and failure.op and PLAIN in self._runs.failures:
            stepper, folder = replace(self._stepper, goes_on=True), self._path(LAYERS)
            self._stage(
                GOING_ON, "going on past an op that fails", lambda: record(stepper, folder, (), self._logs)
            )

    def _find_declined(self) -> None:
        def run() -> None:
            with self._placed.programs.probed() as declined:
                for units in (self._placed.layer_units(), [ROOT]):
                    self._stepper.run_step(self._stepper.observer(Listener(), units))
            self._runs.declined = declined

        if self._placed.programs.outside_backend and LAYERS in self._recorded:
            self._stage(PROBE, "finding the layers that the backend left to torch", run)
            self._runs.failures.pop(PROBE, None)  # watching a program's ops may be what upset it

    def _record_all(self) -> bool:
        """Returns whether there is any point in going on."""
        started = time.monotonic()
        self._record(self._stepper, LAYERS, self._placed.layer_units())
        self._stepper.journal.pass_s = time.monotonic() - started
        if leave_inputs_on_cpu(self._stepper, self._runs.failures.get(LAYERS)):
            self._runs.failures, self._runs.recordings = {}, []
            self._record(self._stepper, LAYERS, self._placed.layer_units())
        if self._placed.execution.sees_ops:
            if LAYERS not in self._recorded:
                self._record(self._stepper, WHOLE, [ROOT])
            return True
        if not self._record(self._stepper, WHOLE, [ROOT]):
            return False
        if not self._has_own_program:
            return True
        # A compiler makes another program of it when fewer inputs need gradients.
        if not self._record(self._own, OWN, [ROOT]) and not self._needs_input_gradients(OWN):
            return False
        if OWN not in self._recorded or _agree(self._recorded[OWN], self._recorded[WHOLE]):
            self._runs.recordings.remove(OWN)
            shutil.rmtree(self._path(OWN))
        return True

    def _run_unobserved(self) -> bool:
        """Returns whether the model ran through.

        The user's own program is the one to repeat, if it has a backward pass. But if the recording failed,
        the plain run must show whether observing was the cause, and so may differ in nothing else.
        """
        has_backward = any(parameter.requires_grad for parameter in self._placed.model.parameters())
        repeats_own = self._has_own_program and has_backward and LAYERS in self._recorded
        stepper = self._own if repeats_own else self._stepper
        if not self._repeat(stepper, self._baseline(stepper)):
            return repeats_own and self._needs_input_gradients(PLAIN) and self._run_unobserved()
        self._run_further_checks(stepper)
        self._repeated = stepper
        if self._placed.source.seen and not self._stage(PLAIN, "running plainly", self._account_for_the_loop):
            return False
        if self._has_own_program and not repeats_own and self._placed.execution.sees_ops:
            run = functools.partial(self._run_plainly, self._own, "the run without input gradients")
            return self._stage(PLAIN, "running plainly", run) or self._needs_input_gradients(PLAIN)
        return True

    def _account_for_the_loop(self) -> None:
        """Count the watched loop's own results as one more run, if it drew the same numbers as we do."""
        seen, results = self._placed.source.seen, self._repeated.run_step(None)
        assert seen
        is_off = self._placed.dropout_rates or self._placed.has_fused_dropout
        # A kernel may draw from a state of its own, as cuDNN's RNNs do, so equal states prove nothing then.
        seen.is_compared = seen.drew_alike(self._placed.model) and not is_off
        if seen.is_compared:
            results.tensors.update(
                {key: theirs for key, theirs in seen.results.items() if key in results.tensors}
            )
            self._account_for("the loop itself", results, self._repeated)
        elif self._placed.draws == "replayed":
            seen.is_unmatched = True
        else:
            self._placed.note(
                "The loop drew other random numbers than its copy, so only the copy was checked."
            )

    def _train(self) -> bool:
        """Run the step that training goes on from, and its update. Returns False if the step raised."""

        def run() -> None:
            results = self._repeated.run_step(None)
            self._account_for("the run that training goes on from", results, self._repeated)
            self._runs.loss = None if results.loss is None else float(on_cpu(results.loss))

        def update() -> None:
            assert self._finish_step
            self._stepper.journal.write(call=[ROOT, 0], phase="update")
            self._finish_step()
            self._runs.is_finished = True

        if self._finish_step and self._stage(PLAIN, "running plainly", run):
            self._stage(UPDATE, "updating the weights", update)
        return PLAIN not in self._runs.failures

    def _needs_input_gradients(self, stage: str) -> bool:
        """Whether the stage failed for want of input gradients. If so, all later runs ask for them."""
        failures = self._runs.failures
        if LOST in failures or not _ASKS_FOR_A_GRADIENT.search(failures[stage].error):
            return False
        del failures[stage]
        self._has_own_program = False
        return True

    def _stage(self, name: str, activity: str, action: Callable[[], Any]) -> bool:
        """Run `action`, and note its failure under `name`. Returns whether it ran through."""
        failures = self._runs.failures
        if LOST in failures:
            return False
        self._runs.stages += [] if name in self._runs.stages else [name]
        save_summary(self._folder, self._summary)
        self._stepper.journal.begin(activity)
        self._stepper.journal.write(stage=name)
        failure = failure_of(self._stepper, action)
        if failure:
            failures[name] = failure
            if devices.of(self._placed.device).is_broken:
                failures[LOST] = failure
        save_summary(self._folder, self._summary)
        return not failure

    def _record(self, stepper: Stepper, name: str, units: Sequence[str]) -> bool:
        def run() -> None:
            self._recorded[name] = record(stepper, self._path(name), units, self._logs)

        if LOST not in self._runs.failures:
            self._runs.recordings.append(name)
        return self._stage(name, _RECORDING[name], run)

    def _baseline(self, stepper: Stepper) -> Digests:
        """The recorded run that is most like the plain ones."""
        names = [name for name in self._runs.recordings if name in self._recorded]
        names = [name for name in names if name != OWN or not stepper.adds_input_gradients]
        if not names:
            return {}
        self._strays = Strays(Recording(self._path(names[-1])), self._recorded[names[-1]])
        return self._recorded[names[-1]]

    def _repeat(self, stepper: Stepper, observed: Digests) -> bool:
        job = self._placed.job
        repeats, is_wanted = job.repeats, bool(job.end_to_end or job.save_trace or job.export_recorder)

        def run(name: str) -> None:
            self._plain.append(self._run_plainly(stepper, name, keeps=is_wanted and not self._plain))

        if not self._stage(PLAIN, "running plainly", functools.partial(run, "the unobserved run")):
            return False
        # An observed run counts as one of the repeats, unless observing may be what changed the bits.
        wanted = repeats - 1 if _agree(self._plain[0], observed) else repeats
        for name in (f"repeat {number} of {wanted}" for number in range(2, wanted + 1)):
            if not self._stage(PLAIN, f"running {name}", functools.partial(run, name)):
                return False
        counted = [*self._plain, observed][:repeats]
        distinct = (Distinct(key, len({run.get(key) for run in counted})) for key in counted[0])
        self._runs.runs, self._runs.distinct = len(counted), [each for each in distinct if each.values > 1]
        return True

    def _run_plainly(self, stepper: Stepper, run: str, keeps: bool = False) -> Digests:
        """Run a step unobserved. With `keeps`, its results are stored for the end-to-end comparison."""
        results = stepper.run_step(None)
        if keeps:
            with Writer(self._path(PLAIN)) as writer:
                for key, tensor in results.for_end_to_end().items():
                    writer.add(key, tensor)
        return self._account_for(run, results, stepper)

    def _account_for(self, run: str, results: Results, stepper: Stepper) -> Digests:
        digests = results.digests()
        if self._strays:
            self._strays.add(run, results, digests, stepper.input_gradients)
        return digests

    def _locate_variation(self) -> None:
        def run() -> None:
            self._runs.variation = locate_variation(self._stepper, Recording(self._path(LAYERS)))

        self._stage(VARIATION, "finding where the runs begin to differ", run)

    def _run_further_checks(self, repeated: Stepper) -> None:
        """Each is a stage that runs the model some more, if the job and the recording call for it."""
        placed, job, runs, stepper = self._placed, self._placed.job, self._runs, self._stepper
        is_eager, has_layers = placed.execution.sees_ops, LAYERS in self._recorded

        if (placed.dropout_rates or not is_eager) and job.backward and job.mode == "train":
            runs.masks = self._result_of(MASKS, "checking dropout's masks", check_masks, repeated)
        if MASKS in runs.failures:  # the weights that we moved may be the cause, so it is no crash
            runs.masks = MaskCheck(error=runs.failures.pop(MASKS).last_line)

        recorded = self._logs.get(self._path(LAYERS))
        if has_layers and recorded and any(call.is_recomputed for call in recorded.calls):
            activity = "checking what its checkpoints compute"
            runs.recomputed = self._result_of(RECOMPUTATION, activity, first_other_result, stepper)

        if has_layers and placed.draws != "replayed" and builds.may_differ(job):
            runs.dropouts = self._result_of(DROPOUTS, "listing its dropout", list_dropouts, stepper)

        may_draw_otherwise = builds.may_differ(job) or placed.device.type != "cpu"
        if has_layers and is_eager and may_draw_otherwise and self._has_recorded_draws():
            runs.draws = self._result_of(
                DRAWS, "checking that its random numbers change", list_draws, stepper
            )

        is_converted = not is_eager or self._summary.side.self_compiled
        if is_converted and job.mode == "train" and not placed.source.seen:
            activity = "checking the strength of its dropout"
            runs.scatter = self._result_of(SCATTER, activity, other_scatter, repeated)

        if job.check_overwrites:
            found = self._result_of(kernel_checks.STAGE, "calling the model twice", find_overwrites, stepper)
            runs.overwrites = found or []

    def _has_recorded_draws(self) -> bool:
        return any(key.role == "draw" for key in Recording(self._path(LAYERS)).entries)

    def _result_of(
        self, name: str, activity: str, check: Callable[[Stepper], _Found], stepper: Stepper
    ) -> _Found | None:
        """Run `check` as a stage. None if the stage failed."""
        found: list[_Found] = []
        self._stage(name, activity, lambda: found.append(check(stepper)))
        return found[0] if found else None

    def _path(self, recording: str) -> str:
        return os.path.join(self._folder, recording)


def _agree(run: Digests, recorded: Digests) -> bool:
    """Whether two runs gave the same bits, ignoring input gradients that only the recorded one took."""
    return run == {key: value for key, value in recorded.items() if key in run or key.role != "grad_input"}
