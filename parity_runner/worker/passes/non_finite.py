"""Following NaNs and infinities from the call that made them to the calls that received them."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterator

from ..base.recording import Recording
from ..protocol.keys import GRADIENT_ROLES, STEP, CallId, Key
from ..protocol.measurements import Measurement, SharedNan
from .pair import Pair

_PHASES = ("forward", "backward")


class NonFinite:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._names: dict[int, list[Key]] = defaultdict(list)  # of each stored tensor, by offset
        for key, entry in recording.entries.items():
            if 0 not in entry["shape"]:
                self._names[entry["offset"]].append(key)
        self._received_one_sided: set[tuple[CallId, str]] = set()
        self._shared_start: Pair | None = None

    def excuses(self, pair: Pair, statistics: Measurement | None) -> bool:
        """Whether the pair's NaNs differ only after its call was given a NaN that the candidate made.

        Kernels differ in how they spread a NaN, and only the first is at fault. Pairs must come in order.
        """
        if statistics is None or not statistics.has_extremes or pair.recorded is None:
            return False
        was_given = (pair.owner, pair.phase) in self._received_one_sided
        differs = bool(statistics.non_finite or statistics.overflow)
        if (was_given or differs) and not bool((pair.recorded.double().abs() < float("inf")).all()):
            offset = self._recording.entries.get(pair.key, {}).get("offset", -1)
            for key in self._names.get(offset, ()):
                self._received_one_sided.update(self._receivers(key))
        if statistics.shared_nan and not was_given and self._shared_start is None:
            self._shared_start = pair._replace(recorded=None, computed=pair.computed.new_empty(0))
        return was_given and differs

    def _receivers(self, key: Key) -> Iterator[tuple[CallId, str]]:
        callers = list(self._callers(key.call))
        if key.role == "input":
            yield from ((key.call, phase) for phase in _PHASES)
        elif key.role == "output":
            yield key.call, "backward"
            yield from ((caller, phase) for caller in callers[:1] for phase in _PHASES)
        elif key.role == "grad_output":
            is_given = key.differentiated.role == "output"
            yield from ((call, "backward") for call in ([key.call] if is_given else callers[:1]))
        elif key.role in GRADIENT_ROLES:  # a share, which one of its callers adds to others
            yield from ((caller, "backward") for caller in callers)

    def _callers(self, call: CallId) -> Iterator[CallId]:
        parent = self._recording.call(call).parent
        if parent:
            yield parent
            yield from self._callers(parent)

    def shared_nan(self) -> SharedNan | None:
        start = self._shared_start
        if start is None:
            return None
        is_given = start.key.role == "input" and start.key.call == start.owner
        shares = self._share_in(("output",)), self._share_in(GRADIENT_ROLES)
        return SharedNan(start.owner, start.phase, is_given, *shares)

    def _share_in(self, roles: tuple[str, ...]) -> float:
        keys = [key for key in self._recording.entries if key.module == STEP and key.role in roles]
        results = [self._recording[key] for key in keys if "float" in self._recording.entries[key]["dtype"]]
        spoilt = sum(int((result.double() != result.double()).sum()) for result in results)
        return spoilt / max(1, sum(result.numel() for result in results))
