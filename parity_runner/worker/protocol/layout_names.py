"""The values of `input_layout` and `gradient_layout`."""

from __future__ import annotations

from typing import Mapping

AS_GIVEN, EXPANDED = "as_given", "expanded"
# A reference's `gradient_layout`, where the candidate's is moved. The second has an expanded one's values.
ORDINARY = CONTIGUOUS, UNIFORM = "contiguous", "uniform"
# With the fewest dimensions that a tensor needs for the layout to change it.
LEAST_RANKS = {"transposed": 2, "sliced": 1, "padded": 2, "offset": 0}
INPUT_LAYOUTS = (AS_GIVEN, *LEAST_RANKS)
GRADIENT_LAYOUTS = (*INPUT_LAYOUTS, EXPANDED)
OF_INPUT, EACH = "@", "*"  # as in sliced@1, sliced@mask and sliced@*


def split(input_layout: str) -> tuple[str, str]:
    """The layout, and the input that it is for."""
    layout, _, name = input_layout.partition(OF_INPUT)
    return layout, name or EACH


def is_for_each(input_layout: str) -> bool:
    return input_layout.endswith(OF_INPUT + EACH)


def for_each(input_layout: str, ranks: Mapping[str, int]) -> list[str]:
    """One for each input that the layout would change. Where that is only one, it needs no name."""
    layout, _ = split(input_layout)
    names = [name for name, rank in ranks.items() if layout in LEAST_RANKS and rank >= LEAST_RANKS[layout]]
    return [layout + OF_INPUT + name for name in names] if len(names) > 1 else [layout]


def of_reference(gradient_layout: str) -> dict[str, str]:
    """Its job keeps the values in ordinary memory, or a kernel that ignores strides would be wrong alike."""
    ordinary = {AS_GIVEN: AS_GIVEN, EXPANDED: UNIFORM}.get(gradient_layout, CONTIGUOUS)
    return {"input_layout": AS_GIVEN, "gradient_layout": ordinary}
