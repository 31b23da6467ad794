"""The stages of a candidate's trace: its recordings, its plain runs, and what those showed."""

from __future__ import annotations

import functools
import os
import re
import shutil
from typing import Any, Callable, Sequence

from ..base import devices
from ..base.recording import Recording, Writer
from ..protocol.keys import ROOT
from ..protocol.trace import LAYERS, MASKS, OWN, PLAIN, VARIATION, WHOLE, save_facts
from ..step.failure import failure_of, leave_inputs_on_cpu
from .capture import Capture, Digests
from .ledger import Strays
from .masks import check_masks

_ASKS_FOR_A_GRADIENT = re.compile(r"requires?.grad")
_RECORDING = {
    LAYERS: "recording each layer",
    WHOLE: "recording the whole program",
    OWN: "recording the whole program with its own inputs",
}


class TraceStages:
    """Record by layer and whole, run plainly, and repeat. The facts are saved after each stage."""

    def __init__(self, capture: Capture, folder: str, facts: dict[str, Any]) -> None:
        self._capture, self._folder = capture, folder
        self._stepper, self._placed = capture.stepper, capture.stepper.placed
        self._facts = {**facts, "failures": {}, "recordings": [], "distinct": [], "variation": [], "runs": 0}
        self._recorded: dict[str, Digests] = {}
        self._plain: list[Digests] = []
        self._strays: Strays | None = None
        self._has_own_program = self._placed.adds_input_gradients  # other than the one that is recorded first

    def run(self) -> None:
        if self._record_all() and self._run_unobserved():
            self._facts["strays"] = list(self._strays.rows.values()) if self._strays else None
            if LAYERS in self._recorded and self._placed.job["repeats"] > 1 and self._facts["strays"]:
                self._stage(VARIATION, "finding where the runs begin to differ", self._locate_variation)
        save_facts(self._folder, self._facts)

    def _run_unobserved(self) -> bool:
        """Returns whether the model ran through.

        The user's own program is the one to repeat, if it has a backward pass. But if the recording failed,
        the plain run must show whether observing was the cause, and so may differ in nothing else.
        """
        placed = self._placed
        has_backward = any(parameter.requires_grad for parameter in placed.model.parameters())
        repeats_own = self._has_own_program and has_backward and LAYERS in self._recorded
        with placed.with_input_gradients(placed.input_gradients and not repeats_own):
            ran_through = self._repeat(self._baseline())
            if ran_through:
                self._check_masks()
        if not ran_through:
            return repeats_own and self._needs_input_gradients(PLAIN) and self._run_unobserved()
        if self._has_own_program and not repeats_own and placed.setup["execution"] == "eager":
            with placed.with_input_gradients(False):
                run = functools.partial(self._run_plainly, "the run without input gradients")
                return self._stage(PLAIN, "running plainly", run) or self._needs_input_gradients(PLAIN)
        return True

    def _needs_input_gradients(self, stage: str) -> bool:
        """Whether that is why the stage failed. The user's own program must then ask for them too."""
        failures = self._facts["failures"]
        if "lost" in failures or not _ASKS_FOR_A_GRADIENT.search(failures[stage]["error"]):
            return False
        del failures[stage]
        self._has_own_program = False
        return True

    def _stage(self, name: str, activity: str, action: Callable[[], Any]) -> bool:
        """Returns whether it ran through."""
        failures = self._facts["failures"]
        if "lost" in failures:
            return False
        save_facts(self._folder, self._facts)
        self._stepper.journal.begin(activity)
        self._stepper.journal.write(stage=name)
        failure = failure_of(self._stepper, action)
        if failure:
            failures[name] = failure
            if devices.is_broken(self._placed.device):
                failures["lost"] = failure
        save_facts(self._folder, self._facts)
        return not failure

    def _record(self, name: str, units: Sequence[str]) -> bool:
        def record() -> None:
            self._recorded[name] = self._capture.record(os.path.join(self._folder, name), units)

        if "lost" not in self._facts["failures"]:
            self._facts["recordings"].append(name)
        return self._stage(name, _RECORDING[name], record)

    def _record_all(self) -> bool:
        """Returns whether there is any point in going on."""
        placed = self._placed
        self._record(LAYERS, placed.layer_units())
        if leave_inputs_on_cpu(self._stepper, self._facts["failures"].get(LAYERS)):
            self._facts.update(failures={}, recordings=[])
            self._record(LAYERS, placed.layer_units())
        if placed.setup["execution"] == "eager":
            if LAYERS not in self._recorded:
                self._record(WHOLE, [ROOT])
            return True
        if not self._record(WHOLE, [ROOT]):
            return False
        if not self._has_own_program:
            return True
        # A compiler makes another program of it when fewer inputs need gradients.
        with placed.with_input_gradients(False):
            if not self._record(OWN, [ROOT]) and not self._needs_input_gradients(OWN):
                return False
        if OWN not in self._recorded or _agree(self._recorded[OWN], self._recorded[WHOLE]):
            self._facts["recordings"].remove(OWN)
            shutil.rmtree(os.path.join(self._folder, OWN))
        return True

    def _baseline(self) -> Digests:
        """The recorded run that is most like the plain ones."""
        names = [name for name in self._facts["recordings"] if name in self._recorded]
        names = [name for name in names if name != OWN or not self._placed.adds_input_gradients]
        if not names:
            return {}
        self._strays = Strays(Recording(os.path.join(self._folder, names[-1])), self._recorded[names[-1]])
        return self._recorded[names[-1]]

    def _repeat(self, observed: Digests) -> bool:
        repeats = self._placed.job["repeats"]

        def run(name: str) -> None:
            self._plain.append(self._run_plainly(name, keeps=not self._plain))

        if not self._stage(PLAIN, "running plainly", functools.partial(run, "the unobserved run")):
            return False
        # An observed run counts as one of the repeats, unless observing may be what changed the bits.
        wanted = repeats - 1 if _agree(self._plain[0], observed) else repeats
        for name in (f"repeat {number} of {wanted}" for number in range(2, wanted + 1)):
            if not self._stage(PLAIN, name, functools.partial(run, name)):
                return False
        counted = [*self._plain, observed][:repeats]
        distinct = {key: len({run.get(key) for run in counted}) for key in counted[0]}
        self._facts.update(
            runs=len(counted), distinct=[[key, count] for key, count in distinct.items() if count > 1]
        )
        return True

    def _run_plainly(self, run: str, keeps: bool = False) -> Digests:
        """With nothing attached."""
        results = self._stepper.run_step(None)
        digests = results.digests()
        if keeps:
            with Writer(os.path.join(self._folder, PLAIN)) as writer:
                for key, tensor in results.for_end_to_end().items():
                    writer.add(key, tensor)
        if self._strays:
            self._strays.add(run, results, digests, self._placed.input_gradients)
        return digests

    def _locate_variation(self) -> None:
        count = max(self._placed.job["repeats"] - 1, 2)
        self._facts["variation"] = self._capture.variation(os.path.join(self._folder, LAYERS), count)

    def _check_masks(self) -> None:
        placed = self._placed
        may_hide_draws = placed.dropout_rates or placed.setup["execution"] != "eager"
        if not (may_hide_draws and placed.job["backward"] and placed.job["mode"] == "train"):
            return
        self._stage(
            MASKS, "checking dropout's masks", lambda: self._facts.update(masks=check_masks(self._stepper))
        )
        if MASKS in self._facts["failures"]:  # the weights that we moved may be the cause
            self._facts["masks"] = {"error": self._facts["failures"].pop(MASKS)["error"].splitlines()[-1]}


def _agree(run: Digests, recorded: Digests) -> bool:
    """The recorded run may have more inputs' gradients."""
    return run == {key: value for key, value in recorded.items() if key in run or key.role != "grad_input"}
