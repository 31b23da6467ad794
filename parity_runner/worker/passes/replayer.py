"""The listener that compares a step with a recording, and goes on from the recorded values.

Because each module starts from what the recorded one was given, an error shows at the module that
made it and nowhere else.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch

from ..algebra.decomposition import Decomposition
from ..algebra.stored import find_stored, has_stored, take_choice
from ..base.recording import Recording
from ..base.statistics import are_drawn_otherwise
from ..base.tensors import dense, is_complex, is_readable, on_cpu, overwrite
from ..observe.calls import Call
from ..observe.gradients import Share, Site
from ..observe.observer import Listener
from ..observe.results import Results
from ..protocol import thresholds
from ..protocol.keys import ROOT, CallId, Key, Phase
from .ledger import result_pairs
from .pair import Pair, problem_between, real_shape
from .recorder import sum_in_float64


class Replayer(Listener):
    def __init__(
        self,
        recording: Recording,
        on_pair: Callable[[Pair], None],
        disturb: Callable[[torch.Tensor, bool], torch.Tensor] | None = None,
        is_reference: bool = True,
        checks_draws: bool = False,
    ) -> None:
        """`disturb(values, is_addend)` may alter recorded values before they are used.

        A candidate that is replayed against itself does no arithmetic of ours on its device.
        """
        self._recording, self._on_pair, self._is_reference = recording, on_pair, is_reference
        self._disturb = disturb or (lambda values, is_addend: values)
        self._complete, self._checks_draws = recording.header.complete, checks_draws
        self.wants_results = self.wants_inner_gradients = recording.header.has_results
        self._overwritten_views = recording.header.overwritten_views
        self._adrift: dict[CallId, str] = {}  # calls that could not be anchored, and why
        self.unrecorded_calls: list[CallId] = []
        self.unshared_choices: dict[CallId, None] = {}  # calls with a decomposition that was not recorded
        self.unread: dict[str, str] = {}
        self.has_gradient: dict[str, bool] = {}
        self.visited: set[Key] = set()

    def watches(self, call: CallId) -> bool:
        if call not in self._recording.calls:
            self.unrecorded_calls.append(call)
        return call in self._recording.calls

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        self.visited.add(key)
        entry = self._recording.entries.get(key)
        if entry is None:
            theirs = self._recording.call(call.id)
            if key.role == "output" and theirs.is_leaf is not None and not theirs.takes_unreadable:
                self._on_pair(Pair(key, owner.id, "forward", None, tensor, "one_sided"))
            return
        if entry.get("is_own"):  # the reference's own value, which is stored only for experiments
            return
        fits = entry["shape"] == list(dense(tensor).shape)
        if not self._is_anchored(entry, seen_as):
            charged = CallId(*entry["charged_to"]) if "charged_to" in entry else owner.id
            recorded = self._compare(key, charged, "forward", tensor)
            if recorded is not None and not isinstance(tensor, torch.nn.Parameter):
                self._adopt(tensor, recorded)
        if not fits:
            for affected in (call, call.parent or call):
                self._adrift.setdefault(affected.id, "after_shape")

    def _is_anchored(self, entry: dict[str, Any], seen_as: Key | None) -> bool:
        """Whether both sides pass on the same earlier tensor, which has been compared already."""
        earlier = self._recording.entries.get(seen_as) if seen_as else None
        return earlier is not None and earlier["offset"] == entry["offset"]

    def _adopt(self, tensor: torch.Tensor, recorded: torch.Tensor) -> None:
        if tensor.layout == torch.strided:
            overwrite(tensor, self._disturb(recorded, False))

    def _compare(self, key: Key, owner: CallId, phase: Phase, computed: torch.Tensor) -> torch.Tensor | None:
        """Report the pair, and return the recorded tensor if it can stand in for the computed one."""
        recorded = self._recording[key]
        problem = problem_between(recorded, computed)
        self._on_pair(Pair(key, owner, phase, recorded, computed, self._adrift.get(owner, problem)))
        return None if problem else recorded

    def recorded_arrivals(self, share: Key, is_nested: bool) -> Sequence[int]:
        return self._recording.arrivals_of(share, is_nested)

    def gradient(self, site: Site, shares: dict[Key, Share], total: torch.Tensor) -> torch.Tensor | None:
        if not is_readable(total):
            return None
        inside = [key for key, share in shares.items() if self._is_inside_unit(site, key, share)]
        if not inside:
            return self._anchor_gradient(site, shares, total)
        outside = {key: share for key, share in shares.items() if key not in inside}
        own = sum_in_float64([part for key in inside for part in shares[key].parts]).to(total.dtype)
        anchored = self._anchor_gradient(site, outside, total - own) if outside else None
        return None if anchored is None else anchored + own

    def _is_inside_unit(self, site: Site, key: Key, share: Share) -> bool:
        """Whether this share comes from a compiled unit's use of its own output, which no hook sees."""
        maker = site.keys[0]
        is_own_output = maker.role == "output" and maker.call == share.owner.id
        is_unit = maker.module in self._recording.header.units
        return is_own_output and is_unit and key not in self._recording.entries

    def _anchor_gradient(
        self, site: Site, shares: dict[Key, Share], total: torch.Tensor
    ) -> torch.Tensor | None:
        """Compare a tensor's gradient, share by share: each call that used the tensor contributes one.

        Returns the gradient to go on with, or None to keep the computed one.
        """
        total_keys = site.total_keys()
        self.visited.update(total_keys, shares)
        entries = self._recording.entries
        if not any(key in entries for key in total_keys):
            return self._gradient_never_came(site, shares, total)
        entry = entries.get(total_keys[0], {})
        same_users = {Key(*key) for key in entry.get("shares", ())} == set(shares)
        running, last_taken = total, None
        for key, share in shares.items():
            if same_users or self._stands_alone(site, key, share.owner):
                running, last_taken = self._take_share(site, key, share, total, running), key
        if "shares" in entry:
            taken = entries.get(last_taken, {}) if last_taken and len(shares) == 1 else {}
            if taken.get("offset") != entry["offset"]:
                running = self._take_total(site, shares, entry, running)
        if running is total or total.layout != torch.strided:
            return None
        if is_complex(total):
            running = running if is_complex(running) else torch.view_as_complex(running.double().contiguous())
        # The next kernel may be sensitive to the gradient's strides, but an expanded one cannot be written.
        fresh = total.new_empty(total.shape) if total.is_contiguous() else torch.empty_like(total)
        return fresh.copy_(running if total.device.type == "cpu" else running.to(total.dtype))

    def _stands_alone(self, site: Site, key: Key, owner: Call) -> bool:
        """Whether this share means the same on both sides, though they differ in who else uses the tensor.

        They differ where one side makes a copy (a cast, `contiguous`) that the other has no need of. A call
        that is made again alone lacks the users outside it.
        """
        theirs, slot = self._recording.call(owner.id), site.slots.get(owner)
        if owner.is_alone and key.role == "param_grad":  # of another model's weight, only the total pairs up
            return key in self._recording.entries and not self._recording.header.is_aligned
        if owner.is_alone:
            return slot is not None
        passed = slot in owner.passed_through or slot in theirs.passed_through
        return slot is not None and owner.is_leaf and bool(theirs.is_leaf) and not passed

    def _take_share(
        self, site: Site, key: Key, share: Share, total: torch.Tensor, running: torch.Tensor
    ) -> torch.Tensor:
        """Compare one share, and swap it for the recorded one in the running total."""
        is_total = share.parts[0] is total
        read = dense if self._is_reference else on_cpu
        computed = share.parts[0] if len(share.parts) == 1 else sum_in_float64([read(p) for p in share.parts])
        if key in self._recording.entries:
            recorded = self._compare(key, share.owner.id, "backward", computed)
        elif (
            self._complete and share.owner.id not in self._adrift and not self._recording.header.is_assembled
        ):
            self._on_pair(Pair(key, self._cutter(site, share.owner), "backward", None, computed, "missing"))
            recorded = torch.zeros_like(dense(computed))
        else:
            recorded = None
        if recorded is None:
            return running
        if is_total:
            return self._disturb(recorded, False)
        if not self._is_reference:
            return running
        own = dense(computed)
        change = own.new_empty(own.shape, dtype=torch.float64).copy_(self._disturb(recorded, True))
        change.sub_(own.double())
        if math.isnan(float(change.sum())):
            change.masked_fill_(change != change, 0)
        return change.add_(dense(running).double())

    def _take_total(
        self, site: Site, shares: dict[Key, Share], entry: dict[str, Any], running: torch.Tensor
    ) -> torch.Tensor:
        key = site.total_keys()[0]
        recorded: torch.Tensor | None = self._recording[key]
        if self._is_reference and (shares or site.is_parameter):  # its users may have gone unseen
            owner = CallId(*entry["hooked_by"]) if entry["hooked_by"] else _adder(site, shares)
            recorded = self._compare(key, owner, "backward", running)
        fits = recorded is not None and recorded.shape == real_shape(running)
        return self._disturb(recorded, False) if recorded is not None and fits else running

    def _gradient_never_came(
        self, site: Site, shares: dict[Key, Share], total: torch.Tensor
    ) -> torch.Tensor | None:
        if not self._complete or self._recording.header.is_partial:
            return None
        if not site.is_parameter:
            theirs = self._recording.entries.get(site.keys[0])
            # If the recorded tensor needs no gradient, the graph was cut earlier, and is blamed there. If it
            # is a view that was overwritten, no hook could see its gradient.
            if theirs is None or not theirs["requires_grad"] or site.keys[0] in self._overwritten_views:
                return None
        for key, share in shares.items():
            problem = self._adrift.get(share.owner.id, "missing")
            self._on_pair(Pair(key, self._cutter(site, share.owner), "backward", None, total, problem))
        # No gradient is a gradient of zero, and so the layers before it are not blamed too.
        return torch.zeros_like(total)

    def _cutter(self, site: Site, user: Call) -> CallId:
        """The call to blame for a missing gradient: it turned gradients off, or detached the tensor."""

        def is_detached(key: Key) -> bool:
            return not self._recording.entries.get(key, {}).get("requires_grad", True)

        without_gradients = user
        while without_gradients.parent and not self._recording.call(without_gradients.id).grad_enabled:
            without_gradients = without_gradients.parent
        if without_gradients is not user:
            return without_gradients.id
        for key in site.keys:
            if key.role == "output" and is_detached(key):
                return key.call
        cutter, call = user, user
        while call.parent and call in site.slots:
            cutter = call.parent if is_detached(call.key("input", site.slots[call])) else cutter
            call = call.parent
        return cutter.id

    def results(self, results: Results) -> None:
        self.unread, self.has_gradient = results.unread, results.has_gradient()
        for pair in result_pairs(self._recording, results):
            self._on_pair(pair)

    def epsilon_dtype(self, call: Call) -> str | None:
        return recorded_epsilon_dtype(self._recording, call)

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        recorded = self._recording.get(key) if self._checks_draws else None
        if (
            recorded is not None
            and recorded.numel() == dense(tensor).numel()
            and are_drawn_otherwise(recorded, tensor)
        ):
            self._on_pair(Pair(key, owner.id, "forward", recorded, tensor, "distribution"))
        call = None if take_draw(self._recording, key, tensor) else owner
        while call is not None:
            self._adrift.setdefault(call.id, "unshared_draw")
            # The caller may be unanchored too.
            call = call.parent if self._recording.header.is_aligned else None

    def operand(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        recorded = self._recording.get(key)
        if recorded is None or not self._is_reference:
            return
        if recorded.numel() == tensor.numel():
            recorded = recorded.view(tensor.shape)
        elif 1 in (recorded.numel(), tensor.numel()):  # one side gives a number for all elements
            recorded, tensor = (
                side.contiguous() for side in torch.broadcast_tensors(recorded, on_cpu(tensor))
            )
        else:  # the draw's size differs too, so it is not shared anyway
            return
        if tensor.dim() or recorded.item() != tensor.item():
            problem = self._adrift.get(owner.id, problem_between(recorded, tensor))
            self._on_pair(Pair(key, owner.id, "forward", recorded, tensor, problem))

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        entry = self._recording.entries.get(key)
        owner.decides_in = entry["dtype"] if entry else owner.decides_in
        if entry is None or entry["shape"] != list(tensor.shape) or self._is_anchored(entry, seen_as):
            return
        own = dense(tensor) if self._is_reference else on_cpu(tensor)
        theirs, ours = (
            side.to(own.device).double().nan_to_num(0, 0, 0) for side in (self._recording[key], own)
        )
        if float((theirs - ours).norm()) <= thresholds.OTHER_DECISION * float(ours.norm()):
            recorded = self._compare(key, owner.id, "forward", tensor)
            # A tensor that crossed a module's boundary is anchored already, and other calls may need it.
            if recorded is not None and not seen_as and not isinstance(tensor, torch.nn.Parameter):
                overwrite(tensor, recorded)

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> torch.Tensor | None:
        recorded = self._recording.get(key)
        if recorded is None or recorded.shape != indices.shape or torch.equal(recorded, indices.cpu()):
            return None
        return recorded.to(indices.device)

    picks_among_integers = picks

    def decomposition(self, key: Key, op: Decomposition, owner: Call, phase: Phase) -> None:
        """Compare the recorded results with the right ones nearest to them, and go on from the recorded."""
        stored = find_stored(self._recording, key, op)
        if stored is None:
            if not take_choice(self._recording, key, op) and not has_stored(self._recording, key):
                self.unshared_choices[owner.id] = None
            return
        is_new = stored.key not in self.visited  # a compiler makes two equal decompositions one
        self.visited.add(stored.key)
        if is_new and stored.distance:
            self._compare(stored.key.decomposed, owner.id, phase, op.operand)
        op.run(stored.operand)
        op.move_to_nearest(stored.results)
        for index, recorded, result in op.pairs_with(stored.results):
            if is_new:
                self._compare(stored.key.factor(index), owner.id, phase, result)
            overwrite(result, recorded)
        missed = op.missed_matrix(stored.operand) if is_new else None
        if missed:
            self._on_pair(Pair(stored.key.product, owner.id, phase, *missed, self._adrift.get(owner.id)))


def take_draw(recording: Recording, key: Key, tensor: torch.Tensor) -> bool:
    recorded = recording.get(key)
    if recorded is None or recorded.numel() != dense(tensor).numel():
        return False
    overwrite(tensor, recorded.view(real_shape(tensor)))
    return True


def recorded_epsilon_dtype(recording: Recording, call: Call) -> str | None:
    asked = recording.call(call.id).epsilons
    return asked[len(call.epsilons) - 1] if len(call.epsilons) <= len(asked) else None


def _adder(site: Site, shares: dict[Key, Share]) -> CallId:
    """The call to blame if the sum of a tensor's gradient shares is wrong."""
    if site.enclosing is not None:
        return site.enclosing.id
    if not shares:
        return CallId(ROOT, 0)
    first, *others = (share.owner for share in shares.values())
    while first.parent and not all(_descends(other, first) for other in others):
        first = first.parent
    return first.id


def _descends(call: Call | None, ancestor: Call) -> bool:
    while call is not None and call is not ancestor:
        call = call.parent
    return call is ancestor
