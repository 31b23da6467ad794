"""The jobs that a sweep's axes make between them."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value")


def combinations(
    axes: Mapping[str, Sequence[Value]], one_at_a_time: Collection[str]
) -> Iterator[list[Value]]:
    """Of the axes in `one_at_a_time`, at most one leaves its first value."""
    is_single = [name in one_at_a_time for name in axes]
    for choice in itertools.product(*map(enumerate, axes.values())):
        if sum(single and index > 0 for single, (index, _) in zip(is_single, choice, strict=True)) <= 1:
            yield [value for _, value in choice]
