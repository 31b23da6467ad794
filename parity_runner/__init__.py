"""Tell round-off from a bug when two PyTorch set-ups give different numbers.

The names below are the whole Python API. The modules that they come from are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.backward import BackwardGraph, backward_graph
    from .api.compare import assert_parity, compare
    from .api.kernel import assert_kernel
    from .api.report import Report, load_report
    from .api.watching.watch import watch

__all__ = [
    "BackwardGraph",
    "Report",
    "assert_kernel",
    "assert_parity",
    "backward_graph",
    "compare",
    "load_report",
    "watch",
]

# Imported on first use, since the command line must start without torch or pandas.
_HOMES = {
    "assert_kernel": "kernel",
    "assert_parity": "compare",
    "compare": "compare",
    "Report": "report",
    "load_report": "report",
    "BackwardGraph": "backward",
    "backward_graph": "backward",
    "watch": "watching.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".api.{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
