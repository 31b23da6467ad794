"""The fused cells that an LSTM or a GRU runs on a device. torch has no CPU kernels for them.

Each forward op leaves its gates in a workspace for its backward op, in the order that CUDA's kernels use.
"""

from __future__ import annotations

from typing import Any, Callable

import torch


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    input_gates: Any, hidden_gates: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    into, forget, new, out = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(
        4, 1
    )
    into, forget, new, out = into.sigmoid(), forget.sigmoid(), new.tanh(), out.sigmoid()
    next_cell = forget * cell + into * new
    return out * next_cell.tanh(), next_cell, torch.cat([into, forget, new, out], 1)


def _lstm_backward(
    of_hidden: Any, of_cell: Any, cell: Any, next_cell: Any, workspace: Any, has_bias: bool
) -> Any:
    into, forget, new, out = workspace.chunk(4, 1)
    of_hidden, of_cell = (torch.zeros_like(cell) if each is None else each for each in (of_hidden, of_cell))
    squashed = next_cell.tanh()
    of_cell = of_cell + of_hidden * out * (1 - squashed * squashed)
    of_gates = torch.cat(
        [
            of_cell * new * into * (1 - into),
            of_cell * cell * forget * (1 - forget),
            of_cell * into * (1 - new * new),
            of_hidden * squashed * out * (1 - out),
        ],
        1,
    )
    return of_gates, of_cell * forget, of_gates.sum(0) if has_bias else None


def _gru(
    input_gates: Any, hidden_gates: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    given, recurrent = (
        _biased(input_gates, input_bias).chunk(3, 1),
        _biased(hidden_gates, hidden_bias).chunk(3, 1),
    )
    reset, keep = (given[0] + recurrent[0]).sigmoid(), (given[1] + recurrent[1]).sigmoid()
    new = (given[2] + reset * recurrent[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, recurrent[2]], 1)


def _gru_backward(of_output: Any, workspace: Any, has_bias: bool) -> Any:
    reset, keep, new, hidden, recurrent = workspace.chunk(5, 1)
    of_new = of_output * (1 - keep) * (1 - new * new)
    of_both = [of_new * recurrent * reset * (1 - reset), of_output * (hidden - new) * keep * (1 - keep)]
    of_gates = torch.cat([*of_both, of_new], 1), torch.cat([*of_both, of_new * reset], 1)
    return (*of_gates, of_output * keep, *(each.sum(0) if has_bias else None for each in of_gates))


CELLS: dict[str, Callable[..., Any]] = {
    "aten._thnn_fused_lstm_cell": _lstm,
    "aten._thnn_fused_lstm_cell_backward_impl": _lstm_backward,
    "aten._thnn_fused_gru_cell": _gru,
    "aten._thnn_fused_gru_cell_backward": _gru_backward,
}
