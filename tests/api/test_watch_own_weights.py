"""`watch` on loops that read or move the weights themselves, beside an optimizer."""

import contextlib

import pytest
import torch
from nets import randn
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity_runner import watch


class Moved(torch.autograd.Function):
    """Adds to a weight in place. In float32 it goes `slip` times as far."""

    @staticmethod
    def forward(ctx, weight, change, slip):
        weight.add_(change * (1 if weight.dtype == torch.float64 else slip))


class SlippingSGD(torch.optim.Optimizer):
    def __init__(self, weights, slip):
        super().__init__(weights, {"lr": 0.1, "slip": slip})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            weight -= weight.grad * group["lr"] * (1 if weight.dtype == torch.float64 else group["slip"])


def verdicts_of_sam(steps=2, move_slip=1, update_slip=1, names_optimizer=False):
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    optimizer = SlippingSGD(model.parameters(), update_slip)
    with watch(model, optimizer if names_optimizer else None) as watched:
        for seed in range(steps):
            model(randn(6, 8, seed=seed)).square().mean().backward()
            with torch.no_grad():
                before = [weight.clone() for weight in model.parameters()]
                for weight in model.parameters():
                    Moved.apply(weight, weight.grad / 20, move_slip)
            optimizer.zero_grad()
            model(randn(6, 8, seed=seed)).square().mean().backward()
            with torch.no_grad():
                for weight, old in zip(model.parameters(), before, strict=True):
                    weight.copy_(old)
            optimizer.step()
            optimizer.zero_grad()
    return [report.verdict for report in watched.reports]


@pytest.mark.parametrize("names_optimizer", [False, True])
@pytest.mark.parametrize(
    ("slips", "verdict"),
    [({}, "round_off"), ({"move_slip": 1.02}, "mismatch"), ({"update_slip": 1.02}, "mismatch")],
)
def test_a_move_between_two_passes_is_checked_and_so_is_the_update_after_it(slips, verdict, names_optimizer):
    assert verdicts_of_sam(**slips, names_optimizer=names_optimizer) == [verdict]


def test_such_a_move_alone_is_no_pass_for_the_optimizer():
    assert verdicts_of_sam(steps=1) == ["inconclusive"]


class Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, difference, slip):
        ctx.gradient = 2 * difference * (1 if difference.dtype == torch.float64 else slip)
        return difference.square().sum()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradient * gradient, None


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (1.02, "mismatch")])
@pytest.mark.parametrize("pull", [0, 0.1], ids=["fixed", "moving_average"])
def test_a_penalty_may_use_the_weights_of_earlier_steps(pull, slip, verdict):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, at_steps=[1, 2, 3]) as watched:
        anchor = model.weight.detach().clone()
        for seed in range(3):
            penalty = Distance.apply(model.weight - anchor, slip if seed == 2 else 1)
            (model(randn(6, 8, seed=seed)).square().mean() + penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
            anchor.lerp_(model.weight.detach(), pull)
    assert [report.verdict for report in watched.reports] == ["round_off", "round_off", verdict]


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (1.02, "mismatch")])
def test_a_reentrant_checkpoint_in_the_loop_may_take_a_view_of_a_weight(slip, verdict):
    model = nn.Linear(8, 8)
    with watch(model) as watched:
        hidden = model(randn(6, 8))
        checkpoint(
            lambda x: Distance.apply(x @ model.weight.t(), slip), hidden, use_reentrant=True
        ).backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert watched.reports[0].verdict == verdict


def test_transformers_still_checkpoints_its_layers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).train()
    model.gradient_checkpointing_enable()
    tokens, counts = torch.randint(50, (2, 6)), []
    for watching in (contextlib.nullcontext(), watch(model)):
        saved = []
        with watching as watched:
            with torch.autograd.graph.saved_tensors_hooks(lambda t, to=saved: to.append(t) or t, lambda t: t):
                loss = model(input_ids=tokens, labels=tokens).loss
            counts.append(len(saved))
            loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
    assert counts[0] == counts[1] and watched.reports[0].verdict == "round_off"


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (1.02, "mismatch")])
@pytest.mark.parametrize("starts_frozen", [False, True])
def test_a_net_that_is_frozen_during_the_first_update_has_its_own_checked_too(starts_frozen, slip, verdict):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)).requires_grad_(not starts_frozen)
    turns = [
        (model[1], SlippingSGD(model[1].parameters(), 1)),
        (model[0], SlippingSGD(model[0].parameters(), slip)),
    ]
    with watch(model) as watched:
        for net, optimizer in turns * 2:
            model.requires_grad_(False)
            net.requires_grad_(True)
            model(randn(6, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [report.verdict for report in watched.reports] == ["round_off", verdict]


@pytest.mark.parametrize(("thawed_at", "steps"), [(3, [1, 3]), (14, [1])])
def test_weights_that_are_thawed_early_get_a_check(thawed_at, steps):
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer) as watched:
        for step in range(1, 16):
            model[0].requires_grad_(step >= thawed_at)
            optimizer.zero_grad()
            model(randn(6, 8)).square().mean().backward()
            optimizer.step()
    assert [(each.steps.step[0], each.verdict) for each in watched.reports] == [
        (n, "round_off") for n in steps
    ]


@pytest.mark.parametrize(
    ("rates", "slip", "verdict"),
    [([0, 0.1, 0.1], 1, "round_off"), ([0, 0.1, 0.1], 1.02, "mismatch"), ([0, 0, 0], 1, "inconclusive")],
)
@pytest.mark.parametrize("is_outside", [False, True], ids=["in_the_model", "outside_it"])
def test_updates_by_hand_are_watched_until_one_moves_a_weight(is_outside, rates, slip, verdict):
    model, scale = nn.Linear(8, 4), nn.Parameter(torch.ones(4))
    with watch(model) as watched:
        for rate in rates:
            (model(randn(6, 8)) * scale).square().mean().backward()
            with torch.no_grad():
                for weight in (*model.parameters(), scale):
                    Moved.apply(weight, weight.grad * -rate, slip if (weight is scale) == is_outside else 1)
                    weight.grad = None
    assert [report.verdict for report in watched.reports] == [verdict]


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (1.02, "mismatch")])
def test_a_kernel_that_gives_the_loop_a_number_after_its_backward_pass_is_checked(slip, verdict):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gradient):
            return gradient.norm() * (1 if gradient.dtype == torch.float64 else slip)

    model = nn.Linear(8, 4)
    with watch(model) as watched:
        model(randn(6, 8)).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1 / Norm.apply(model.weight.grad).item()).step()
    assert watched.reports[0].verdict == verdict


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (1.02, "mismatch")])
def test_no_grad_holds_inside_a_reentrant_checkpoint_in_the_loop(slip, verdict):
    def loss(scores):
        with torch.no_grad():
            target = scores.softmax(1)
        return Distance.apply(scores - target, slip)

    model = nn.Linear(8, 4)
    with watch(model) as watched:
        checkpoint(loss, model(randn(6, 8)), use_reentrant=True).backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert watched.reports[0].verdict == verdict


def test_weights_may_be_saved_replaced_for_a_pass_and_put_back():
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, at_steps=[2]) as watched:
        for seed in range(2):
            saved = model.weight.detach().clone()
            model.weight.data = model.weight.data.sign() / 5
            model(randn(6, 8, seed=seed)).square().mean().backward()
            with torch.no_grad():
                model.weight.copy_(saved)
            optimizer.step()
            optimizer.zero_grad()
    assert watched.reports[0].verdict == "round_off"
