import gc

import pytest
import torch
from nets import Spoilt, around, randn, scaled
from torch import nn

from parity_runner import compare

WIDTH = 37  # tells these tests' tensors from all others


class Hooked(nn.Tanh):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.register_forward_hook(self.scale)  # a cycle

    def scale(self, module, inputs, output):
        return output * self.weight


def tensors_alive():
    return sum(issubclass(type(each), torch.Tensor) and WIDTH in each.shape for each in gc.get_objects())


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("middle", "verdict", "may_collect"),
    [
        (nn.ReLU, "round_off", False),
        (lambda: Spoilt(scaled(0.01)), "mismatch", False),
        (Hooked, "round_off", True),
    ],
)
def test_compare_frees_its_copies_as_it_returns(no_collector, monkeypatch, middle, verdict, may_collect):
    net, x = around(middle(), WIDTH), randn(6, 8)
    if not may_collect:  # a collection takes longer than a small comparison
        monkeypatch.delattr(gc, "collect")
    before = tensors_alive()
    report = compare(net, x)
    assert (report.verdict, tensors_alive()) == (verdict, before)
