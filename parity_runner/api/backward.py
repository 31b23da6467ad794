"""Reading a backward graph: which module call made each `grad_fn`."""

from typing import Any

import pandas as pd
import torch

from ..worker.observe.graph import graph_rows
from ..worker.observe.observer import Listener, Observer
from ..worker.protocol.journal import Journal
from .live import arguments_of


class BackwardGraph:
    """`output` is what the model returned, and `table` has a row for each node behind it."""

    def __init__(self, output: Any, rows: dict[Any, dict[str, Any]]) -> None:
        self.output = output
        self.table = pd.DataFrame(list(rows.values()))
        self._rows = rows

    def __getitem__(self, grad_fn: Any) -> dict[str, Any]:
        """The row of a node, such as `output.grad_fn` or one of its `next_functions`."""
        return self._rows[grad_fn]

    def __repr__(self) -> str:
        return repr(self.table)


def backward_graph(model: torch.nn.Module, inputs: Any) -> BackwardGraph:
    """Run an ordinary forward pass of `model` itself, and name the maker of each node that it creates."""
    names = {id(module): name for name, module in model.named_modules()}
    observer = Observer(Listener(), names, torch.device("cpu"), Journal(), (), lambda call: model)
    args, kwargs = arguments_of(inputs)
    with observer.attached({}), torch.enable_grad():
        return BackwardGraph(model(*args, **kwargs), graph_rows(observer))
