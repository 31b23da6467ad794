"""Another implementation's recording, written again as if this side's calls had made it.

This side can then replay it as it would any other. What has no counterpart is left out, and so is
computed freely, as part of the next tensor that has one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

from ..base.recording import Recording, Writer
from ..protocol.keys import GRADIENT_ROLES, STEP, CallId, Key
from ..protocol.measurements import Counterpart
from ..protocol.records import CallRecord
from .counterparts import place_of, values_of


class Alignment:
    def __init__(
        self, candidate: Recording, theirs: Recording, ours: Recording, counterparts: Sequence[Counterpart]
    ) -> None:
        """`theirs` has the values. It is the candidate's own recording, or that of its model in float64."""
        self._candidate, self._theirs, self._ours = candidate, theirs, ours
        paired = {each.key for each in counterparts}
        self._kept = {
            each.key: each
            for each in counterparts
            if each.key.differentiated in paired or each.key.differentiated.role == "parameter"
        }
        self._with_shares = {key.module for key in theirs.entries if key.role == "grad_input"}
        self._lost_shares = {
            key.call for key in ours.entries if key.role == "grad_input" and key not in self._kept
        }

    def write(self, folder: str, opaque: Sequence[str] = ()) -> None:
        """`opaque` names the modules that are to be judged as one unit each."""
        header = self._candidate.header
        header = replace(header, units=[*header.units, *opaque], overwritten_views=[], drops_branch=False)
        with Writer(folder) as writer:
            writer.note(**{**vars(header), "has_results": True})
            for own in self._ours.calls.values():
                writer.note(**vars(self._call(own)))
            written: dict[tuple[object, ...], Key] = {}
            for key in (key for key in self._ours.entries if key in self._kept):
                counterpart = self._kept[key]
                first = written.setdefault(place_of(self._theirs, counterpart), key)
                if first == key:
                    writer.add(key, values_of(self._theirs, counterpart), **self._details(counterpart))
                else:
                    writer.alias(key, first, **self._details(counterpart))
            for key, entry in self._theirs.entries.items():
                if key.module == STEP:
                    writer.add(key, self._theirs[key], owner=entry["owner"])

    def _call(self, own: CallRecord) -> CallRecord:
        """The candidate's says how precise the call should be, and where its source is."""
        calls = self._candidate.calls
        theirs = calls.get(own.call) or calls.get(CallId(own.call.module, 0))
        # Only a leaf's share of a gradient is compared whoever else uses the tensor, or missed.
        has_lost_share = own.call in self._lost_shares and own.call.module in self._with_shares
        is_leaf = bool(theirs and theirs.is_leaf and own.is_leaf and not has_lost_share)
        # The decisions inside a call are not aligned.
        return replace(theirs or own, call=own.call, parent=own.parent, is_leaf=is_leaf, hides_ops=True)

    def _details(self, counterpart: Counterpart) -> dict[str, Any]:
        own, theirs = self._ours.entries[counterpart.key], self._theirs.entries[counterpart.parts[0]]
        if "shares" in own:
            shares = [Key(*share) for share in own["shares"]]
            users = {share[0] for share in theirs.get("shares", ())}
            is_alike = users == {share.module for share in shares} and all(s in self._kept for s in shares)
            return {"shares": shares if is_alike else [], "hooked_by": own["hooked_by"]}
        if counterpart.key.role in (*GRADIENT_ROLES, "draw"):
            return {}
        # A gradient that is not written here would otherwise count as one that never came.
        is_left_out = counterpart.key.total_gradient not in self._kept and any(
            part.total_gradient in self._theirs.entries or part in self._theirs.header.overwritten_views
            for part in counterpart.parts
        )
        return {"requires_grad": theirs["requires_grad"] and not is_left_out, "device": theirs.get("device")}
