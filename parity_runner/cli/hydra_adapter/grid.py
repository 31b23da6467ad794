"""Expands a sweep's overrides into each job's own."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep

from ...config.axes import combinations
from ...config.validate import ConfigError
from ..keys import BLANK_MODEL, GROUPS
from .compose import Composer, plain_errors
from .overrides import key_of

MAX_JOBS = 10_000
_REFERENCE_MODEL = GROUPS["reference.model"]


@dataclass(frozen=True)
class Grid:
    axes: list[list[str]]  # for each key, its overrides; most have one
    one_at_a_time: Collection[str] = ()  # the keys whose axes are not combined with each other

    @classmethod
    def of(cls, overrides: Sequence[str], composer: Composer) -> "Grid":
        """Where a key comes twice, the later one counts."""
        with plain_errors():
            parsed = OverridesParser.create(composer.hydra.config_loader).parse_overrides(list(overrides))
            axes = list({_subject(override): _values(override) for override in parsed}.values())
            implied = _implied_presets([axis[0] for axis in axes], composer)
        return cls([[override] for override in implied] + axes)

    def refuse_too_many(self) -> None:
        if self.size > MAX_JOBS:
            raise ConfigError(f"This sweep has {self.size:,} jobs, and the limit is {MAX_JOBS:,}. Split it.")

    def axis(self, key: str) -> list[str]:
        return next((axis for axis in self.axes if key_of(axis[0]) == key), [])

    def with_axis(self, key: str, overrides: list[str]) -> "Grid":
        """It comes first, and so changes slowest."""
        others = [axis for axis in self.axes if key_of(axis[0]) != key]
        return replace(self, axes=[overrides, *others] if overrides else others)

    @property
    def size(self) -> int:
        single = [len(axis) for axis in self.axes if key_of(axis[0]) in self.one_at_a_time]
        others = [len(axis) for axis in self.axes if key_of(axis[0]) not in self.one_at_a_time]
        return (1 + sum(length - 1 for length in single)) * math.prod(others)

    def jobs(self) -> list[list[str]]:
        self.refuse_too_many()
        single = [axis[0] for axis in self.axes if key_of(axis[0]) in self.one_at_a_time]
        return list(map(_composable, combinations({axis[0]: axis for axis in self.axes}, single)))

    def sample(self) -> Iterator[list[str]]:
        """A few jobs that use every value between them, as composing all would keep a big sweep waiting."""
        axes = [_telling(axis) for axis in self.axes]
        for index in range(max(map(len, axes), default=1)):
            yield _composable([axis[index % len(axis)] for axis in axes])


def _subject(override: Override) -> str:
    """Two maps for one key are merged, so neither replaces the other."""
    return str(override.input_line) if isinstance(override.value(), dict) else override.get_key_element()


def _implied_presets(overrides: list[str], composer: Composer) -> list[str]:
    """The presets that `model.path` and `reference.model.*` need, unless a config file chose others."""
    names = {key_of(override) for override in overrides}
    wanted: dict[str, tuple[str | None, str]] = {}  # by group: its default, and what to take in its place
    if "model.path" in names and "model" not in names:
        wanted["model"] = ("resnet18", "file")
    if any(name.startswith("reference.model") for name in names) and _REFERENCE_MODEL not in names:
        wanted[_REFERENCE_MODEL] = (None, BLANK_MODEL)
    chosen = composer.chosen_presets(_composable(overrides)) if wanted else {}
    return [f"{group}={preset}" for group, (default, preset) in wanted.items() if chosen[group] == default]


def _values(override: Override) -> list[str]:
    line = str(override.input_line)
    if not override.is_sweep_override():
        return [line]
    if override.is_hydra_override():
        raise ConfigError(f"{line}: Hydra's own keys cannot be swept.")
    if not override.is_discrete_sweep():
        raise ConfigError(f"{line}: a sweep needs a list of values, such as 1,2,3 or range(1,4).")
    sweep = override.value()
    if isinstance(sweep, RangeSweep):
        if not sweep.step:
            raise ConfigError(f"{line}: the step cannot be 0.")
        if not ((sweep.stop or 0) - (sweep.start or 0)) / sweep.step <= MAX_JOBS:
            raise ConfigError(f"{line} has more values than a sweep may have jobs, {MAX_JOBS:,}. Split it.")
    values = [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
    if not values:
        raise ConfigError(f"{line} has no values.")
    return values


def _telling(axis: list[str]) -> list[str]:
    """If one whole number composes, all do."""
    return axis[:1] if all(override.partition("=")[2].isdecimal() for override in axis) else axis


def _composable(overrides: Sequence[str]) -> list[str]:
    """Hydra refuses null as a group's choice, and wants the group deleted."""
    if f"{_REFERENCE_MODEL}=null" in overrides:  # which has no keys, whatever the other jobs need
        overrides = [override for override in overrides if not key_of(override).startswith("reference.model")]
    nulls = {f"{group}=null": f"~{group}" for group in (_REFERENCE_MODEL, "experiment", "launcher")}
    return [nulls.get(override, override) for override in overrides]
