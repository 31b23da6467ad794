"""The ways to join one prompt's share of a tensor's pieces, so that they have a plain pass's shape."""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple, Optional, Sequence

import torch

Choice = Optional[torch.Tensor]  # the indices to take along one dimension. None takes all.


class Place(NamedTuple):
    """Where one prompt and its tokens lie in the steps of decoding."""

    rows: dict[int, int]  # its row, by the size of a batch: an encoder's is smaller if a prompt is repeated
    padded: int  # the length of the prompts in the batch
    kept: torch.Tensor  # its positions among those
    tokens: int  # how many were generated for it
    steps: int  # and for the longest

    def choices(self, size: int, wanted: int) -> Iterator[Choice]:
        """For a dimension that the steps do not add to: the batch, the prompt, both in one, or neither."""
        if size == wanted:
            yield None
        for rows, row in {1: 0, **self.rows}.items():
            if rows > 1 and size == rows * wanted:
                yield torch.arange(row * wanted, (row + 1) * wanted)
            if wanted == len(self.kept) != self.padded and size == rows * self.padded:
                yield row * self.padded + self.kept

    def positions(self, lengths: Sequence[int], wanted: int) -> Iterator[torch.Tensor]:
        """For the dimension of tokens, once pieces of these lengths are joined."""
        starts = list(itertools.accumulate([0, *lengths]))
        for rows, row in {1: 0, **self.rows}.items():
            if any(length % rows for length in lengths):
                continue
            own = [
                start + row * length // rows + place
                for start, length in zip(starts, lengths)
                for place in range(length // rows)
            ]
            before, wanted_before = len(own) - self.steps + 1, wanted - self.tokens + 1
            if (before, wanted_before) == (self.padded, len(self.kept)):
                of_prompt = [own[place] for place in self.kept.tolist()]
            elif 0 < wanted_before <= before and wanted_before in (1, before):
                of_prompt = own[before - wanted_before : before]  # as a head scores only the last position
            else:
                continue
            yield torch.tensor(of_prompt + own[before : before + self.tokens - 1])


class Joined(NamedTuple):
    values: torch.Tensor
    axis: int | None  # of the tokens, if more than the first step gave a piece


def joins(stacks: Sequence[torch.Tensor], shape: Sequence[int], place: Place) -> Iterator[Joined]:
    """Shapes alone may allow several, as where a prompt is as long as the batch. The values then decide."""
    if not stacks or any(stack.dim() != len(shape) + 1 for stack in stacks):
        return
    sizes = stacks[0].shape[1:]
    choices = [list(place.choices(size, wanted)) for size, wanted in zip(sizes, shape)]
    changing = {axis for stack in stacks for axis, size in enumerate(sizes) if stack.size(axis + 1) != size}
    for axis in range(len(shape)) if len(stacks) > 1 else ():
        others: list[list[Choice]] = [*choices[:axis], [None], *choices[axis + 1 :]]
        if changing - {axis} or not all(others):
            continue
        lengths = [stack.size(axis + 1) for stack in stacks for _ in range(len(stack))]
        for positions, chosen in itertools.product(
            place.positions(lengths, shape[axis]), itertools.product(*others)
        ):
            parts = [_taken(stack, chosen).movedim(0, axis).flatten(axis, axis + 1) for stack in stacks]
            yield Joined(torch.cat(parts, axis).index_select(axis, positions), axis)
    for chosen in itertools.product(*choices):
        yield Joined(_taken(stacks[0], chosen)[0], None)


def _taken(stack: torch.Tensor, chosen: Sequence[Choice]) -> torch.Tensor:
    for axis, indices in enumerate(chosen, 1):
        stack = stack if indices is None else stack.index_select(axis, indices)
    return stack
