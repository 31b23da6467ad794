"""Making an update again in other ways, for the tensors that plain round-off does not explain."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Callable, Mapping, Sequence

import numpy as np
import torch

from ..arithmetic.jitter import jittering_numbers, scattered
from ..arithmetic.rounding import Rounding
from ..base import compat
from ..passes.other_choices import CHOICES, may_come_of_choice
from ..protocol import thresholds
from ..protocol.formats import FLOAT32_UNIT
from ..protocol.keys import Key
from .allowance import Change
from .choices import FollowedChoices, RepeatedChoices
from .optimizer_copies import copy_of
from .optimizers import weights_of
from .recorded_update import Disturb, RecordedUpdate
from .trainer import Trainer
from .update_record import AFTER


class UpdateTrials:
    """Reruns of one update. `unstepped` gives each a trainer whose optimizer has yet to make it."""

    def __init__(
        self, recorded: RecordedUpdate, unstepped: Callable[[], Trainer], choices: FollowedChoices
    ) -> None:
        self._recorded, self._unstepped, self._choices = recorded, unstepped, choices

    def _again(self, disturb: Disturb) -> Trainer:
        trainer = self._unstepped()
        self._recorded.load(trainer, self._recorded.given, disturb)
        return trainer

    def _step(self, trainer: Trainer, *handlers: compat.OpHandler, otherwise: int | None = None) -> None:
        has_choices = self._choices.taken or self._choices.has_cutoff
        choosing = [RepeatedChoices(self._choices, otherwise)] if has_choices else []
        with compat.handling_ops([*handlers, *choosing]):
            trainer.step_as_reference()

    def comes_out_otherwise(self, suspects: Mapping[Key, Change]) -> bool:
        """Whether the same operands give another update, as they do if state is kept where no copy has it."""
        trainer = self._again(lambda values: values)
        try:
            self._step(trainer)
        except RuntimeError:  # the original did not raise, so it uses something that its copy lacks
            return True
        again = functools.partial(self._recorded.counterpart, trainer)
        return not all(change.is_repeated_by(again(key)) for key, change in suspects.items())

    def starting_from_weights(self, updates: Sequence[Key]) -> list[Key]:
        """Those that start from the weight and not from a master of it, and so double with the weight."""
        if not updates:
            return []
        recorded, trainer = self._recorded, self._again(lambda values: values)
        for weight in weights_of(trainer.optimizer):
            weight.data.mul_(2)
        self._step(trainer)
        sizes = {key: recorded.counterpart(trainer, key).norm() for key in updates}
        return [key for key, size in sizes.items() if size > 1.5 * recorded[key].double().norm()]

    def allow_for_conditioning(self, suspects: Mapping[Key, Change]) -> None:
        """Widen allowances where the update is sensitive: terms cancel, or a sign is taken near zero."""
        for seed, sign in itertools.product(range(thresholds.JITTER_PAIRS), (1, -1)):
            waiting = {key: change for key, change in suspects.items() if change.is_beyond}
            if not waiting:
                return
            precision = max((change.precision for change in waiting.values()), key=lambda each: each.unit)
            size = (
                thresholds.NARROW_JITTER if precision.is_narrow else thresholds.WIDE_JITTER
            ) * precision.unit
            trainer = self._again(
                functools.partial(scattered, size=sign * size, generator=np.random.RandomState(seed))
            )
            starts = {key: self._recorded.counterpart(trainer, key) for key in waiting if key.role == AFTER}
            self._step(trainer)
            for key, change in waiting.items():
                change.allow_for(self._recorded.counterpart(trainer, key) - starts.get(key, 0))

    def within_float32_constants(
        self, suspects: Mapping[Key, Change], memory_of: Callable[[Key], float]
    ) -> list[Key]:
        """The suspects whose error float32 constants in the optimizer would explain.

        A capturable or fused optimizer works its bias corrections out in float32, where 1 - beta^t cancels.
        """
        moved = {key: torch.zeros(()).double() for key, change in suspects.items() if change.is_beyond}
        for seed in range(thresholds.JITTER_PAIRS if moved else 0):
            trainer = self._again(lambda values: values)
            with jittering_numbers(FLOAT32_UNIT, seed):
                self._step(trainer)
            for key, most in moved.items():
                moved[key] = torch.max(
                    most, (self._recorded.counterpart(trainer, key) - suspects[key].true).abs()
                )
        return [
            key
            for key in moved
            if suspects[key].is_within(moved[key] * thresholds.MARGIN, FLOAT32_UNIT * (1 + memory_of(key)))
        ]

    def repeated_by_rounding(self, suspects: Mapping[Key, Change]) -> list[Key]:
        """The suspects whose error returns if each op is rounded to float16, which loses Adam's epsilon."""
        narrow = [key for key in suspects if self._recorded.entries[key]["dtype"] == "float16"]
        if not narrow or not compat.CAN_WATCH_OPS:
            return []
        trainer = self._again(lambda values: values)
        self._step(trainer, Rounding(None, "float16"))
        return [key for key in narrow if suspects[key].is_near(self._recorded.counterpart(trainer, key))]

    def explained_by_choice(self, suspects: Mapping[Key, Change]) -> list[Key]:
        """The suspects whose error another decomposition could make, where the candidate's went unseen."""
        others: dict[Key, list[torch.Tensor]] = {key: [] for key in suspects if self._choices.unseen}
        for which in CHOICES if others else ():
            trainer = self._again(lambda values: values)
            self._step(trainer, otherwise=which)
            for key, found in others.items():
                found.append(self._recorded.counterpart(trainer, key))
        return [
            key for key in others if may_come_of_choice(self._recorded[key], suspects[key].true, others[key])
        ]


def copier_of(trainer: Trainer) -> Callable[[], Trainer]:
    """Its copies have the optimizer as it is now, and overwrite the trainer's own weights."""
    return functools.partial(_with_copied_optimizer, _with_copied_optimizer(trainer))


def _with_copied_optimizer(trainer: Trainer) -> Trainer:
    same_weights = {id(weight): weight for weight in weights_of(trainer.optimizer)}
    return replace(trainer, optimizer=copy_of(trainer.optimizer, same_weights))
