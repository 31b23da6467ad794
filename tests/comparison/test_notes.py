"""Notes on the layers that did not run, and on those that overflow."""

import pytest
import torch
from nets import Lambda, around, chain, culprit, randn, says
from torch import nn
from torch.nn import functional as F

from parity_runner import compare, watch

UNUSED = "did not run in this step"


class Parts(nn.Module):
    """It calls only `attention`, and uses the weights of the next three layers itself."""

    def __init__(self, has_spares):
        super().__init__()
        self.attention, self.idle = nn.MultiheadAttention(8, 2), nn.ReLU()
        self.applied, self.frozen, self.read = (nn.Linear(8, 8) for _ in range(3))
        self.frozen.requires_grad_(False)
        if has_spares:
            self.spare, self.head = nn.Linear(8, 8), around(nn.Tanh())

    def forward(self, x):
        x = F.linear(self.attention(x, x, x)[0], self.applied.weight)
        return x @ self.frozen.weight.T + self.read.bias.data


@pytest.mark.parametrize("backward", [True, False])
@pytest.mark.parametrize("has_spares", [True, False])
def test_only_layers_whose_weights_took_no_part_are_named(has_spares, backward):
    report = compare(Parts(has_spares), randn(6, 8), backward=backward)
    assert report.verdict == "round_off" and says(report, UNUSED) == has_spares, report
    assert says(report, "not checked: `spare`, `head`.") == has_spares


def test_a_layer_that_a_watched_step_runs_apart_is_not_named():
    model = Parts(has_spares=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer) as watched:
        with torch.no_grad():
            target = model.spare(randn(6, 8))
        F.mse_loss(model(randn(6, 8)), target).backward()
        optimizer.step()
    assert says(watched.reports[0], "not checked: `head`."), watched.reports[0]


def only_in_float32(x):
    wide = x.float()
    if wide.dtype != torch.float32:
        raise TypeError("This kernel takes float32.")
    return wide.tanh().to(x.dtype)


def test_overflows_are_listed_for_a_model_that_cannot_be_widened():
    net = chain(
        fine=nn.Linear(8, 8),
        kernel=Lambda(only_in_float32),
        first=Lambda(lambda x: x * 1e6 / 1e6),
        also_fine=nn.Tanh(),
        last=Lambda(lambda x: x * 1e6 / 1e6),
    )
    report = compare(net, randn(6, 8), dtype="float16", backward=False)
    assert culprit(report) == ("precision_loss", "first", "forward")
    assert says(report, "overflow in float16: `first`, `last`."), report
