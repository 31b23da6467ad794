"""Optimizers that compute in another dtype than their weights have."""

import pytest
import torch
from nets import chain, randn
from timm.optim import AdafactorBigVision
from torch import nn

from parity_runner import compare, watch


def compared(kind, args, dtype, **keys):
    optimizer = {"_target_": f"{kind.__module__}.{kind.__name__}", "args": args}
    return compare(net(), randn(16, 8), optimizer=optimizer, dtype=dtype, steps=2, **keys)


def watched(kind, args, dtype):
    model = net().to(getattr(torch, dtype))
    optimizer = kind(model.parameters(), **args)
    with watch(model, optimizer, at_steps=[2]) as loop:
        for _ in range(2):
            optimizer.zero_grad()
            model(randn(16, 8).to(getattr(torch, dtype))).float().square().mean().backward()
            optimizer.step()
    return loop.reports[0]


def net():
    return chain(first=nn.Linear(8, 37), act=nn.Tanh(), last=nn.Linear(37, 4))


class MastersAside(torch.optim.Optimizer):
    """Descent on copies that are not in `state`. An average of the weights is no such copy."""

    def __init__(self, parameters, keeps, factor=1):
        super().__init__(parameters, {"keeps": keeps, "factor": factor})
        self.weights = self.param_groups[0]["params"]
        copies = [weight.detach().clone() for weight in self.weights]
        self.copies = copies if keeps == "narrow" else [each.float() for each in copies]
        if keeps == "flat":
            self.copies = torch.cat([each.flatten() for each in self.copies])

    @torch.no_grad()
    def step(self):
        keeps, sizes = self.defaults["keeps"], [weight.numel() for weight in self.weights]
        copies = self.copies.split(sizes) if keeps == "flat" else self.copies
        for weight, copy in zip(self.weights, copies, strict=True):
            if keeps == "renewed":
                copy.copy_(weight)
            change = weight.grad * -1e-5 * (self.defaults["factor"] if weight.element_size() == 2 else 1)
            if keeps == "average":
                copy.lerp_(weight.add_(change).float(), 0.1)
            else:
                weight.copy_(copy.view_as(weight).add_(change))


@pytest.mark.parametrize("check", [compared, watched])
@pytest.mark.parametrize(
    ("args", "verdict"),
    [
        ({"keeps": "list"}, "round_off"),
        ({"keeps": "flat"}, "round_off"),
        ({"keeps": "narrow"}, "precision_loss"),
        ({"keeps": "average"}, "precision_loss"),
        ({"keeps": "renewed"}, "precision_loss"),
        ({"keeps": "list", "factor": 0}, "precision_loss"),
    ],
)
def test_masters_outside_the_state_keep_an_update_only_if_they_take_it_up(args, verdict, check):
    assert check(MastersAside, args, "bfloat16").verdict == verdict


def test_masters_outside_the_state_pass_beside_a_plain_optimizer():
    plain = {"optimizer": {"_target_": "torch.optim.SGD", "args": {"lr": 1e-5}}}
    assert compared(MastersAside, {"keeps": "list"}, "bfloat16", reference=plain).verdict == "round_off"


class MastersInState(torch.optim.Optimizer):
    def __init__(self, parameters, renews):
        super().__init__(parameters, {"renews": renews})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master = self.state[weight].setdefault("master", weight.to(torch.float32, copy=True))
            if self.defaults["renews"] == "always" or (
                self.defaults["renews"] == "if edited" and not torch.equal(master.to(weight), weight)
            ):
                master.copy_(weight)
            weight.copy_(master.add_(weight.grad, alpha=-1e-4))


@pytest.mark.parametrize("check", [compared, watched])
@pytest.mark.parametrize(
    ("renews", "verdict"), [("never", "round_off"), ("if edited", "round_off"), ("always", "precision_loss")]
)
def test_a_master_that_each_step_takes_from_its_weight_keeps_nothing(renews, verdict, check):
    assert check(MastersInState, {"renews": renews}, "bfloat16").verdict == verdict


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_setting_that_names_the_states_dtype_follows_that_state(dtype):
    args = {"lr": 0.05, "momentum_dtype": getattr(torch, dtype)}
    assert watched(AdafactorBigVision, args, dtype).verdict == "round_off"


class Upcasting(torch.optim.Optimizer):
    """Momentum in float32, by ops that refuse two dtypes. `factor` is wrong in all but float64."""

    def __init__(self, parameters, state_dtype, factor):
        super().__init__(parameters, {"state_dtype": state_dtype, "factor": factor})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            dtype = getattr(torch, self.defaults["state_dtype"], weight.dtype)
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight, dtype=dtype))
            momentum.lerp_(weight.grad.float(), 0.5)
            factor = 1 if weight.dtype == torch.float64 else self.defaults["factor"]
            wide = weight.float()  # the weight itself, if that has float32
            wide.sub_(momentum * factor / momentum.flatten().dot(weight.grad.float().flatten()).abs().sqrt())
            if weight.dtype == torch.bfloat16 or self.defaults["state_dtype"] == "float32":
                weight.copy_(wide)


@pytest.mark.parametrize("check", [compared, watched])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (1.2, "mismatch")])
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [("float32", "the weight's"), ("float32", "float32"), ("bfloat16", "float32")]
)
def test_an_optimizer_that_casts_to_float32_is_judged(dtype, state_dtype, factor, verdict, check):
    assert check(Upcasting, {"state_dtype": state_dtype, "factor": factor}, dtype).verdict == verdict
