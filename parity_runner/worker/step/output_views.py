"""The reference's outputs under the candidate's names, and in its layout."""

from __future__ import annotations

from typing import Any, Callable, Dict

import torch

from ..base import compat
from ..base.recording import Recording
from ..observe.outputs import leaves_of


class Renamed(Dict[str, Any]):
    """The outputs as the candidate has them. A model's own loss takes the `original`."""

    original: Any


class OutputViews:
    def __init__(self, stored: Recording) -> None:
        """Each entry is one of the candidate's outputs: the places of its values in our output `source`."""
        self._views = [(key.name, entry, stored[key]) for key, entry in stored.entries.items()]

    def around(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._renamed(model(*args, **kwargs))

    def _renamed(self, output: Any) -> Renamed:
        own, renamed = dict(leaves_of(output)), Renamed()
        for name, entry, places in self._views:
            source = own[entry["source"]]
            if entry["is_as_it_lies"]:
                renamed[name] = (
                    source
                    if list(source.shape) == entry["their_shape"]
                    else source.reshape(entry["their_shape"])
                )
            else:
                with compat.unobserved():
                    places = places.to(source.device)
                renamed[name] = torch.take(source, places)
        taken = {entry["source"] for _, entry, _ in self._views}
        renamed.update(
            {name: leaf for name, leaf in own.items() if name not in taken and name not in renamed}
        )
        renamed.original = output
        return renamed
