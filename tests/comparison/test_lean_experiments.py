"""An experiment on one kind of a layer's gradients does not pay for the other kind."""

import pytest
import torch
from nets import chain, culprit, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity_runner import compare

BACKWARD_PASSES = []  # in float64: the gradients that each worked out


def noted(name, tensor, is_wrong):
    def arrive(gradient):
        if gradient.dtype == torch.float64:
            BACKWARD_PASSES[-1].add(name)
        return gradient.half().float() if is_wrong and gradient.dtype == torch.float32 else gradient

    copy = tensor.clone()
    if copy.requires_grad:
        copy.register_hook(arrive)
    return copy


class Layer(nn.Module):
    def __init__(self, wrong, is_checkpointed):
        super().__init__()
        self.weight, self.wrong, self.is_checkpointed = nn.Parameter(randn(16, 16)), wrong, is_checkpointed

    def product(self, x):
        BACKWARD_PASSES.append(set())
        return noted("x", x, self.wrong == "x") @ noted("weight", self.weight, self.wrong == "weight")

    def forward(self, x):
        assert self.weight.requires_grad and x.requires_grad == torch.is_grad_enabled()
        return checkpoint(self.product, x, use_reentrant=True) if self.is_checkpointed else self.product(x)


@pytest.mark.parametrize("wrong", ["x", "weight"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_other_gradient_is_left_out_unless_the_layer_cannot_do_that(wrong, is_checkpointed):
    BACKWARD_PASSES.clear()
    model = chain(first=nn.Linear(8, 16), layer=Layer(wrong, is_checkpointed))
    report = compare(model, randn(32, 8))
    assert culprit(report) == ("precision_loss", "layer", "backward"), report
    assert ({wrong} in BACKWARD_PASSES) != is_checkpointed
