"""The backward graph as rows: each node, with the module call that made it."""

from __future__ import annotations

from typing import Any

from ..base import compat
from .observer import Observer


def graph_rows(observer: Observer) -> dict[Any, dict[str, Any]]:
    owners = {node: call for node, call in observer.gradients.owners.items() if not _is_ours(node)}
    numbers = {node: number for number, node in enumerate(owners)}
    return {
        node: {
            "node": numbers[node],
            "grad_fn": compat.node_name(node),
            "next_nodes": [numbers[target] for target, _ in node.next_functions if target in numbers],
            "module": call.id.module,
            "call": call.id.number,
            "module_type": call.kind,
            "settings": call.settings,
            "source": call.source,
        }
        for node, call in owners.items()
    }


def _is_ours(node: Any) -> bool:
    return compat.node_name(node) in ("_AttachBackward", "AccumulateGrad")
