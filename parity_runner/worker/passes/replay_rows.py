"""The reference's anchored replay of a whole recording, as a row of numbers for each tensor."""

from __future__ import annotations

import fnmatch
import os
from collections import defaultdict
from typing import Any, Container, Sequence

import numpy as np

from ..base.recording import Recording
from ..base.statistics import differing_signs, share_cut
from ..base.tensors import as_numbers, dtype_name, is_all_zero
from ..observe.calls import Call
from ..observe.results import chain_end
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import STEP, CallId, Key
from ..protocol.measurements import Measurement, TensorRow
from .ledger import is_accounted_for
from .non_finite import NonFinite
from .pair import Pair, statistics_of


class ReplayRows:
    def __init__(
        self, recording: Recording, closeness: Sequence[Sequence[float]], keep: Sequence[str], bitwise: bool
    ) -> None:
        """`bitwise` says whether any module is held to the very bits."""
        self._recording, self._closeness, self._bitwise = recording, closeness, bitwise
        self.non_finite = NonFinite(recording)
        self._extra_gradients: list[Pair] = []
        self.rows: list[TensorRow] = []
        self._extents = extents_in(recording)
        self._to_keep: dict[int, list[Key]] = defaultdict(list)
        for key, entry in recording.entries.items():
            if key.module != STEP and any(fnmatch.fnmatchcase(key.module, pattern) for pattern in keep):
                self._to_keep[entry["offset"]].append(key)
        self._kept: dict[Key, np.ndarray] = {}

    def see(self, pair: Pair) -> None:
        if pair.key.module != STEP:
            self._add(pair)
        elif pair.problem == "extra" and pair.phase == "backward":
            self._extra_gradients.append(pair)
        elif not is_accounted_for(pair, self._recording, self._bitwise):
            self._add(pair)

    def _add(self, pair: Pair) -> None:
        entry = self._recording.entries.get(pair.key, {})
        if pair.problem == "missing" and pair.phase == "backward" and is_all_zero(pair.computed):
            return  # only an optimizer tells no gradient from zeros, and its update is checked
        for key in self._to_keep.get(entry.get("offset", -1), ()):
            self._kept[key] = as_numbers(pair.computed).copy()
        terms, largest = self._extents.get(pair.owner, (1, 1))
        statistics = self._statistics_of(pair)
        is_excused = self.non_finite.excuses(pair, statistics)
        self.rows.append(
            TensorRow(
                pair.key,
                pair.owner,
                pair.phase,
                problem="after_non_finite" if is_excused else pair.problem,
                shape=entry.get("shape") if pair.recorded is None else list(pair.recorded.shape),
                reference_shape=list(pair.computed.shape),
                dtype=entry.get("dtype", None if pair.recorded is None else dtype_name(pair.recorded)),
                reference_dtype=dtype_name(pair.computed),
                statistics=statistics,
                stored_in=entry.get("stored_in"),
                terms=terms,
                bypassed_autograd=self._bypassed_autograd(pair.key),
                reduction=max(1, largest // max(pair.computed.numel(), 1)),
            )
        )

    def _bypassed_autograd(self, key: Key) -> bool:
        header = self._recording.header
        is_as_observed = not (header.is_aligned or header.is_partial)
        is_of_weight = key.is_result and key.role == "param_grad"
        return is_of_weight and is_as_observed and chain_end(key) not in self._recording.entries

    def _statistics_of(self, pair: Pair) -> Measurement | None:
        found = statistics_of(pair, self._closeness, with_parts=True)
        if pair.recorded is None or found is None or found.exact:
            return found
        is_same_dtype = pair.recorded.dtype == pair.computed.dtype
        if found.identical and (is_same_dtype or self._bitwise):
            found.signed_zeros = differing_signs(pair.recorded, pair.computed)
            found.identical = not found.signed_zeros
        unit = FORMATS[dtype_name(pair.recorded)].unit
        may_be_cut = found.bias > thresholds.CUT_BIAS * unit and found.peak < thresholds.CUT_PEAK * unit
        if may_be_cut and not is_same_dtype:
            found.share_cut = share_cut(pair.recorded, pair.computed)
        return found

    def add_unmatched_gradients(
        self, calls: Sequence[Call], watched: Container[str], visited: Container[Key]
    ) -> None:
        """Add rows for gradients that only the candidate computed: first the layers', then the weights'."""
        entries = self._recording.entries
        totals = [key for key in entries if key.is_total_of_parameter and key.differentiated.name in watched]
        extra = [k for k in totals if k not in visited and not is_all_zero(self._recording[k])]
        if not extra:  # or these would only repeat what the layers show
            for pair in self._extra_gradients:
                self._add(pair)
            return
        for call in reversed(calls):
            was_cut_here = call.key("output", "0").total_gradient in visited or not call.gives_gradient
            for slot in call.slots if call.is_leaf else ():
                share = call.key("grad_input", slot.name)
                if was_cut_here and slot.requires_grad and share in entries and share not in visited:
                    self._add(Pair(share, call.id, "backward", None, self._recording[share], "extra"))
        for key in extra:
            share = Key(*entries[key]["shares"][0]) if entries[key]["shares"] else key
            self._add(Pair(share, share.call, "backward", None, self._recording[key], "extra"))

    def save_kept(self, folder: str) -> None:
        def label(key: Key) -> str:
            return f"{key.module}[{key.number}].{key.role}.{key.name}"

        os.makedirs(folder, exist_ok=True)
        keys = [key for keys in self._to_keep.values() for key in keys]
        sides: dict[str, dict[str, Any]] = {
            "candidate": {label(key): as_numbers(self._recording[key]) for key in keys},
            "reference": {label(key): values for key, values in self._kept.items()},
        }
        for side, arrays in sides.items():
            np.savez(os.path.join(folder, f"{side}.npz"), **arrays)


def extents_in(recording: Recording) -> dict[CallId, tuple[int, int]]:
    """For each call, the most terms that a sum in it can have, judging by shapes, and its largest tensor."""
    shapes: dict[CallId, list[list[int]]] = defaultdict(list)
    for key, entry in recording.entries.items():
        if (
            key.module != STEP
            and key.role in ("input", "output")
            and entry["dtype"] in (*FORMATS, "int64", "int32")
        ):
            for call in filter(None, (key.call, recording.call(key.call).parent)):
                shapes[call].append(entry["shape"])
    extents = {}
    for call, record in recording.calls.items():
        sizes = [max(1, int(np.prod(shape))) for shape in shapes[call]] or [1]
        fewest = min(min(sizes), record.fewest_channels or min(sizes))
        longest_axis = max((size for shape in shapes[call] for size in shape), default=1)
        terms = max(longest_axis, max(sizes) // fewest, record.longest_sum)
        extents[call] = (terms, max(*sizes, record.largest_parameter))
    return extents
