"""An experiment on one kind of a layer's gradients does not pay for the other kind."""

import pytest
import torch
from nets import chain, culprit, randn
from torch import nn

from parity_runner import compare


class Product(torch.autograd.Function):
    asked = set()  # noqa: RUF012

    @staticmethod
    def forward(ctx, x, weight, wrong):
        ctx.save_for_backward(x, weight)
        ctx.wrong = wrong
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        gradients = [grad @ weight.T, x.T @ grad]
        if grad.dtype == torch.float64:
            Product.asked.add(ctx.needs_input_grad[:2])
        else:
            gradients[ctx.wrong] = gradients[ctx.wrong].half().float()
        return *gradients, None


class Layer(nn.Module):
    def __init__(self, wrong, needs_both):
        super().__init__()
        self.weight, self.wrong, self.needs_both = nn.Parameter(randn(16, 16)), wrong, needs_both

    def forward(self, x):
        if self.needs_both and torch.is_grad_enabled():
            assert x.requires_grad and self.weight.requires_grad
        return Product.apply(x, self.weight, self.wrong)


@pytest.mark.parametrize(("wrong", "alone"), [(0, (True, False)), (1, (False, True))])
@pytest.mark.parametrize("needs_both", [False, True])
def test_the_other_gradient_is_left_out_unless_the_layer_needs_it(wrong, alone, needs_both):
    Product.asked.clear()
    model = chain(first=nn.Linear(8, 16), layer=Layer(wrong, needs_both))
    report = compare(model, randn(32, 8), derivatives="none")
    assert culprit(report) == ("precision_loss", "layer", "backward"), report
    assert (alone in Product.asked) != needs_both
