"""The worker processes of one side's ranks, asked as if they were one."""

import select
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..worker.protocol.codec import decoded
from ..worker.protocol.messages import Open, Reply, Request
from ..worker.protocol.ranks import RankReply, is_collective
from ..worker.protocol.records import Failure
from .workers import POLL_S, ProcessWorker, Progress, Worker, WorkerLost

_SETTLING_S = 1.0  # after one rank fails, the others have come to rest if they stand still for this long
_LONGEST_SETTLING_S = 5.0


class RanksLost(WorkerLost):
    def __init__(self, role: str, failure: Failure, is_unanimous: bool) -> None:
        super().__init__(role, failure)
        self.is_unanimous = is_unanimous  # every rank raised


class RankGroup(Worker):
    """Each request goes to every rank, and the reply is the first rank's. A failure on one ends them all."""

    def __init__(self, role: str, ranks: Sequence[ProcessWorker], progress: Progress) -> None:
        self._role, self._ranks, self._progress = role, ranks, progress

    @property
    def is_alive(self) -> bool:
        return all(rank.is_alive for rank in self._ranks)

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()

    def wait_for(self, entry: str) -> Any:
        return self._ranks[0].wait_for(entry)

    def send(self, request: Request[Reply]) -> Callable[[], Reply]:
        own: list[Any] = [
            replace(request, rank=n) if isinstance(request, Open) else request
            for n in range(len(self._ranks))
        ]
        receivers = {number: rank.send(own[number]) for number, rank in enumerate(self._ranks)}

        def receive() -> Reply:
            try:
                return self._receive(receivers)
            except BaseException:
                self.close()  # the others may wait in a collective forever
                raise

        return receive

    def _receive(self, pending: dict[int, Callable[[], Reply]]) -> Reply:
        replies: dict[int, Reply] = {}
        failures: dict[int, Failure] = {}
        last_moves, moved_at, failed_at = None, time.monotonic(), 0.0
        while pending:
            select.select([self._ranks[rank].channel for rank in pending], [], [], POLL_S)
            for rank in [rank for rank in pending if self._ranks[rank].is_ready]:
                try:
                    reply = replies[rank] = pending.pop(rank)()
                    failure = reply.failure if isinstance(reply, RankReply) else None
                except WorkerLost as lost:
                    failure = lost.failure
                if failure:
                    failures[rank], failed_at = failure, failed_at or time.monotonic()
            moves, positions = zip(*(rank.journal() for rank in self._ranks), strict=True)
            now = time.monotonic()
            if moves != last_moves:
                last_moves, moved_at = moves, now
                self._progress(f"{self._role}: {positions[0].get('activity', 'starting')}")
            patience = max((self._ranks[rank].patience(positions[rank]) for rank in pending), default=0.0)
            if failures and (now - moved_at > _SETTLING_S or now - failed_at > _LONGEST_SETTLING_S):
                break
            if pending and not failures and now - moved_at > patience:
                failures = _hang_among({rank: positions[rank] for rank in pending}, patience)
                break
        if failures:
            raise self._lost(failures, {rank: positions[rank] for rank in pending})
        return replies[0]

    def _lost(self, failures: dict[int, Failure], waiting: dict[int, dict[str, Any]]) -> RanksLost:
        """The others raise when a rank dies, so a death is the cause. Otherwise the first failure is."""
        rank = next((rank for rank, each in failures.items() if each.cause == "died"), next(iter(failures)))
        stands = {
            **dict.fromkeys(range(len(self._ranks)), "had finished"),
            **{each: f"stood {_place(position)}" for each, position in waiting.items()},
            **{
                each: f"{failure.cause} {_place(vars(failure))}"
                for each, failure in failures.items()
                if failure.cause != "hung"
            },
        }
        sentences = [f"Rank {each} {words}." for each, words in stands.items()]
        failure = replace(failures[rank], rank=rank, stands=" ".join(sentences))
        is_unanimous = [each.cause for each in failures.values()] == ["raised"] * len(self._ranks)
        return RanksLost(self._role, failure, is_unanimous)


def _hang_among(waiting: dict[int, dict[str, Any]], patience: float) -> dict[int, Failure]:
    """A rank in a collective only waits for the others, so one that stands elsewhere is to blame."""
    rank = min(waiting, key=lambda each: is_collective(waiting[each].get("op")))
    error = f"No rank made progress for {patience:.4g} s (the `timeout` key)."
    return {rank: decoded(Failure, {**waiting[rank], "cause": "hung", "error": error})}


def _place(position: dict[str, Any]) -> str:
    module, phase = (position.get("call") or [""])[0], position.get("phase")
    op = f"in {position['op']}, " if position.get("op") else ""
    if module and phase:
        return f"{op}in the {phase} pass of `{module}`"
    return f"{op}in the step's own code" if position.get("stage") else f"{op}while {position.get('activity')}"
