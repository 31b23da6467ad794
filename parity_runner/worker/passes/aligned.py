"""Another implementation's recording, written again as if this side's calls had made it.

This side can then replay it as it would any other. What has no counterpart is left out, and so is
computed freely, as part of the next tensor that has one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

from ..base.recording import Recording, Writer
from ..protocol.keys import GRADIENT_ROLES, OPERAND, CallId, Key, is_within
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
        # Python's and numpy's generators are seeded alike, but give other draws to calls of other shapes.
        self._is_joined = any(each.dimension is not None for each in counterparts)
        in_both = {(key.module, key.role) for key in theirs.entries}
        self._incomplete = {
            key.call
            for key in ours.entries
            if key not in self._kept
            and (key.role == "output" or (key.role == "grad_input" and (key.module, key.role) in in_both))
        }

    def write(self, folder: str, opaque: Sequence[str] = ()) -> None:
        """`opaque` names the modules that are to be judged as one unit each."""
        header = self._candidate.header
        header = replace(
            header,
            units=[*header.units, *opaque],
            overwritten_views=[],
            drops_branch=False,
            has_results=self._theirs.header.has_results,
            is_aligned=True,
        )
        with Writer(folder) as writer:
            writer.note(**vars(header))
            for own in self._ours.calls.values():
                writer.note(**vars(self._call(own)))
            written: dict[tuple[object, ...], Key] = {}
            for key in (key for key in self._ours.entries if key in self._kept):
                counterpart = self._kept[key]
                first = written.setdefault(place_of(self._theirs, counterpart), key)
                if first == key:
                    values = (
                        self._ours[key] if counterpart.is_reordered else values_of(self._theirs, counterpart)
                    )
                    writer.add(key, values, **self._details(counterpart))
                else:
                    writer.alias(key, first, **self._details(counterpart))
            for key, entry in self._theirs.entries.items():
                if key.is_result:
                    writer.add(key, self._theirs[key], owner=entry["owner"])

    def _call(self, own: CallRecord) -> CallRecord:
        """The record for one of our calls. Its dtypes and source line come from the candidate's call."""
        calls = self._candidate.calls
        theirs = calls.get(own.call) or calls.get(CallId(own.call.module, 0))
        # `is_leaf=None` stops a replay from reporting the tensors that were left out as missing.
        is_leaf = bool(theirs and theirs.is_leaf and own.is_leaf and own.call not in self._incomplete)
        # The decisions inside a call are not aligned.
        record = replace(
            theirs or own, call=own.call, parent=own.parent, is_leaf=is_leaf or None, hides_ops=True
        )
        return replace(record, hides_draws=True) if own.draws_outside and self._is_joined else record

    def _details(self, counterpart: Counterpart) -> dict[str, Any]:
        own, theirs = self._ours.entries[counterpart.key], self._theirs.entries[counterpart.parts[0]]
        if "shares" in own:
            shares = [Key(*share) for share in own["shares"]]
            users = {share[0] for share in theirs.get("shares", ())}
            if users == {share.module for share in shares} and all(share in self._kept for share in shares):
                return {"shares": shares, "hooked_by": own["hooked_by"]}
            # The whole gradient is then charged to one call, as if that had put a hook on it.
            return {"shares": [], "hooked_by": own["hooked_by"] or self._around(shares, users)}
        if counterpart.key.role in (*GRADIENT_ROLES, "draw", OPERAND):
            return {}
        # A gradient that is not written here would otherwise count as one that never came.
        is_left_out = counterpart.key.total_gradient not in self._kept and any(
            part.total_gradient in self._theirs.entries or part in self._theirs.header.overwritten_views
            for part in counterpart.parts
        )
        return {"requires_grad": theirs["requires_grad"] and not is_left_out, "device": theirs.get("device")}

    def _around(self, shares: Sequence[Key], their_users: set[str]) -> CallId | None:
        """The smallest call that holds all of a tensor's users, on both sides."""
        users = their_users | {share.module for share in shares}
        call = shares[0].call if shares else None
        while call and not all(is_within(user, call.module) for user in users):
            call = self._ours.call(call).parent
        return call
