"""How far apart the two sides' results are when each runs on its own, with no anchoring."""

from __future__ import annotations

import math
import os
from dataclasses import replace

import torch

from ..base import compat
from ..base.recording import Recording
from ..base.statistics import measure, measure_exact
from ..base.tensors import dense, dtype_name, on_cpu
from ..protocol import trace
from ..protocol.keys import GRADIENT_ROLES, ROOT, STEP, Key
from ..protocol.measurements import EndToEndRow
from ..protocol.messages import Differences, FreeRunSetting
from ..protocol.tokens import TokenRow
from ..step.failure import failure_of
from ..step.paged_weights import replacing_gradients
from ..step.step import Stepper
from .rounded_run import with_round_off
from .scores import Scores, find_scores, token_rows
from .shared_draws import SharedChoices

_LOSS = Key(ROOT, 0, "loss", "0")


def for_free_run(stepper: Stepper, setting: FreeRunSetting) -> tuple[Stepper, Recording]:
    """The stepper for an unanchored run, and the recording that it takes its random draws from."""
    draws = Recording(setting.draws or os.path.join(setting.trace, trace.LAYERS))
    stepper = replace(stepper, input_gradients=setting.input_gradients, widens=setting.widens, followed=draws)
    return stepper, draws


class FreeRun:
    """The reference's own step, given the candidate's draws and free choices, and nothing else."""

    def __init__(self, stepper: Stepper, setting: FreeRunSetting) -> None:
        self.setting, self._stepper, self._placed = setting, stepper, stepper.placed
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
        scores = find_scores(self._placed, self._results, layers.header.continuations)
        tokens = self._tokens(scores) if scores else []
        return Differences(rows, self._flipped, None, tokens, scores.key.name if scores else None, losses)

    def _tokens(self, scores: Scores) -> list[TokenRow]:
        theirs = self._plain.get(scores.key)
        if theirs is None or theirs.shape != self._results[scores.key].shape:
            return []
        ours = self._results[scores.key]
        # An early run read the recording before it was whole.
        stepper, recording = for_free_run(self._stepper, self.setting)
        return token_rows(scores, theirs, ours, with_round_off(stepper, recording, scores.key))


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
