"""Finding a torch port's outputs among the reference's, where the two return other containers."""

from __future__ import annotations

import os

import numpy as np
import torch

from ..base.recording import Recording, Writer
from ..models.functions import argument_names
from ..passes.shared_draws import SharedDraws
from ..protocol.keys import LOSS, Key
from ..protocol.ports import FindOutputs, PairRow
from ..step.failure import failure_of
from ..step.step import Stepper
from .fitting import Fitting
from .forms import Arrays, Form, Link, Rows, Shape, size_of
from .matching import Pairs
from .outputs import match_outputs
from .padding import Padding
from .stored import arrays_in, is_float


def find_outputs(stepper: Stepper, request: FindOutputs) -> list[PairRow]:
    """Store a view for each of the candidate's outputs that is one of ours. Empty if none is needed."""
    placed, recorded = stepper.placed, Recording(request.recording.folder)
    placed.output_views, folder = None, os.path.join(request.into, "own")

    def run() -> None:
        results = stepper.run_step(stepper.observer(SharedDraws(recorded), ()), with_state=False)
        with Writer(folder) as writer:
            for key in (key for key in results.tensors if key.role == "output"):
                writer.add(key, results.tensors[key])

    if failure_of(stepper, run):
        return []
    own = Recording(folder)
    keys, their_keys = list(own.entries), [k for k in recorded.entries if k.is_result and k.role == "output"]
    padding = Padding(argument_names(placed.model), *placed.batch[:2])
    ours = arrays_in(own, keys, lambda key: padding.valid_in(own.entries[key]["shape"]))
    theirs = arrays_in(recorded, their_keys)
    kinds = [is_float(own, key) for key in keys], [is_float(recorded, key) for key in their_keys]
    links = [link for each in _paired(ours, theirs, keys, their_keys, kinds).values() for link in each]
    links = [_without_zeroed_padding(link, ours, theirs) for link in links]
    if all(
        link.view == "same" and keys[link.ours.number] == their_keys[link.theirs.number] for link in links
    ):
        return []
    is_bare = Key(LOSS, 0, "input", "0") in recorded.entries  # its loss was given a tensor, and no container
    with Writer(request.into) as writer:
        for link in links:
            shape, their_shape = ours.shapes[link.ours.number], theirs.shapes[link.theirs.number]
            is_as_it_lies = link.view in ("same", "reshaped")
            writer.add(
                their_keys[link.theirs.number],
                torch.zeros(0) if is_as_it_lies else _places(link, shape, their_shape),
                source=keys[link.ours.number].name,
                is_as_it_lies=is_as_it_lies,
                their_shape=their_shape,
                is_bare=is_bare,
            )
    return [
        PairRow(
            "output",
            keys[link.ours.number].name,
            their_keys[link.theirs.number].name,
            link.view,
            link.distance,
        )
        for link in links
    ]


def _paired(
    ours: Arrays, theirs: Arrays, keys: list[Key], their_keys: list[Key], kinds: tuple[list[bool], list[bool]]
) -> Pairs:
    """A name that both sides use means the same, unless their output is ours without its padding."""
    alike = {n: [m for m, kind in enumerate(kinds[1]) if kind == kinds[0][n]] for n in range(len(keys))}
    named = {n: their_keys.index(key) for n, key in enumerate(keys) if key in their_keys}
    pairs: Pairs = {}
    for number, links in match_outputs(ours, theirs, alike).items():
        is_unpadded = all(link.view == "part" for link in links)
        is_free = number not in named and not any(link.theirs.number in named.values() for link in links)
        if (is_unpadded or is_free) and all(link.theirs.are_all for link in links):
            pairs[number] = links
    for number in (number for number in alike if number not in pairs):
        taken = {link.theirs.number for links in pairs.values() for link in links}
        left = [named[number]] if number in named else [m for m in alike[number] if m not in named.values()]
        fitting = [m for m in left if m not in taken and theirs.shapes[m] == ours.shapes[number]]
        if fitting:  # it is too far off to pair by value
            pairs[number] = [Fitting(ours, number, theirs, fitting[0]).as_it_lies()]
    return pairs


def _without_zeroed_padding(link: Link, ours: Arrays, theirs: Arrays) -> Link:
    """A port that skips the padding leaves zeros there, and the reference is then to do the same."""
    valid = ours.valid(link.ours.number)
    if link.view != "same" or valid is None or theirs.read(link.theirs.number)[~valid].any():
        return link
    if valid.ndim < 3:  # it may hold each sample's classes, which happen to be as many as its tokens
        return link
    form, places = Form((valid.size,), (0,), ()), np.flatnonzero(valid)
    return Link(
        Rows(link.ours.number, form, places), Rows(link.theirs.number, form, places), "part", link.distance
    )


def _places(link: Link, shape: Shape, their_shape: Shape) -> torch.Tensor:
    """For each element of their output, its place in ours, or -1 for a zero."""
    own = link.ours.of(np.arange(size_of(shape)).reshape(shape))
    return torch.from_numpy(np.array(link.theirs.filled(np.full(their_shape, -1, np.int64), own), order="C"))
