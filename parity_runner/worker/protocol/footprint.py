"""How a model's size decides the way in which a job handles it."""

from __future__ import annotations

from typing import Sequence

from .schema import Job, Setup

# Paging costs time, and a smaller model's reference takes 2 GB at most without it.
LARGE_MODEL = 1 << 27  # weights
LARGE_TENSOR = 1 << 18  # elements: one huge page of float64
IS_LARGE = "is_large"  # a worker's journal has this entry while it builds such a model

LARGE_BATCH = 1 << 22  # values. A convolutional net's trace then takes several GB.
VALUES_PER_TOKEN = 256  # what an integer input counts for, since each becomes a vector


def can_page(reference: Setup, job: Job) -> bool:
    """Whether the reference may leave weights on disk until an op needs them.

    Not if it trains, which changes every weight, or is compiled, and so reads them unseen.
    """
    trains = job.steps > 1 or job.has_optimizer
    how = [reference.device, reference.dtype, reference.execution, reference.memory_format]
    return how == ["cpu", "float64", "eager", "contiguous"] and not trains


def is_worth_paging(sizes: Sequence[int]) -> list[bool]:
    """For each parameter, given all their sizes, whether to leave it on disk until it is needed."""
    is_large = sum(sizes) >= LARGE_MODEL
    return [is_large and size >= LARGE_TENSOR for size in sizes]
