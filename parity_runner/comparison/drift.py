"""How far the sides drift apart when each trains freely, beside how far round-off alone takes a run."""

from dataclasses import replace
from pathlib import Path

from ..sides.sides import Side, arbiter_for
from ..worker.protocol import trace
from ..worker.protocol.formats import Precision
from ..worker.protocol.messages import FreeRunSetting, Trained, TrainFreely
from .bench import Bench
from .result import Drift

_TWINS = 2  # each costs a model in float64, and one alone may be spared by luck


class FreeTraining:
    """Trains a copy of the reference on its own, and twins that get the candidate's amount of round-off."""

    def __init__(self, bench: Bench, folder: Path) -> None:
        """Start the sides, during the candidate's first step. `folder` is for the copy's latest weights."""
        job, self._folder = bench.job, str(folder)
        setup = job.reference.setup
        setups = {"free reference": setup, **{f"twin {n + 1}": arbiter_for(setup) for n in range(_TWINS)}}
        sides = [bench.loaded(role, each, of_reference=True, trains=True) for role, each in setups.items()]
        self._reference: Side | None = sides[0]
        self._twins = sides[1:]
        self.notes: list[str] = []

    def step(self, setting: FreeRunSetting, precision: Precision) -> Drift:
        """Train each side for one step. The twins are jittered at `precision`, the candidate's."""
        update = str(Path(setting.trace, trace.UPDATE))
        own = self._reference and self._train(self._reference, TrainFreely(setting, update, self._folder))
        if not own:
            self._reference = None
            return Drift()
        request = TrainFreely(replace(setting, widens=True), self._folder, jitter=precision)
        twins = {twin: self._train(twin, replace(request, twin=n)) for n, twin in enumerate(self._twins)}
        trained = list(filter(None, twins.values()))
        self._twins = [twin for twin, found in twins.items() if found]
        distance = max((each.distance for each in trained), default=None)
        return Drift(
            own.loss, own.distance, distance, [each.loss for each in trained if each.loss is not None]
        )

    def _train(self, side: Side, request: TrainFreely) -> Trained | None:
        """A run that raises drops out. That says nothing of the candidate."""
        trained = side.ask(request)
        if trained.failure:
            self.notes.append(f"Training freely, the {side.role} raised. {trained.failure.last_line}")
        return None if trained.failure else trained
