"""The reference's outputs under the candidate's names, and in its layout."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..base import compat
from ..base.recording import Recording
from ..observe.outputs import as_tensor, leaves_of


class OutputViews:
    def __init__(self, stored: Recording) -> None:
        """Each entry is one of the candidate's outputs: the places of its values in our output `source`."""
        self._views = [(key.name, entry, stored[key]) for key, entry in stored.entries.items()]
        self._original: list[Any] = []

    def around(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._renamed(model(*args, **kwargs))

    def original(self) -> Any:
        """The last output as the model gave it, for a loss of its own. It is then let go."""
        return self._original.pop()

    def _renamed(self, output: Any) -> Any:
        own, renamed, self._original = dict(leaves_of(output)), {}, [output]
        for name, entry, places in self._views:
            source: Any = own[entry["source"]]
            source = source if isinstance(source, torch.Tensor) else as_tensor(source)  # such as a flag
            if entry["is_as_it_lies"]:
                renamed[name] = (
                    source
                    if list(source.shape) == entry["their_shape"]
                    else source.reshape(entry["their_shape"])
                )
            else:
                with compat.unobserved():
                    places = places.to(source.device)
                renamed[name] = torch.take(source, places).masked_fill(places < 0, 0)
        taken = {entry["source"] for _, entry, _ in self._views}
        renamed.update(
            {name: leaf for name, leaf in own.items() if name not in taken and name not in renamed}
        )
        return renamed["0"] if list(renamed) == ["0"] and self._views[0][1]["is_bare"] else renamed
