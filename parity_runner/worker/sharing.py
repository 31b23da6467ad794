"""How far the sides of a job can share random draws. Imports no torch."""

from __future__ import annotations

from typing import Any, Sequence


def draw_sharing(sides: Sequence[dict[str, Any]]) -> str:
    """`replayed` op by op; `unfused`, but for dropout inside attention and RNN kernels; or `off`."""
    if not all(side["can_watch_ops"] and side["setup"]["execution"] == "eager" for side in sides):
        return "off"
    return "replayed" if all(side["setup"]["device"] == "cpu" for side in sides) else "unfused"
