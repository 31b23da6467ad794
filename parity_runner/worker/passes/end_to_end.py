"""How far apart the two sides' results are when each runs on its own, with no anchoring."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

import torch

from ..algebra.decomposition import Decomposition
from ..algebra.stored import take_choice
from ..base import compat
from ..base.recording import Recording
from ..base.statistics import measure, measure_exact
from ..base.tensors import dense, dtype_name, on_cpu
from ..observe.calls import Call
from ..observe.observer import Listener
from ..protocol import trace
from ..protocol.keys import GRADIENT_ROLES, ROOT, STEP, CallId, Key, Phase
from ..protocol.measurements import EndToEndRow
from ..protocol.messages import Differences, FreeRunSetting
from ..step.failure import failure_of
from ..step.paged_weights import replacing_gradients
from ..step.step import Stepper
from .replayer import recorded_epsilon_dtype, take_draw
from .top_tokens import top_tokens

_LOSS = Key(ROOT, 0, "loss", "0")


class SharedDraws(Listener):
    """Gives a run the candidate's random draws and nothing else, and counts the decisions that differ."""

    wants_gradients = False

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.flipped = 0
        self.found_all = True  # whether the recording had every call, epsilon and draw asked of it

    def watches(self, call: CallId) -> bool:
        self.found_all &= call in self._recording.calls
        return call in self._recording.calls

    def epsilon_dtype(self, call: Call) -> str | None:
        dtype = recorded_epsilon_dtype(self._recording, call)
        self.found_all &= dtype is not None
        return dtype

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        self.found_all &= take_draw(self._recording, key, tensor)

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        recorded = self._recording.get(key) if cuts else None
        if recorded is not None and recorded.shape == tensor.shape:
            for cut in cuts:
                self.flipped += int(torch.count_nonzero((recorded > cut) != (tensor > cut).cpu()))

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> None:
        recorded = self._recording.get(key)
        if recorded is not None and recorded.shape == indices.shape:
            self.flipped += int(torch.count_nonzero(recorded != indices.cpu()))


class SharedChoices(SharedDraws):
    """Also takes the candidate's choice in a decomposition, as far as it is right for this run's matrix."""

    def decomposition(self, key: Key, op: Decomposition, owner: Call, phase: Phase) -> None:
        self.found_all &= take_choice(self._recording, key, op)


def for_free_run(stepper: Stepper, setting: FreeRunSetting) -> tuple[Stepper, Recording]:
    """The stepper for an unanchored run, and the recording that it takes its random draws from."""
    draws = Recording(setting.draws or os.path.join(setting.trace, trace.LAYERS))
    stepper = replace(stepper, input_gradients=setting.input_gradients, widens=setting.widens, followed=draws)
    return stepper, draws


