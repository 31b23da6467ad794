"""Single layers as exported programs, with their weights as further inputs.

Layers that are alike then share one program, which takes seconds to build, and a trial can vary them.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..protocol.executions import Exported


class _WithWeights(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.layers = [layer]  # in a list, so that its weights are no part of the program

    def forward(self, weights: dict[str, torch.Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        return torch.func.functional_call(self.layers[0], weights, args, kwargs)


class ExportedLayers:
    def __init__(self, execution: Exported, device: torch.device) -> None:
        self._execution, self._device = execution, device
        self._programs: dict[Any, Callable[..., Any]] = {}

    def convert(self, layer: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
        exported = torch.export.export(_WithWeights(layer), (_weights_of(layer), args, kwargs))
        # Its text has each op, with shapes, strides and dtypes, but not the values of any constants.
        graph = exported.graph_module.print_readable(print_output=False, include_stride=True)
        form = graph, str(exported.call_spec), layer if exported.constants else None
        if form not in self._programs:
            self._programs[form] = self._execution.build(exported, self._device)
        return lambda *args, **kwargs: self._programs[form](_weights_of(layer), args, kwargs)


def _weights_of(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.detach() for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}
