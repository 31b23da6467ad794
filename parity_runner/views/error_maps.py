"""The map of each culprit's error, as inline SVG. page/error_map.html has the markup."""

import json
import math
from collections import defaultdict
from itertools import groupby
from typing import Any, NamedTuple

from markupsafe import Markup

from ..wording import joined, module_name, number
from .run import Row, Run
from .templates import rendered

_WIDTH, _HEIGHT = 512, 256
_STRIP = 32  # the height of a vector's map
_SHADES = 5  # of the style sheet, beside one for no error
_NOT_FINITE = "not-finite"

Cells = list[list[float | None]]


class _Side(NamedTuple):
    """One side of a map. That of a vector or a single number has no dimension."""

    dimension: int | None = None
    name: str = ""
    step: int = 1
    size: int = 1

    @property
    def title(self) -> str:
        cells = f", {self.step:,} to a cell" if self.step > 1 else ""
        name = f"dimension {self.dimension}" + ("" if self.name == "index" else f" ({self.name})")
        return f"{name}: 0 to {self.size - 1}{cells}"

    def ticks(self, most: int) -> dict[int, int]:
        """The first index of some cells, by cell."""
        cells = math.ceil(self.size / self.step)
        return {cell: cell * self.step for cell in range(0, cells, 1 << ((cells - 1) // most).bit_length())}


def error_maps(run: Run) -> list[Markup]:
    figures = []
    for position, culprit in enumerate(run.culprits, 1):
        try:
            figures += [_figure(culprit, position, len(run.culprits))] if culprit["error_map"] else []
        except (ValueError, LookupError, TypeError, ArithmeticError):
            continue  # a table that was edited by hand still has its page
    return figures


def _figure(culprit: Row, position: int, count: int) -> Markup:
    label = f"Culprit {position}: " if count > 1 else ""
    stored: dict[str, Any] = json.loads(culprit["error_map"])
    shape, cells = stored["shape"], stored["cells"]
    sides = [_Side(a["dimension"], a["name"], a["step"], shape[a["dimension"]]) for a in stored["axes"]]
    down, across = [_Side(), _Side(), *sides][-2:]
    hidden = [str(d) for d, size in enumerate(shape) if size > 1 and d not in (down[0], across[0])]
    bounds = _bounds(cells, stored["floor"])
    paths = _paths(cells, bounds)
    legend = {"shade-0": f"up to {number(stored['floor'])}" if stored["floor"] else "right"}
    legend |= {f"shade-{shade}": f"from {number(bound)}" for shade, bound in enumerate(bounds, 1)}
    if _NOT_FINITE in paths:
        legend[_NOT_FINITE] = "NaN or infinity on one side"
    return rendered(
        "error_map.html",
        place=f"{label}{module_name((culprit['modules'] or [None])[0])}, {culprit['phase']}",
        tensor=stored["tensor"],
        shape=shape,
        pattern=culprit["pattern"],
        hidden=f"dimension{'s' * (len(hidden) > 1)} {joined(hidden)}" if hidden else "",
        largest=max((cell for row in cells for cell in row if cell), default=None),
        down=down,
        across=across,
        width=_WIDTH,
        height=_HEIGHT if down.name else _STRIP,
        rows=len(cells),
        columns=len(cells[0]),
        paths=paths,
        legend=legend,
        id=position,
    )


def _bounds(cells: Cells, floor: float) -> list[float]:
    """Where each shade starts, in equal ratios. Beyond an error of 1 nothing is right, so the scale ends."""
    errors = [cell for row in cells for cell in row if cell]
    if not errors:
        return []
    high = min(max(errors), 1.0)
    low = min(floor or min(errors), high)
    low = low if low < high else high / 2
    return [low * (high / low) ** (shade / _SHADES) for shade in range(_SHADES)]


def _paths(cells: Cells, bounds: list[float]) -> dict[str, str]:
    """A path for each shade, in units of cells. An element for each cell would make the page far larger."""

    def style(cell: float | None) -> str:
        return _NOT_FINITE if cell is None else f"shade-{sum(cell >= bound for bound in bounds)}"

    paths: dict[str, str] = defaultdict(str)
    for y, row in enumerate(cells):
        x = 0
        for name, alike in groupby(row, style):
            length = len(list(alike))
            if name != "shade-0":
                paths[name] += f"M{x} {y}h{length}v1h-{length}z"
            x += length
    return paths
