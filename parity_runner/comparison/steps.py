"""A job's steps: giving the sides their weights, comparing each step, and taking all sides on to the next."""

import shutil
from pathlib import Path

from ..sides.room import RoomCheck
from .bench import Bench
from .drift import FreeTraining
from .explain.culprits import Culprits
from .history import History
from .micro_batches import share_batch_layout
from .plan import run_plan
from .result import Result
from .step import Step


class Steps:
    def __init__(self, bench: Bench, history: History, output_dir: Path | None) -> None:
        self._bench, self._candidate, self._history = bench, bench.candidate, history
        self._output_dir, self._scratch = output_dir, bench.scratch

    def run(self, room: RoomCheck, varies_all: bool) -> None:
        """Compare each step. `varies_all` is as in `Correspondence.between`."""
        bench, history = self._bench, self._history
        self._enter(1)
        loaded = self._candidate.load(bench.reference, room, lambda: self._pair_up(varies_all))
        self._describe_sides()  # a large model loads without pairing
        history.latest.batch_size = loaded.batch_size
        history.latest.notes += loaded.workload_notes
        opening_notes, of_batch = history.latest.notes, share_batch_layout(bench)
        free = self._prepare_training()
        for number in range(1, bench.job.steps + 1):
            if number > 1:
                self._go_on(number)
            result, is_explained = history.latest, not history.has_failed
            result.notes = list(opening_notes)
            result.culprits = Culprits(self._output_dir if is_explained else None, is_explained)
            result.take(of_batch)
            try:
                run_plan(Step(bench, result, loaded, free))
            finally:
                self._candidate.finish_step()
            if result.crash or result.error:
                break

    def _enter(self, number: int) -> None:
        self._bench.scratch, self._bench.sides.step = self._scratch / f"step-{number}", number
        self._bench.scratch.mkdir()

    def _pair_up(self, varies_all: bool) -> None:
        self._describe_sides()  # already now, so that the report has them if pairing or loading fails
        self._bench.pair_up(varies_all)

    def _describe_sides(self) -> None:
        result = self._history.latest
        sides = {"candidate": self._candidate.description, "reference": self._bench.reference.description}
        result.notes = [note for side in sides.values() for note in side.notes]
        result.environments.update({role: side.environment for role, side in sides.items()})

    def _prepare_training(self) -> FreeTraining | None:
        bench, job = self._bench, self._bench.job
        if job.steps > 1:
            bench.start_followers()
        if not job.trains_freely:
            return None
        free = FreeTraining(bench, self._scratch / "free")
        self._history.notes = free.notes
        return free

    def _go_on(self, number: int) -> None:
        bench, earlier, earlier_scratch = self._bench, self._history.latest, self._bench.scratch
        self._history.begin(Result(number, batch_size=earlier.batch_size, environments=earlier.environments))
        self._enter(number)
        self._candidate.go_on(number, bench.reference, bench.followers)
        shutil.rmtree(earlier_scratch)
