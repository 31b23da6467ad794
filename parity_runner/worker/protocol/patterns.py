"""What a wrong tensor's error looks like: in words, and as a small map."""

from dataclasses import dataclass
from typing import List, Optional


def wrong_from(largest: float) -> float:
    """The relative error above which an element belongs to the pattern, given the largest."""
    return min(largest / 8, 1e-3)


@dataclass
class MapAxis:
    dimension: int
    name: str
    step: int  # indices to a cell


@dataclass
class ErrorMap:
    shape: List[int]
    axes: List[MapAxis]  # down, then across. A vector has only the second, and a single number neither.
    floor: float  # a local error up to this is no part of the pattern
    # Rows of cells, each with its largest local error: 0 up to the floor, and None for a NaN or an infinity.
    cells: List[List[Optional[float]]]


@dataclass
class Pattern:
    words: str
    error_map: ErrorMap
