"""`watch` checks the code between and around the modules, or says that it did not."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from loops import batches, loop_with, squares, summary, watched_reports
from nets import Lambda, chain, culprit, says
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from whole_loops import kernel, mlp, off, spoiling

from parity_runner import watch

LEFT = []


class Leaving(nn.Module):
    """It leaves an auxiliary loss somewhere, as a mixture of experts does."""

    def __init__(self):
        super().__init__()
        self.body, self.listed = mlp(), []

    def forward(self, x, where=None):
        made = self.body(x)
        extra = kernel(made.softmax(1), "loss").square().mean()
        if where == "attribute":
            self.extra = extra
        elif where:
            (LEFT if where == "global" else self.listed).append(extra)
        return made


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return off(self.body(x))


class Reversible(torch.autograd.Function):
    """A checkpoint of the user's own."""

    @staticmethod
    def forward(ctx, run, x):
        ctx.run, ctx.x = run, x.detach()
        return run(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.run(x).backward(gradient)
        return None, x.grad


class AsItIs(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return off(gradient)


def in_a_table(model, x, number):
    table = torch.zeros(2, 16, 4)
    table[0] += kernel(model(x), "loss")
    table[1].copy_(model(x.flip(0)))
    return table.square().mean()


def through_a_view(model, x, number):
    made = model(x) * 1
    made[:, :2].mul_(kernel(made[:, 2:].clone(), "loss"))
    return made.square().mean()


def as_numbers(model, x, number):
    with torch.no_grad():
        target = model.target(x).numpy()
    return (model.body(x) - torch.tensor(target)).square().mean()


def in_inference_mode(model, x, number):
    with torch.inference_mode():
        target = model.target(x)
    return (model.body(x) - target.clone()).square().mean()


def with_target():
    return nn.ModuleDict({"body": mlp(), "target": mlp(8, 4, Lambda(off)).requires_grad_(False)})


def with_hook(model, x, number):
    made = model(x)
    made.register_hook(lambda gradient: off(gradient))
    return made.square().mean()


def frozen_for_a_while(model, x, number):
    model.requires_grad_(False).eval()
    judged = model(x.requires_grad_())
    model.requires_grad_(True).train()
    return (kernel(model(x), "loss") * judged).mean()


def adversarial(model, x, number):
    (slope,) = torch.autograd.grad(kernel(model(x.requires_grad_()), "loss").square().sum(), x)
    return squares(model, x.detach() + slope, number)


def adapted(model, x, number):
    weights = dict(model.named_parameters())
    slopes = torch.autograd.grad(squares(model, x, number), list(weights.values()), create_graph=True)
    moved = {
        name: weights[name] - 0.1 * kernel(each, "loss") for name, each in zip(weights, slopes, strict=True)
    }
    return torch.func.functional_call(model, moved, (x,)).square().mean()


def split_in_two(model, x, number):
    made = model(x)
    leaf = made.detach().requires_grad_()
    kernel(leaf, "loss").square().mean().backward()
    return (made * leaf.grad).sum()


def by_a_number(model, x, number):
    class Size(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: off(x.norm()))

    made = model(x)
    return made.square().mean() / Size.apply(made.detach()).item()


def twice_under_autocast(model, x, number):
    with torch.autocast("cpu", torch.bfloat16):
        return kernel(model(x[:8]), "loss").square().mean() + model(x[8:]).square().mean()


def of_a_policy(model, x, number):
    """The ratio is 1 and the advantages have a mean of 0, so the loss is all round-off."""
    chances, advantage = kernel(model(x), "loss").log_softmax(1)[:, 0], x[:, 0] - x[:, 0].mean()
    return -((chances - chances.detach()).exp() * advantage).mean()


def with_a_metric(model, x, number):
    loss = kernel(model(x), "loss").square().mean()
    with torch.no_grad():
        torch.as_tensor(loss).float()
    return loss


def defined_in_the_step(model, x, number):
    class Late(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: off(x))
        backward = staticmethod(lambda ctx, gradient: gradient)

    return Late.apply(model(x)).square().mean()


STEPS = {
    "attribute": (Leaving, lambda m, x, n: m(x, "attribute").square().mean() + m.extra),
    "list": (Leaving, lambda m, x, n: m(x, "list").square().mean() + m.listed.pop()),
    "global": (Leaving, lambda m, x, n: m(x, "global").square().mean() + sum(LEFT[-1:])),
    "forward": (Direct, lambda m, x, n: m.forward(x).square().mean()),
    "criterion": (mlp, lambda m, x, n: Lambda(off)(m(x)).square().mean()),
    "penalty": (mlp, lambda m, x, n: squares(m, x, n) + kernel(m.last.weight, "loss").square().sum()),
    "no_module": (mlp, lambda m, x, n: F.linear(x, kernel(m.first.weight, "loss")).square().mean()),
    "before": (mlp, lambda m, x, n: squares(m, kernel(x.requires_grad_(), "loss"), n)),
    "identity": (mlp, lambda m, x, n: AsItIs.apply(m(x)).square().mean()),
    "checkpoint": (
        mlp,
        lambda m, x, n: checkpoint(
            lambda h: kernel(m.last(h), "loss").square(), m.first(x), use_reentrant=True
        ).mean(),
    ),
    "own_checkpoint": (
        mlp,
        lambda m, x, n: Reversible.apply(lambda h: off(m.last(h)), m.first(x)).square().mean(),
    ),
    "table": (mlp, in_a_table),
    "view": (mlp, through_a_view),
    "numbers": (with_target, as_numbers),
    "inference": (with_target, in_inference_mode),
    "hook": (mlp, with_hook),
    "frozen": (lambda: mlp(8, 4, nn.BatchNorm1d(16), nn.Dropout(0.1)), frozen_for_a_while),
    "adversarial": (mlp, adversarial),
    "adapted": (mlp, adapted),
    "split": (mlp, split_in_two),
    "number": (mlp, by_a_number),
    "autocast": (mlp, twice_under_autocast),
    "policy": (mlp, of_a_policy),
    "metric": (mlp, with_a_metric),
    "sampled": (
        mlp,
        lambda m, x, n: torch.distributions.Beta(kernel(m(x), "loss").exp(), 1.0).rsample().mean(),
    ),
    "scripted": (
        lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 4))),
        lambda m, x, n: kernel(m(x), "loss").square().mean(),
    ),
    "late": (mlp, defined_in_the_step),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_a_fault_anywhere_between_the_batch_and_the_loss_is_found(name):
    build, step = STEPS[name]
    (right,) = watched_reports(loop_with(step, count=2), build)
    with spoiling("loss"):
        (wrong,) = watched_reports(loop_with(step, count=1), build)
    assert (right.verdict, wrong.verdict) == ("round_off", "mismatch")


