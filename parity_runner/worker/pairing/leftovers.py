"""Their arrays that found no partner, and may be a wrong output, or the real one."""

from __future__ import annotations

import numpy as np

from ..protocol import thresholds as t
from .breaks import Breaks
from .fitting import distance
from .forms import size_of
from .outputs import is_regrouping, likeliest
from .stored import is_float, label_of
from .tensors import TensorPairs, agreement_in


class Leftovers:
    def __init__(self, tensors: TensorPairs) -> None:
        self._tensors, self._flow = tensors, tensors.flow
        self._sizes, self._their_sizes = tensors.sizes, tensors.their_sizes

    def pair_wrong_outputs(self) -> None:
        """Give an output that is too far off to pair the array that is meant for it, so that it is judged."""
        tensors = self._tensors
        for key, number in self._flow.outputs.items():
            if number in tensors.pairs or number in tensors.misshapen:
                continue
            among = self._among_results(number) if tensors.results else self._in_dump(number)
            shape, names = tensors.ours.shapes[number], {n: tensors.keys[n].name for n in among}
            meant = likeliest(shape, key.name, names, tensors.theirs.shapes)
            if meant is None:
                continue
            is_as_large = self._their_sizes[meant] == size_of(shape)
            if is_as_large and (not tensors.results or is_regrouping(shape, tensors.theirs.shapes[meant])):
                tensors.take(number, meant)
            elif is_as_large or number == tensors.first_output:
                tensors.misshapen[number] = tensors.keys[meant]

    def _among_results(self, output: int) -> list[int]:
        """A second output is theirs only by its name, or if it stops short at one of our inner tensors."""
        tensors = self._tensors
        taken = {link.theirs.number for n in self._flow.outputs.values() for link in tensors.pairs.get(n, ())}
        names = {key.name for key, number in self._flow.outputs.items() if number == output}
        unrelated = {
            n
            for n in tensors.unclaimed
            if tensors.keys[n].name not in names and output != tensors.first_output
        }
        return [number for number in tensors.results if number not in taken | unrelated]

    def _in_dump(self, output: int) -> list[int]:
        """A dump does not say which array is the output, and may only have been cut short."""
        tensors, size = self._tensors, size_of(self._tensors.ours.shapes[output])
        left = [
            n
            for n in reversed(tensors.unclaimed)
            if self._their_sizes[n] == size
            and is_float(tensors.values, tensors.keys[n]) == tensors.is_float(output)
        ]
        is_last = left[:1] == [len(tensors.keys) - 1] and not Breaks(tensors).goes_on(output)
        return left if tensors.pairs and (is_last or self._sizes.count(size) == 1) else []

    def rivals_of_outputs(self) -> list[str]:
        """A dump's spare arrays that may be what the engine really returns."""
        tensors, found = self._tensors, []
        outputs = set() if tensors.results else set(self._flow.outputs.values()).intersection(tensors.pairs)
        for output in sorted(outputs):
            size, partner = self._sizes[output], tensors.pairs[output][0].theirs.number
            if size < t.MANY or self._their_sizes[partner] != size:
                continue
            values = tensors.theirs.read(partner)
            for number in (n for n in tensors.unclaimed if self._their_sizes[n] == size):
                spare, least = tensors.theirs.read(number).reshape(values.shape), agreement_in(tensors.dtype)
                apart = distance(values, spare)
                is_like_no_other = self._sizes.count(size) == 1 and apart < t.ALIKE
                is_another_run = is_like_no_other and not _differ_by_a_bias(values, spare, least)
                if apart > least and (is_another_run or _is_made_from(values, spare)):
                    found.append(label_of(tensors.keys[number]))
        return found


def _is_made_from(values: np.ndarray, spare: np.ndarray) -> bool:
    """Whether it keeps their order, and their ties, as a cap does. A ReLU's input breaks ties."""
    steps, spare_steps = np.sign(np.diff(values)), np.sign(np.diff(spare))
    return bool(spare_steps.any() and ((spare_steps == steps) | (spare_steps == 0)).all())


def _differ_by_a_bias(values: np.ndarray, spare: np.ndarray, agreement: float) -> bool:
    added, axes = values - spare, range(values.ndim)
    biases = (added.mean(tuple(other for other in axes if other != axis), keepdims=True) for axis in axes)
    return any(distance(values, spare + bias) <= agreement for bias in biases if bias.size < values.size)
