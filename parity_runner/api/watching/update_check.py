"""Making a loop's update again in float64, and judging what the optimizer left."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...comparison.checks.updates import Update, update_request
from ...sides.sides import script_runner
from ...worker.base.recording import Writer
from ...worker.protocol.records import Description
from ...worker.protocol.schema import Job
from ...worker.setup import environment
from ...worker.training.optimizers import weights_of
from ...worker.training.trainer import Trainer
from ...worker.training.update_record import write_end, write_start
from ...worker.training.update_replay import UpdateReplay
from .findings import StepFindings
from .recipes import recipe_for
from .seen_update import SeenUpdate


def check_update(
    seen: SeenUpdate,
    optimizer: Any,
    findings: StepFindings,
    job: Job,
    modules: list[str],
    folder: Path | None,
) -> bool:
    """Judge the update, and return whether it should have moved any weight. `folder` gets a reproducer."""
    labels = [findings.name_of(weight) for weight in weights_of(optimizer)]

    def trainer(of: Any) -> Trainer:
        return Trainer({name: [w] for name, w in zip(labels, weights_of(of), strict=True)}, of)

    with tempfile.TemporaryDirectory() as scratch:
        with Writer(scratch) as writer:
            write_start(trainer(seen.as_it_was()), writer)
            seen.choices.write(writer)
            write_end(trainer(optimizer), writer, is_skipped=False)
        request = update_request(Path(scratch), job.tolerance, modules, folder)
        replay = UpdateReplay(replace(trainer(seen.in_float64()), epsilons=seen.epsilons()), request)
        replay.run()
        setup = job.setup
        recipe = recipe_for("optimizer_class", type(optimizer), folder) if folder else None
        side = Description(setup, environment.describe(setup), {}, True, [], recipe, [])
        run_script = script_runner("candidate", job, job.setup, job.model, Path(scratch))
        for found in Update(request, replay.reply, job.tolerance).findings(
            findings.result.calls, side, job, run_script
        ):
            findings.result.take(found)
    return any(row.moving for row in replay.reply.rows)
