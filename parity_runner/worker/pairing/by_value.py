"""Pairing their values with our step, and writing those that pair as a recording for us to replay."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..base.recording import Recording, Writer
from ..base.tensors import as_numbers, dense
from ..models.functions import argument_names
from ..observe.gradients import Share, Site
from ..passes.replay_rows import extents_in
from ..passes.replayer import Replayer
from ..protocol.formats import narrowest
from ..protocol.keys import LOSS, ROOT, STEP, CallId, Key, module_of
from ..protocol.ports import PairByValue, PairedByValue, seed_key
from ..protocol.records import CallRecord, RecordingHeader
from ..step.failure import failure_of
from ..step.step import Stepper
from .breaks import Breaks
from .fitting import distance
from .forms import as_ours, covered
from .leftovers import Leftovers
from .padding import Padding
from .passes import Passes
from .stored import comparable
from .table import tensor_rows
from .tensors import TensorPairs, agreement_in
from .weights import WeightPairs


def pair_by_value(stepper: Stepper, request: PairByValue) -> PairedByValue:
    placed, passes = stepper.placed, Passes(stepper, request.folder)
    padding = Padding(argument_names(placed.model), *placed.batch[:2])
    tensors = TensorPairs(passes, Recording(request.values), request.dtype, padding)
    failure = tensors.find()
    if failure:
        return PairedByValue(failure)
    leftovers, breaks = Leftovers(tensors), Breaks(tensors)
    leftovers.pair_wrong_outputs()
    reply = PairedByValue(tensors.fill_gaps(), dtype=tensors.dtype, first_break=breaks.first_break())
    reply.has_pairs = breaks.has_pairs(reply.first_break)
    reply.unchecked_outputs = leftovers.rivals_of_outputs()
    return reply if reply.failure else _Rewriting(passes.stepper, request, tensors, reply).run()


class _KeepingGradients(Replayer):
    """A replay that keeps the gradients of the weights and the outputs, and measures those of the pairs."""

    def __init__(self, recording: Recording, tensors: TensorPairs, paired: set[str]) -> None:
        super().__init__(recording, lambda pair: None)
        self._paired = paired  # the weights whose gradients are not needed
        self._tensors, self._outputs = tensors, tensors.flow.outputs
        self.of_weights: dict[str, torch.Tensor] = {}
        self.users: dict[str, list[CallId]] = {}
        self.of_outputs: dict[str, torch.Tensor] = {}
        self.distances: dict[int, float] = {}

    def gradient(self, site: Site, shares: dict[Key, Share], total: torch.Tensor) -> None:
        first = site.keys[0]
        if site.is_parameter:
            if first.name not in self._paired:
                self.of_weights[first.name] = dense(total).clone()
            self.users[first.name] = [share.owner.id for share in shares.values()]
            return
        self.of_outputs.update({key.name: dense(total).clone() for key in site.keys if key in self._outputs})
        tensors, number = self._tensors, self._tensors.flow.numbers.get(first)
        if number in tensors.pairs:
            partner = tensors.partner(number)
            if all(key.total_gradient in tensors.values.entries for key in partner.their_keys):
                theirs = replace(partner, keys=[key.total_gradient for key in partner.keys]).values(total)
                self.distances[number] = distance(comparable(total), comparable(theirs))


class _Rewriting:
    def __init__(
        self, stepper: Stepper, request: PairByValue, tensors: TensorPairs, reply: PairedByValue
    ) -> None:
        assert stepper.followed
        self._stepper, self._followed, self._request = stepper, stepper.followed, request
        self._tensors, self._flow, self._places = tensors, tensors.flow, tensors.places
        self._their_weights = Recording(request.weights)
        self._reply = reply
        self._seeds = self._their_seeds()

    def run(self) -> PairedByValue:
        request, tensors, reply = self._request, self._tensors, self._reply
        weights = WeightPairs(self._stepper.placed, self._their_weights, reply.dtype)
        with Writer(request.into) as writer:
            self._write_forward(writer, tensors.values, list(tensors.pairs))
            has_gradients = any(key.role == "param_grad" for key in self._their_weights.entries)
            wants_gradients = has_gradients or any(key.role == "grad_input" for key in tensors.values.entries)
            gradients = self._write_gradients(writer, weights) if wants_gradients else {}
        outputs = [n for n in tensors.pairs if all(key.is_result for key in tensors.partner(n).their_keys)]
        as_it_is = Recording(request.as_it_is) if request.as_it_is else tensors.values
        if request.as_it_is and request.whole:
            with Writer(request.whole) as writer:
                self._write_forward(writer, as_it_is, outputs, is_whole=True)
        if request.plain:
            self._write_results(request.plain, as_it_is, gradients)
        reply.rows = [
            *tensor_rows(tensors),
            *(weights.rows() if weights.their_names else ()),
        ]
        answered = {*tensors.pairs, *tensors.misshapen}
        lacking = {key.name: number for key, number in self._flow.outputs.items() if number not in answered}
        reply.lacking = {name: self._flow.nodes[number].maker for name, number in lacking.items()}
        reply.needed = [name for name, number in lacking.items() if number in tensors.needed_outputs]
        reply.unchecked_outputs += self._unchecked_outputs()
        return reply

    def _unchecked_outputs(self) -> list[str]:
        """Their outputs that hold anything but our tensors, and zeros around those."""
        tensors = self._tensors
        links = [link for each in tensors.pairs.values() for link in each]
        of_outputs = [link for link in links if link.ours.number in self._flow.outputs.values()]

        def is_checked(number: int) -> bool:
            own = [link for link in of_outputs if link.theirs.number == number]
            own = own or [link for link in links if link.theirs.number == number]
            mask = covered((link.theirs for link in own), tensors.theirs.shapes[number])
            is_covered = bool(own) and not tensors.theirs.read(number)[~mask].any()
            return is_covered or tensors.keys[number] in tensors.misshapen.values()

        return [tensors.keys[number].name for number in tensors.results if not is_checked(number)]

    def _values_of(self, number: int, recording: Recording) -> torch.Tensor:
        partner = self._tensors.partner(number)
        if all(key in recording.entries for key in partner.their_keys):
            partner = replace(partner, recording=recording)
        return partner.values(self._tensors.own[self._flow.nodes[number].key])

    def _write_forward(
        self, writer: Writer, values: Recording, numbers: list[int], is_whole: bool = False
    ) -> None:
        own, nodes, root = self._tensors.own, self._flow.nodes, CallId(ROOT, 0)
        header = RecordingHeader(self._followed.header.dtype, self._followed.header.device, complete=True)
        header.is_aligned, header.is_by_value, header.has_seeds = True, True, self._seeds is not None
        header.unwatched = self._followed.header.unwatched
        writer.note(**vars(header))
        for call in self._calls():
            writer.note(**vars(call))
        for node in (node for node in nodes if node.is_given):
            writer.add(node.key, own[node.key], requires_grad=False)
        tensors = self._tensors
        earlier = self._flow.earlier_pairs(tensors.pairs)
        for number in numbers:
            charged = root if is_whole else self._places.charged_with(number)
            returned = (key for key, each in self._flow.outputs.items() if each == number)
            key = next(returned) if nodes[number].is_given else nodes[number].key  # it may return an input
            # An array that was rounded for the dump also makes those coarse that are computed from it.
            dtype = narrowest(*map(tensors.stored_in, [number, *earlier[number]]))
            details = {"stored_in": dtype} if not tensors.results else {}
            writer.add(key, self._values_of(number, values), charged_to=charged, **details)
        for number, key in self._tensors.misshapen.items():
            writer.add(
                nodes[number].key, self._tensors.values[key], charged_to=self._places.charged_with(number)
            )
        for key in (key for key in self._followed.entries if key.role == "draw"):
            writer.add(key, self._followed[key])
        for name, seed in (self._seeds or {}).items():
            writer.add(seed_key(name), seed)

    def _calls(self) -> list[CallRecord]:
        """Our calls, each with the longest sum of any inside it, since those may all be charged to it."""
        own = self._tensors.own
        terms = {call: extent[0] for call, extent in extents_in(own).items()}
        for call, record in reversed(list(own.calls.items())):
            if record.parent:
                terms[record.parent] = max(terms[record.parent], terms[call])
        plain: dict[str, Any] = {"dtypes": None, "narrowest": None, "boundary_dtypes": [], "epsilons": []}
        return [
            replace(
                self._followed.calls.get(call) or replace(record, **plain),
                is_leaf=None,  # or the tensors that are left out would count as missing
                hides_ops=True,
                longest_sum=terms[call],
            )
            for call, record in own.calls.items()
            if call.module != LOSS
        ]

    def _their_seeds(self) -> dict[str, torch.Tensor] | None:
        """The gradients that their backward pass began with, in our layout. None if ours uses its loss."""
        tensors = self._tensors
        keys = [seed_key(key.name) for key in tensors.keys]
        if not any(key.role == "seed" for key in tensors.values.entries):
            return None
        seeds: dict[str, torch.Tensor] = {}
        parts: dict[int, list[Any]] = {n: [] for n in tensors.results if keys[n] in tensors.values.entries}
        for number, key in {number: key for key, number in self._flow.outputs.items()}.items():
            links = [link for link in tensors.pairs.get(number, ()) if link.theirs.number in parts]
            if links:
                zeros = np.zeros(tensors.own.entries[key]["shape"])
                values = as_ours(links, lambda each: as_numbers(tensors.values[keys[each]]), zeros)
                seeds[key.name] = torch.from_numpy(np.array(values, order="C"))
            for link in links:
                parts[link.theirs.number].append(link.theirs)
        for number, rows in parts.items():
            seed = as_numbers(tensors.values[keys[number]])
            if seed[~covered(rows, seed.shape)].any():  # our backward pass cannot begin as theirs did
                self._reply.unchecked_gradients.append(tensors.keys[number].name)
        return seeds

    def _write_gradients(self, writer: Writer, weights: WeightPairs) -> dict[str, torch.Tensor]:
        if self._reply.unchecked_gradients:
            return {}
        recording, tensors = Recording(self._request.into), self._tensors
        stepper = replace(self._stepper, followed=recording)
        listener = _KeepingGradients(recording, tensors, weights.settled)
        if failure_of(stepper, lambda: stepper.run_step(stepper.observer(listener, ()), with_state=False)):
            return {}
        for name, seed in listener.of_outputs.items() if self._seeds is None else ():
            writer.add(seed_key(name), seed)
        weights.pair_the_rest(listener.of_weights)
        gradients, self._reply.unchecked_gradients = weights.gradients(listener.users, listener.of_weights)
        for name, gradient in gradients.items():
            owner = self._flow.around(listener.users[name] or [CallId(module_of(name), 0)])
            writer.add(Key(ROOT, 0, "parameter", name).total_gradient, gradient, shares=[], hooked_by=owner)
        for key in (key for key in tensors.values.entries if key[:3] == (STEP, 0, "grad_input")):
            total = Key(ROOT, 0, "input", key.name).total_gradient
            writer.add(total, tensors.values[key], shares=[], hooked_by=CallId(ROOT, 0))
        agreement = agreement_in(self._reply.dtype)
        self._reply.gradients_part_in = self._places.where_gradients_part(listener.distances, agreement)
        return gradients

    def _write_results(self, folder: str, values: Recording, gradients: dict[str, torch.Tensor]) -> None:
        with Writer(folder) as writer:
            for key, number in self._flow.outputs.items():
                if number in self._tensors.pairs:
                    writer.add(key, self._values_of(number, values))
            for name, gradient in gradients.items():
                writer.add(Key(ROOT, 0, "param_grad", name), gradient)
