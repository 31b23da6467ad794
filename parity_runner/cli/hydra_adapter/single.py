"""Runs one job in its Hydra output folder."""

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import run_job
from hydra.types import HydraContext

from ...views.progress import progress
from ...views.terminal import print_run
from ..output import conclude, created
from .compose import plain_errors
from .plan import Plan
from .task import JobOutcome, Task


def run_single(plan: Plan) -> int:
    config, name = plan.config, plan.composer.name
    with plain_errors():
        created(config.hydra.run.dir)
        context = HydraContext(plan.composer.hydra.config_loader, Callbacks(config))
    context.callbacks.on_run_start(config=config, config_name=name)
    with progress() as show:
        returned = run_job(Task(progress=show), config, "hydra.run.dir", None, context)
    context.callbacks.on_run_end(config=config, config_name=name, job_return=returned)

    outcome: JobOutcome = returned.return_value
    assert outcome.tables is not None
    print_run(outcome.tables, None if outcome.write_error else outcome.folder)
    return conclude(outcome.tables, outcome.write_error)
