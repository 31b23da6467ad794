"""The values of `input_layout` and `gradient_layout`."""

from __future__ import annotations

from typing import Mapping

AS_GIVEN, EXPANDED = "as_given", "expanded"
# The reference's `gradient_layout` when the candidate's is unusual. UNIFORM has the same values as an
# expanded gradient, in ordinary memory.
ORDINARY = CONTIGUOUS, UNIFORM = "contiguous", "uniform"
# Each layout, and the fewest dimensions that a tensor needs for the layout to change it.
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
    """Expand `sliced@*` to `sliced@x`, `sliced@y`, for each input that it would change. One needs no name."""
    layout, _ = split(input_layout)
    names = [name for name, rank in ranks.items() if layout in LEAST_RANKS and rank >= LEAST_RANKS[layout]]
    return [layout + OF_INPUT + name for name in names] if len(names) > 1 else [layout]


def of_reference(gradient_layout: str) -> dict[str, str]:
    """The reference's layout keys. It gets ordinary strides, or it would share a kernel's stride bug."""
    ordinary = {AS_GIVEN: AS_GIVEN, EXPANDED: UNIFORM}.get(gradient_layout, CONTIGUOUS)
    return {"input_layout": AS_GIVEN, "gradient_layout": ordinary}