CALLS = 0


def counting(where):
    """A layer that scales by how often it was called, and keeps that count outside itself."""
    global CALLS
    CALLS, count, counts = 0, 0, {"number": 0, "list": []}

    def layer(x):
        global CALLS
        nonlocal count
        CALLS, count, counts["number"] = CALLS + 1, count + 1, counts["number"] + 1
        counts["list"].append(None)
        kept = {"global": CALLS, "closure": count, "dict": counts["number"], "nested": len(counts["list"])}
        return kernel(x * kept[where], "loss")

    return chain(body=mlp(), counting=Lambda(layer))


@pytest.mark.parametrize("fault", [None, "loss"])
@pytest.mark.parametrize("where", ["global", "closure", "dict", "nested"])
def test_a_count_outside_the_model_is_put_back_for_each_pass_and_for_the_loop(where, fault):
    with spoiling(fault):
        (report,) = watched_reports(loop_with(squares, count=3), lambda: counting(where), at_steps=[2])
    assert culprit(report)[:2] == (("mismatch", "counting") if fault else ("round_off", None)), report


def test_a_step_whose_optimizer_never_steps_is_no_pass():
    model = mlp()
    with watch(model, torch.optim.SGD(model.parameters())) as watched:
        squares(model, batches(1)[0]["x"], 1).backward()
    assert watched.reports[0].verdict == "inconclusive" and "No update moved" in summary(watched.reports[0])


def test_a_culprit_outside_any_module_is_named_by_its_line():
    def step(model, x, number):
        return kernel(model(x), "loss").square().mean()

    with spoiling("loss"):
        (report,) = watched_reports(loop_with(step, count=1), mlp)
    line = f"test_watch_whole_step.py:{step.__code__.co_firstlineno + 1}"
    assert culprit(report) == ("mismatch", line, "backward") and "whole_loops.py" in report.culprits.source[0]


def test_a_cast_in_the_loop_that_loses_digits_is_found():
    step = loop_with(lambda model, x, number: model(x).bfloat16().float().square().mean(), count=1)
    assert watched_reports(step, mlp)[0].verdict == "precision_loss"


def edited_as_an_array(model, x, number):
    made = model(x) * 1
    made.detach().numpy()[:, 0] = 0
    return (made - 1).square().mean()


def filled_unseen(model, x, number):
    made = model(x)
    weights = torch.empty_like(made)
    weights.numpy()[:] = made.detach().numpy()
    return (made * weights).mean()


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, n: torch.compile(lambda y: y.square().mean(), backend="aot_eager")(m(x)),
        lambda m, x, n: torch.vmap(torch.square)(m(x)).mean(),
        filled_unseen,
        edited_as_an_array,
    ],
    ids=["compiled", "transform", "unseen_kernel", "array"],
)
def test_code_that_cannot_be_followed_is_no_pass_and_hides_no_fault_behind_it(step):
    (report,) = watched_reports(loop_with(step, count=1), mlp)
    assert report.verdict == "inconclusive" and report.runs.cause[0] == "unchecked"
    with spoiling("model"):
        (report,) = watched_reports(loop_with(step, count=1), mlp)
    assert culprit(report) == ("mismatch", "middle.0", "backward")