class FreeRun:
    """The reference's own step, given the candidate's draws and free choices, and nothing else."""

    def __init__(self, stepper: Stepper, setting: FreeRunSetting) -> None:
        self.setting, self._placed = setting, stepper.placed
        stepper, recording = for_free_run(stepper, setting)
        listener = SharedChoices(recording)
        is_eager = stepper.placed.execution.sees_ops
        observer = stepper.observer(listener, ()) if is_eager else None
        self._results: dict[Key, torch.Tensor] = {}
        self._opened: Recording | None = None
        self._dropped: dict[Key, EndToEndRow] = {}
        placed = self._placed
        with replacing_gradients(placed.pager, placed.parameters_in(placed.model), self._compare_and_drop):
            self.failure = failure_of(
                stepper,
                lambda: self._results.update(stepper.run_step(observer, with_state=False).for_end_to_end()),
            )
        self.found_all = listener.found_all
        is_counted = is_eager and not setting.draws and recording.header.saw_ops and compat.CAN_WATCH_OPS
        self._flipped = listener.flipped if is_counted else None

    @property
    def _plain(self) -> Recording:
        self._opened = self._opened or Recording(os.path.join(self.setting.trace, trace.PLAIN))
        return self._opened

    def _compare_and_drop(self, name: str, gradient: torch.Tensor) -> torch.Tensor | None:
        """Compare a large gradient now, to free it. If more is added to it, the pager reruns the step."""
        key = Key(ROOT, 0, "param_grad", name)
        stand_in = self._placed.pager.paged(key, gradient.shape, None) if key in self._plain.entries else None
        if stand_in is not None:
            self._dropped[key] = _row(key, self._plain[key], gradient)
        return stand_in

    def against_plain_run(self) -> Differences:
        if self.failure:
            return Differences(failure=self.failure)
        plain, pager = self._plain, self._placed.pager
        # A gradient that only the recorded run has is a stray, and says nothing of drift.
        layers = Recording(os.path.join(self.setting.trace, trace.LAYERS))
        strays = {key._replace(module=ROOT) for key in layers.entries if key.is_result} - set(plain.entries)
        results = {key: tensor for key, tensor in self._results.items() if key not in strays}
        if layers.header.is_partial:  # it has only the results that pair up
            results = {key: tensor for key, tensor in results.items() if key in plain.entries}
        tokens = top_tokens(self._placed, plain, self._results)
        known = {
            key: row for key, row in self._dropped.items() if key in results and pager.is_away(results[key])
        }
        rows = _end_to_end(plain, results, known)
        # The plain run may have asked for fewer inputs' gradients, and then the recorded run's stand in.
        whole = os.path.join(self.setting.trace, trace.WHOLE)
        recorded = Recording(whole) if os.path.isdir(whole) else layers
        for key in sorted(key for key in strays if key.role == "grad_input" and key in self._results):
            rows.append(_row(key, recorded.get(key._replace(module=STEP)), dense(self._results[key])))
        compared = self._placed.partners.compared_among(row.key.name for row in rows)
        rows = [row for row in rows if row.key.role != "param_grad" or row.key.name in compared]
        for row in (row for row in rows if row.key.role in GRADIENT_ROLES):
            row.max_abs /= self._placed.job.loss_scale or 1
        losses = [
            float(on_cpu(side[_LOSS])) for side in (plain, results) if _LOSS in {*plain.entries} & {*results}
        ]
        return Differences(rows, self._flipped, top_tokens=tokens, losses=losses)


def _end_to_end(
    candidate: Recording, reference: dict[Key, torch.Tensor], known: dict[Key, EndToEndRow]
) -> list[EndToEndRow]:
    rows = []
    for key in dict.fromkeys([*reference, *candidate.entries]):
        theirs = candidate.get(key)
        ours = dense(reference[key]) if key in reference else None
        if theirs is None and key.role != "param_grad":  # not asked for, or already reported by the replay
            continue
        if key.role != "output":  # a missing gradient is a gradient of zeros
            theirs = torch.zeros_like(ours).cpu() if theirs is None and ours is not None else theirs
            ours = torch.zeros_like(theirs) if ours is None and theirs is not None else ours
        rows.append(known.get(key) or _row(key, theirs, ours))
    return rows


def _row(key: Key, theirs: torch.Tensor | None, ours: torch.Tensor | None) -> EndToEndRow:
    if theirs is None or ours is None or theirs.shape != ours.shape:
        return EndToEndRow(key, math.inf)
    if not theirs.is_floating_point():
        return EndToEndRow(key, measure_exact(theirs, ours).max_abs, exact=True)
    found = measure(theirs, ours, dtype_name(theirs))
    energy = found.scales[0] ** 2 * ours.numel()
    max_abs = math.inf if found.has_one_sided_extremes else found.max_abs
    is_spoilt = bool(found.shared_nan or found.shared_infinite)
    return EndToEndRow(
        key, max_abs, found.rms**2 * energy, found.signal**2 * energy, is_spoilt_in_both=is_spoilt
    )
