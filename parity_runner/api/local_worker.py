"""A side in the caller's own process."""

import gc
import json
import weakref
from collections.abc import Callable

from ..launch.workers import Worker
from ..worker.models import Source
from ..worker.protocol.codec import encoded
from ..worker.protocol.journal import Journal
from ..worker.protocol.messages import Reply, Request, request_from
from ..worker.requests import answer
from ..worker.session import Session


class LocalWorker(Worker):
    """Answers requests about a live model. They pass through JSON, so that both kinds behave alike."""

    def __init__(self, source: Source) -> None:
        self._session = Session(Journal(), source)
        self._weights = list(source.model.parameters())

    @property
    def is_alive(self) -> bool:
        return not self._session.is_broken

    def send(self, request: Request[Reply]) -> Callable[[], Reply]:
        received = request_from(json.loads(encoded(request.message)))
        return lambda: request.reply_from(json.loads(encoded(answer(self._session, received))))

    def close(self) -> None:
        weights = [weakref.ref(weight) for weight in self._weights]
        self._session, self._weights = Session(Journal()), []
        # A model may refer to itself. The collector goes by counts of objects, and knows nothing of sizes.
        if any(weight() is not None for weight in weights):
            gc.collect()
