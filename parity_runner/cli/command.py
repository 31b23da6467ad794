"""From the words on the command line to a run, a sweep or a printed config."""

import argparse
import sys
from pathlib import Path

from ..config.validate import ConfigError, checked
from ..launch.server import warm_up
from ..sides.sides import interpreters_of
from ..wording import printable
from ..worker.protocol.errors import SetupError
from . import arguments
from .hydra_adapter.compose import Composer, plain_errors, rehearse
from .hydra_adapter.grid import Grid
from .hydra_adapter.overrides import mended
from .hydra_adapter.plan import Plan


def main(words: list[str]) -> int:
    options = arguments.parse(words)
    if options.version:
        print(arguments.version())
        return 0
    if options.cfg or options.info:
        _show(options)
        return 0
    plan = Plan.of(options.overrides, options.multirun, options.file, options.folders)
    if plan.config.export_recorder:
        return _export(plan)
    if plan.config.save_batch:
        return _save_batch(plan)

    # Only now, so that a refusal waits neither for torch nor for Arrow.
    if plan.runs_here:
        _warm_up(plan)
    from .hydra_adapter.single import run_single
    from .hydra_adapter.sweep import run_sweep

    return run_sweep(plan) if plan.is_sweep else run_single(plan)


def _export(plan: Plan) -> int:
    from ..export import export_recorder

    if plan.is_sweep:
        raise ConfigError("export_recorder packs one job, so it cannot go with a sweep.")
    job = checked(rehearse(plan.config))
    target = Path(job.export_recorder or "")
    export_recorder(job, target)
    print(f"Wrote {target}. On the other computer, run: python {target.name} NEW_FOLDER")
    return 0


def _save_batch(plan: Plan) -> int:
    from ..export import save_batch

    if plan.is_sweep:
        raise ConfigError("save_batch writes one job's batch, so it cannot go with a sweep.")
    job = checked(rehearse(plan.config))
    print(printable(f"Wrote {job.save_batch}, with {', '.join(save_batch(job))}."))
    return 0


def _warm_up(plan: Plan) -> None:
    try:
        for interpreter in interpreters_of(checked(rehearse(plan.config))):
            warm_up(interpreter)
    except (ConfigError, SetupError):  # the job reports it, with tables
        return
    # Arrow imports pandas for its first array, which takes 0.3 s: let that pass while torch is imported.
    import pyarrow

    pyarrow.array([0])


def _show(options: argparse.Namespace) -> None:
    """Of a sweep, this shows the first job."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    overrides = mended(options.overrides)
    composer = Composer(options.file, options.folders)
    overrides = next(Grid.of(overrides, composer).sample())
    with plain_errors():
        if options.cfg:
            composer.hydra.show_cfg(composer.name, overrides, options.cfg, options.package, options.resolve)
        else:
            composer.hydra.show_info(options.info, composer.name, overrides)
