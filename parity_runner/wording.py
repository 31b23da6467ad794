"""How numbers, names and foreign text are written, the same in every table and view."""

import math
import re
from collections.abc import Sequence

NOTHING = "-"

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
# What would steer a terminal, or is not allowed in XML.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    text = _COLOUR_CODES.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str, limit: int | None = None) -> str:
    text = " ".join(printable(text).split())
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:.3g}" if 0.1 <= abs(value) < 999 else f"{value:.1e}"


def in_a_column(value: float | None) -> str:
    """Always with an exponent, so that the eye can compare the rows."""
    return number(value) if not value or not math.isfinite(value) else f"{value:.1e}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def module_name(module: str | None) -> str:
    return NOTHING if module is None else module or "(root)"


def source_line(source: str | None) -> str | None:
    """A line in an installed package is named from the package down."""
    return source and re.sub(r"^.*[/\\](site|dist)-packages[/\\]", "", source)


def first_few(items: Sequence[str], limit: int | None) -> list[str]:
    if limit is None or len(items) <= limit:
        return list(items)
    return [*items[:limit], f"and {len(items) - limit:,} more"]


def joined(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def some_names(names: Sequence[str]) -> str:
    return ", ".join(first_few([f"`{name}`" for name in names], 3))


def subscript(place: Sequence[int | None]) -> str:
    """A part of a tensor as Python indexes it, such as `[:, 3]`."""
    return f"[{', '.join(':' if index is None else str(index) for index in place)}]"
