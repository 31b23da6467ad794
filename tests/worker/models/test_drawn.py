"""Which weights count as drawn, and so may be replaced."""

import copy

import pytest
import torch
from torch import nn

from parity_runner.worker.models.drawn import DrawnTensors


def is_drawn(change):
    """Of a new layer's weight, after `change(layer, other)`."""
    drawn = DrawnTensors()
    with drawn.watching(), torch.no_grad():
        layer, other = nn.Linear(8, 8), nn.Linear(8, 8)
        changed = change(layer, other)
    layer = changed if isinstance(changed, nn.Module) else layer
    return drawn.in_model(layer)[id(layer.weight)]


def assign(layer, values):
    layer.weight = nn.Parameter(values)


STILL_DRAWN = {
    "as_built": lambda layer, other: None,
    "orthogonal": lambda layer, other: nn.init.orthogonal_(layer.weight),
    "truncated": lambda layer, other: nn.init.trunc_normal_(layer.weight, std=1.5),
    "scaled": lambda layer, other: layer.weight.mul_(0.5),
    "padding_row": lambda layer, other: layer.weight[0].fill_(0),
    "cast": lambda layer, other: layer.to(torch.bfloat16),
    "deep_copy": lambda layer, other: copy.deepcopy(layer),
    "own_formula": lambda layer, other: assign(layer, torch.randn(8, 8) / 8**0.5),
    "copied_draw": lambda layer, other: layer.weight.copy_(torch.randn(8, 8).T * 0.02),
}
NO_LONGER_DRAWN = {
    "loaded": lambda layer, other: layer.load_state_dict(other.state_dict()),
    "assigned": lambda layer, other: layer.load_state_dict(other.state_dict(), assign=True),
    "from_a_copy": lambda layer, other: layer.load_state_dict(copy.deepcopy(other).state_dict()),
    "cloned": lambda layer, other: assign(layer, other.weight.clone()),
    "taken": lambda layer, other: setattr(layer.weight, "data", other.weight.data),
    "merged": lambda layer, other: layer.weight.add_(other.weight @ other.weight / 100),
    "transposed": lambda layer, other: assign(layer, layer.weight.T.contiguous()),
    "quantised": lambda layer, other: layer.weight.mul_(100).round_().div_(100),
    "pruned": lambda layer, other: layer.weight.mul_(torch.ones(8, 8).tril()),
    "computed": lambda layer, other: assign(layer, torch.linspace(0, 1, 64).view(8, 8)),
}


@pytest.mark.parametrize("name", [*STILL_DRAWN, *NO_LONGER_DRAWN])
def test_a_weight_is_drawn_until_another_tensor_is_written_into_it(name):
    assert is_drawn({**STILL_DRAWN, **NO_LONGER_DRAWN}[name]) == (name in STILL_DRAWN)


def test_a_build_may_export_and_compile():
    with DrawnTensors().watching():
        layer, x = nn.Linear(8, 8), torch.randn(2, 8)
        programs = (
            torch.export.export(layer, (x,)).module(),
            torch.compile(layer, backend="eager", fullgraph=True),
        )
        assert all(torch.equal(program(x), layer(x)) for program in programs)