def test_a_value_that_enters_a_module_by_an_attribute_is_no_pass():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.factor

    def step(model, x, number):
        model.factor = model.bias.exp()
        return squares(model, x, number)

    (report,) = watched_reports(loop_with(step, count=1), lambda: Scaled(8, 4))
    assert report.verdict == "inconclusive"


def test_a_check_leaves_the_containers_that_hooks_fill_as_they_were():
    seen, model = [], mlp()
    model.first.register_forward_hook(lambda module, given, made: seen.append(made))
    with watch(model) as watched:
        squares(model, batches(1)[0]["x"], 1).backward()
    assert watched.reports[0].passed and len(seen) == 1


@pytest.mark.parametrize("where", ["closure", "dict"])
def test_a_hook_with_state_of_its_own_is_checked_and_left_as_it_was(where):
    def build():
        model, mean, means = mlp(), torch.zeros(16, 8), {}

        def hook(gradient):
            if where == "dict":
                means["first"] = means.get("first", 0) * 0.9 + gradient
            return gradient + (means["first"] if where == "dict" else mean.mul_(0.9).add_(gradient))

        model.first.weight.register_hook(hook)
        return model

    assert all(each.passed for each in watched_reports(loop_with(squares, count=3), build, at_steps=[1, 2]))


@pytest.mark.parametrize("is_attribute", [False, True])
@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_that_is_not_torchs_is_rewound(make, is_attribute):
    def build():
        generator = make(0)

        class Mixing(nn.Module):
            def forward(self, x):
                return x * getattr(self, "own", generator).random()

        model = mlp(8, 4, Mixing())
        vars(model.middle[1]).update({"own": make(0)} if is_attribute else {})
        return model

    assert watched_reports(loop_with(squares, count=2), build)[0].passed


@pytest.mark.parametrize("fault", [None, "model"])
def test_lazy_layers(fault):
    def build():
        return chain(first=nn.LazyLinear(8), norm=nn.LazyBatchNorm1d(), drop=nn.Dropout(0.2), rest=mlp())

    with spoiling(fault):
        (report,) = watched_reports(loop_with(squares, count=2), build)
    assert culprit(report)[:2] == (("mismatch", "rest.middle.0") if fault else ("round_off", None))


def test_a_model_that_cannot_be_copied_is_no_pass():
    def build():
        model = mlp()
        model.last.rows = (n for n in range(3))
        return model

    (report,) = watched_reports(loop_with(squares, count=1), build)
    assert report.verdict == "inconclusive" and "last.rows" in summary(report)


@pytest.mark.slow
def test_a_generation_that_the_loss_uses_is_sampled_and_its_cache_rewound():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

    def step(model, x, number):
        tokens = model.generate(
            x[:2, :3].abs().long(), max_new_tokens=10, min_new_tokens=10, do_sample=True, pad_token_id=0
        )
        return model(tokens, labels=tokens).loss

    config = transformers.LlamaConfig(vocab_size=32, **sizes)
    (report,) = watched_reports(
        loop_with(step, count=1), lambda: transformers.LlamaForCausalLM(copy.deepcopy(config))
    )
    assert report.verdict == "round_off" and says(report, "8 were checked")


def test_the_users_own_function_modes_are_left_as_they_were():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, at_steps=[2]) as watched:
        for batch in batches(3):
            with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
                squares(model, batch["x"], 1).backward()
                optimizer.step()
    assert watched.reports[0].passed and not torch.overrides._get_current_function_mode_stack()


def test_a_model_that_keeps_its_own_output_is_freed():
    model = mlp()
    model.last.register_forward_hook(lambda module, given, made: vars(module).update(kept=made))
    with watch(model):
        squares(model, batches(1)[0]["x"], 1).backward()
    weight = weakref.ref(model.last.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_line_can_be_exempt():
    loop = loop_with(lambda model, x, number: kernel(model(x), "loss").square().mean(), count=1)
    with spoiling("loss"):
        (report,) = watched_reports(loop, mlp, tolerance={"exempt": ["test_watch_whole_step.py:*"]})
    assert report.passed and "not exempt" in summary(report)


def test_a_copy_never_talks_to_other_ranks(tmp_path, monkeypatch):
    class Summed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (made := x.clone(), torch.distributed.all_reduce(made))[0])
        backward = staticmethod(lambda ctx, gradient: gradient)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (report,) = watched_reports(
            loop_with(lambda m, x, n: Summed.apply(m(x)).square().mean(), count=2), mlp
        )
    finally:
        torch.distributed.destroy_process_group()
    assert report.verdict == "inconclusive" and "other ranks" in summary(report)
