"""Making a loop's update again in float64, and judging what the optimizer left."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...comparison.checks.updates import Update, update_request
from ...sides.sides import script_runner
from ...worker.base.recording import Writer
from ...worker.protocol import thresholds
from ...worker.protocol.measurements import UpdateRow
from ...worker.protocol.records import Description
from ...worker.protocol.schema import Job
from ...worker.setup import environment
from ...worker.training.optimizers import weights_of
from ...worker.training.trainer import Trainer
from ...worker.training.update_record import AFTER, write_end, write_start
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

    epsilons = seen.epsilons()

    def reference() -> Trainer:
        return replace(trainer(seen.in_float64()), epsilons=epsilons)

    with tempfile.TemporaryDirectory() as scratch:
        with Writer(scratch) as writer:
            write_start(trainer(seen.as_it_was()), writer)
            seen.choices.write(writer)
            write_end(trainer(optimizer), writer, is_skipped=False)
        request = update_request(Path(scratch), job.tolerance, modules, folder)
        replay = UpdateReplay(reference(), request, reference)
        replay.run()
        replay.reply.keeps_state_outside |= _copies_step_otherwise(seen, optimizer, labels, replay.reply.rows)
        setup = job.setup
        recipe = recipe_for("optimizer_class", type(optimizer), folder) if folder else None
        side = Description(setup, environment.describe(setup), {}, True, [], recipe, [])
        run_script = script_runner("candidate", job, job.setup, job.model, Path(scratch))
        for found in Update(request, replay.reply, job.tolerance).findings(
            findings.result.calls, side, job, run_script
        ):
            findings.result.take(found)
    return any(row.moving for row in replay.reply.rows)


def _copies_step_otherwise(
    seen: SeenUpdate, optimizer: Any, labels: list[str], rows: list[UpdateRow]
) -> bool:
    """Whether a weight is wrong, and a copy in the same dtypes fails to repeat that.

    The copy then lacks something, such as state under a weight's address, and so does the reference.
    """
    wrong = {
        row.weight: row.statistics.max_abs for row in rows if row.role == AFTER and row.error > row.allowance
    }
    if not wrong:
        return False
    pairs = zip(labels, weights_of(optimizer), seen.weights_after_a_copys_step(), strict=True)
    with torch.no_grad():
        return all(
            float((ours - theirs).abs().max()) > thresholds.MOST * wrong[label]
            for label, ours, theirs in pairs
            if label in wrong
        )
