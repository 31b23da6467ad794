"""Expands a sweep's overrides into each job's own."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep

from ..config.validate import ConfigError
from .compose import Composer, plain_errors
from .keys import GROUPS

MAX_JOBS = 10_000
_NO_REFERENCE_MODEL = f"{GROUPS['reference.model']}=null"


@dataclass(frozen=True)
class Grid:
    axes: list[list[str]]  # for each key, its overrides; most have one

    @classmethod
    def of(cls, overrides: Sequence[str], composer: Composer) -> "Grid":
        """Where a key comes twice, the later one counts."""
        with plain_errors():
            parsed = OverridesParser.create(composer.hydra.config_loader).parse_overrides(list(overrides))
            axes = {override.get_key_element().lstrip("+"): _values(override) for override in parsed}
        grid = cls(list(axes.values()))
        if grid.size > MAX_JOBS:
            raise ConfigError(f"This sweep has {grid.size:,} jobs, and the limit is {MAX_JOBS:,}. Split it.")
        return grid

    @property
    def size(self) -> int:
        return math.prod(len(axis) for axis in self.axes)

    def jobs(self) -> list[list[str]]:
        return [_composable(overrides) for overrides in itertools.product(*self.axes)]

    def sample(self) -> Iterator[list[str]]:
        """A few jobs that use every value between them, as composing all would keep a big sweep waiting."""
        axes = [_telling(axis) for axis in self.axes]
        for index in range(max(map(len, axes), default=1)):
            yield _composable([axis[index % len(axis)] for axis in axes])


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
    return [
        f"~{override.removesuffix('=null')}"
        if override in (_NO_REFERENCE_MODEL, "experiment=null", "launcher=null")
        else override
        for override in overrides
    ]
