"""Finding the layers whose weights take no part in a step, so that nothing of theirs gets checked."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

import torch

from ..base import compat
from ..base.recording import Recording
from ..observe.observer import Observer
from ..protocol.keys import LOSS, STEP, Key, is_within, module_of
from ..step.placed_model import PlacedModel


class UnusedLayers:
    """Watches a replay's ops, since a module may use a layer's weights without calling that layer."""

    def __init__(self, placed: PlacedModel, recording: Recording) -> None:
        called = {call.module for call in recording.calls}
        self._weights: dict[str, list[torch.Tensor]] = {}  # of the modules that may be unused
        self._used: set[str] = set()
        for name, module in placed.modules.items():
            own = {f"{name}.{label}": weight for label, weight in module.named_parameters(recurse=False)}
            if name in called or any(Key(STEP, 0, "param_grad", n) in recording.entries for n in own):
                self._used.add(name)
            elif own and name != LOSS:
                self._weights[name] = list(own.values())
        self._taken: set[int] = set()

    @property
    def handlers(self) -> list[compat.OpHandler]:
        """None in the usual case, where each layer was called or got a gradient."""
        return [self._on_op] if self._weights else []

    def _on_op(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            self._taken.update(_memory_of(t) for t in compat.op_results(value) if isinstance(t, torch.Tensor))
        return proceed(op, args, kwargs)

    def found(self, observer: Observer) -> list[str]:
        """The outermost modules in which nothing was used. Call this after the replay."""
        if not self._taken:  # the ops could not be watched
            return []
        used = {*self._used, *(call.id.module for call in observer.calls)}
        for name, weights in self._weights.items():
            is_hidden = any(is_within(name, other) for other in observer.unwatched)
            if is_hidden or self._taken.intersection(map(_memory_of, weights)):
                used.add(name)
        active = {outer for name in used for outer in _path_to(name)}
        unused = (name for name in self._weights if name not in active)
        return list(dict.fromkeys(next(n for n in _path_to(name) if n not in active) for name in unused))


def _path_to(module: str) -> Iterator[str]:
    """The modules that hold this one, from the model down, and then itself."""
    if module:
        yield from _path_to(module_of(module))
    yield module


def _memory_of(tensor: torch.Tensor) -> int:
    """The same for a weight and for its `.data`."""
    return compat.storage_address(tensor) or id(tensor)
