"""Dataclasses as JSON, and back by their annotations. A worker has no library but the standard one for this.

Decoding evaluates the annotations on Python 3.7, so those classes write `List[X]` and `Optional[X]`.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Any, Callable, TypeVar, get_type_hints

T = TypeVar("T")


def encoded(value: Any) -> str:
    return json.dumps(value, default=vars)


def decoded(kind: type[T], parsed: Any) -> T:
    """Unknown keys are left out and missing ones take their defaults, so old traces stay readable."""
    return _decoder(kind)(parsed)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=None)
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin = getattr(kind, "__origin__", None)
    if type(None) in getattr(kind, "__args__", ()):  # the only union is Optional
        present = _decoder(kind.__args__[0])
        return lambda parsed: None if parsed is None else present(parsed)
    if origin is list:
        item = _decoder(kind.__args__[0])
        return lambda parsed: [item(each) for each in parsed]
    if origin is dict:
        value = _decoder(kind.__args__[1])
        return lambda parsed: {name: value(each) for name, each in parsed.items()}
    if isinstance(kind, type) and issubclass(kind, tuple):
        parts = [_decoder(hint) for hint in get_type_hints(kind).values()]
        named_tuple: Any = kind
        return lambda parsed: named_tuple(*(part(each) for part, each in zip(parts, parsed)))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = get_type_hints(kind)
        fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(kind)}
        return lambda parsed: kind(**{n: fields[n](each) for n, each in parsed.items() if n in fields})
    return lambda parsed: parsed
