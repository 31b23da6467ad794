"""The jobs that a sweep's axes make between them."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value")


def combinations(axes: Mapping[str, Sequence[Value]], one_at_a_time: Collection[str]) -> list[list[Value]]:
    """Each job's values: the product of the axes, where at most one in `one_at_a_time` is varied.

    With a=[1, 2] and b=[3, 4] both in `one_at_a_time`, the jobs are [1, 3], [1, 4] and [2, 3].
    """
    jobs: list[tuple[list[Value], bool]] = [([], False)]  # with whether such an axis is varied already
    for name, values in axes.items():
        is_single = name in one_at_a_time
        jobs = [
            ([*job, value], has_left or (is_single and index > 0))
            for job, has_left in jobs
            for index, value in enumerate(values[:1] if is_single and has_left else values)
        ]
    return [job for job, _ in jobs]
