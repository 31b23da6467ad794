"""A reentrant checkpoint runs a backward pass of its own, and all of that is judged."""

import pytest
import torch
from nets import around, culprit, randn
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from parity_runner import compare


def steeper(tensor, factor):
    return tensor if tensor.dtype == torch.float64 else tensor + (factor - 1) * (tensor - tensor.detach())


INSIDES = {
    "its own weight": lambda m, x, factor: (x @ steeper(m.matrix, factor)).tanh(),
    "a layer scale": lambda m, x, factor: x + m.child(x) * steeper(m.matrix[0], factor),
    "a child's weight": lambda m, x, factor: x @ steeper(m.child.weight, factor),
    "a child's output": lambda m, x, factor: steeper(m.child(x), factor).tanh(),
}


class Block(nn.Module):
    def __init__(self, inside, factor):
        super().__init__()
        self.matrix, self.child = nn.Parameter(randn(16, 16) / 4), nn.Linear(16, 16)
        self.inside, self.factor = inside, factor

    def forward(self, x):
        return checkpoint(lambda x: INSIDES[self.inside](self, x, self.factor), x, use_reentrant=True)


@pytest.mark.parametrize("inside", INSIDES)
def test_a_wrong_gradient_after_its_last_module_is_found(inside):
    before = torch.autograd.backward, torch.autograd.grad
    assert compare(around(Block(inside, 1)), randn(32, 8)).verdict == "round_off"
    assert culprit(compare(around(Block(inside, 1.001)), randn(32, 8))) == ("mismatch", "middle", "backward")
    assert (torch.autograd.backward, torch.autograd.grad) == before


class Recomputing(torch.autograd.Function):
    """It holds torch's own `backward`, and so starts a pass that nothing announces."""

    run_backward = staticmethod(torch.autograd.backward)

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            Recomputing.run_backward(ctx.function(ctx.x), gradient)
        return None, ctx.x.grad


class OwnCheckpoint(Block):
    def forward(self, x):
        return Recomputing.apply(lambda x: INSIDES[self.inside](self, x, self.factor), x)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (1.001, "mismatch")])
def test_a_weights_gradient_is_judged_though_no_call_was_seen_to_use_it(factor, verdict):
    report = compare(around(OwnCheckpoint("its own weight", factor)), randn(32, 8))
    assert report.verdict == verdict, report


class Steeper(nn.Linear):
    """Its weight's gradient is too steep in the calls that are told so."""

    def forward(self, x, is_faulty):
        return nn.functional.linear(x, steeper(self.weight, 1.2) if is_faulty else self.weight, self.bias)


class FewDigitsBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ (x if x.dtype == torch.float64 else (x + 1000) - 1000)


class LosesDigits(nn.Linear):
    def forward(self, x, is_faulty):
        return FewDigitsBack.apply(x, self.weight) + self.bias if is_faulty else super().forward(x)


class Repeated(nn.Module):
    def __init__(self, places, faulty=None, kind=Steeper):
        super().__init__()
        self.layer, self.places, self.faulty = kind(16, 16), places.split(), faulty

    def forward(self, x):
        for number, place in enumerate(self.places):
            given = x.tanh(), number == self.faulty
            x = checkpoint(self.layer, *given, use_reentrant=True) if place == "in" else self.layer(*given)
        return x


@pytest.mark.parametrize("places", ["in in out", "out in in", "out in out", "in out in out"])
def test_autocast_may_change_the_order_in_which_a_shared_weights_gradients_arrive(places):
    def report_with(faulty):
        return compare(around(Repeated(places, faulty)), randn(32, 8), autocast="bfloat16")

    assert report_with(None).verdict == "round_off"
    for faulty in range(3):
        assert culprit(report_with(faulty)) == ("mismatch", "middle.layer", "backward")


def test_a_call_whose_gradient_arrives_later_can_be_tried_alone():
    report = compare(around(Repeated("in in", 0, LosesDigits)), randn(32, 8))
    assert culprit(report) == ("precision_loss", "middle.layer", "backward")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (1.2, "mismatch")])
def test_one_call_may_use_its_weight_inside_and_after_checkpoints_under_autocast(factor, verdict):
    class Looped(Block):
        def forward(self, x):
            steps = [
                lambda x: x + (x @ (steeper(self.matrix, factor) if factor != 1 else self.matrix)).tanh()
            ]
            return checkpoint_sequential(steps * 6, 3, x, use_reentrant=True)

    assert compare(around(Looped(None, factor)), randn(32, 8), autocast="bfloat16").verdict == verdict


class Checkpointed(nn.ModuleList):
    def __init__(self, layers, are_reentrant, **keys):
        super().__init__(layers)
        self.are_reentrant, self.keys = are_reentrant, keys

    def forward(self, x):
        for layer, is_reentrant in zip(self, self.are_reentrant, strict=True):
            x = checkpoint(layer, x, use_reentrant=is_reentrant, **self.keys)
        return x


@pytest.mark.parametrize(("keeps_masks", "verdict"), [(True, "round_off"), (False, "mismatch")])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_masks_that_are_drawn_again_are_shared_in_micro_batches_too(is_reentrant, keeps_masks, verdict):
    layers = [nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), nn.Linear(16, 16)) for _ in range(2)]
    block = Checkpointed(layers, [is_reentrant] * 2, preserve_rng_state=keeps_masks)
    assert compare(around(block), randn(6, 8), micro_batches=2).verdict == verdict


def test_the_copies_that_autograd_makes_are_no_other_values():
    block = Checkpointed([nn.GRUCell(16, 16), nn.GRUCell(16, 16)], [True, False])
    assert compare(around(block), randn(6, 8)).verdict == "round_off"
