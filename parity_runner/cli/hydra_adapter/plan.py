"""What a command line asks for. All that can be refused before a job starts is refused here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from ...config.validate import ConfigError
from ...worker.protocol.schema import Job
from ..keys import KEYS, lookup
from .compose import Composer, plain_errors, rehearse
from .grid import Grid
from .model_axes import with_each_input, with_ops_named, without_unusable_samples
from .overrides import as_typed, key_of, mended

_BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"


@dataclass(frozen=True)
class Plan:
    composer: Composer
    config: DictConfig  # the first job's, which also holds Hydra's settings
    jobs: list[list[str]]  # each job's overrides
    is_sweep: bool

    @classmethod
    def of(
        cls,
        words: Sequence[str],
        multirun: bool = False,
        file: Path | None = None,
        folders: Sequence[Path] = (),
    ) -> "Plan":
        typed = mended(words)
        composer = Composer(file, folders)
        grid = Grid.of(typed, composer)
        config = composer.compose(next(grid.sample()))
        is_sweep = multirun or config.hydra.mode == RunMode.MULTIRUN
        if is_sweep:
            if config.hydra.sweeper._target_ != _BASIC_SWEEPER:
                raise ConfigError("Only Hydra's basic sweeper is supported: there is no score to optimise.")
            if config.hydra.sweeper.params:
                grid = Grid.of(_axes_of(config, composer) + typed, composer)
                config = composer.compose(next(grid.sample()))
            for key in config.one_at_a_time:
                lookup(key)
            grid = replace(grid, one_at_a_time=list(config.one_at_a_time))
            grid.refuse_too_many()
        elif grid.size > 1:
            name = as_typed(next(axis for axis in grid.axes if len(axis) > 1))[0].partition("=")[0]
            raise ConfigError(f"{name} has several values. Add -m to run a job for each.{_or_as_one(name)}")
        elif config.resume is not None:
            raise ConfigError("resume= skips a sweep's finished jobs, and this is not a sweep. Add -m.")
        config.hydra.mode = RunMode.MULTIRUN if is_sweep else RunMode.RUN

        others = list(grid.sample())[1:]
        _refuse_unused_paths([rehearse(config), *(rehearse(composer.compose(job)) for job in others)])
        if config.devices and any(len(axis) > 1 and key_of(axis[0]) == "device" for axis in grid.axes):
            raise ConfigError("devices= deals the jobs out to devices, so device= cannot be swept as well.")
        if is_sweep:
            first = rehearse(config)
            grid = without_unusable_samples(with_ops_named(grid, first), first)
        jobs = with_each_input(grid.jobs(), composer) if is_sweep else grid.jobs()
        jobs = [[override for override in job if not _is_hydras(override)] for job in jobs]
        return cls(composer, config, jobs, is_sweep)

    @property
    def runs_here(self) -> bool:
        """Whether the jobs start from this process, one by one, and not from a launcher's."""
        return not self.is_sweep or self.config.hydra.launcher._target_.endswith(".BasicLauncher")


def _or_as_one(name: str) -> str:
    return f" For a list, write {name}=[a,b]." if name in KEYS and KEYS[name].is_list else ""


def _is_hydras(override: str) -> bool:
    return key_of(override).startswith(("hydra.", "hydra/"))


def _axes_of(config: DictConfig, composer: Composer) -> list[str]:
    """Those of the config files. The command line's overrides come later, and so replace them."""
    with plain_errors():
        axes = dict(config.hydra.sweeper.params)
    return mended(f"{name}={values}" for name, values in axes.items() if not composer.file_sets(name))


def _refuse_unused_paths(jobs: Sequence[Job]) -> None:
    """Else the answer would be about resnet18, or random data, and seem to be about the user's own."""
    for key, models in (
        ("model", [job.model for job in jobs]),
        ("reference.model", [job.reference.model for job in jobs if job.reference.model]),
    ):
        if any(model.path for model in models) and all(model.name for model in models):
            raise ConfigError(f"{key}.path is read only by {key}=file, and this is {key}={models[0].name}.")
    if any(job.data.path for job in jobs) and all(job.data.source == "random" for job in jobs):
        raise ConfigError("data.path needs the kind of data too: data=images, data=mnist or data=tensors.")
