"""The optimizer's update: torch's own pass, and small faults are found at their step."""

import inspect
from unittest.mock import patch

import pytest
import torch
from nets import assert_reproduces, chain, culprit, model_file, randn, says
from torch import nn

from parity_runner import compare
from parity_runner.worker.protocol.schema import Optimizer

NEEDS_MORE = (torch.optim.Optimizer, torch.optim.LBFGS, torch.optim.SparseAdam)
OPTIMIZERS = [
    kind for kind in vars(torch.optim).values() if isinstance(kind, type) and kind not in NEEDS_MORE
]
FORMS = [
    pytest.param(kind, {form: True} if form else {}, id=f"{kind.__name__}-{form or 'plain'}")
    for kind in OPTIMIZERS
    for form in ("", "foreach", "fused")
    if not form or form in inspect.signature(kind).parameters
]


def net():
    return chain(first=nn.Linear(8, 37), norm=nn.LayerNorm(37), act=nn.Tanh(), last=nn.Linear(37, 4))


def trained(kind, args=None, model=None, inputs=None, **keys):
    optimizer = {"_target_": f"{kind.__module__}.{kind.__name__}", "args": args or {}}
    inputs = randn(16, 8) if inputs is None else inputs
    return compare(model or net(), inputs, optimizer=optimizer, **keys)


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_each_of_torchs_optimizers_passes_five_steps(kind, form):
    only_matrices = chain(
        first=nn.Linear(8, 37, bias=False), act=nn.Tanh(), last=nn.Linear(37, 4, bias=False)
    )
    report = trained(kind, form, only_matrices if kind.__name__ == "Muon" else None, steps=5)
    assert list(report.steps.verdict) == ["round_off"] * 5
    assert says(report, "itself computes in bfloat16") == (kind.__name__ == "Muon")


@pytest.mark.parametrize(
    ("kind", "args", "keys"),
    [
        (
            torch.optim.Adam,
            {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": [0.8, 0.9999]},
            {},
        ),
        (
            torch.optim.SGD,
            {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True},
            {"clip_grad_norm": 0.01},
        ),
        (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}, {"loss_scale": 1000.0}),
        (torch.optim.AdamW, {"lr": 0.01}, {"dtype": "bfloat16", "clip_grad_norm": 0.1}),
        (torch.optim.AdamW, {"lr": 0.01, "fused": True}, {"dtype": "bfloat16"}),
        (torch.optim.AdamW, {"fused": True}, {"dtype": "float64", "clip_grad_norm": 0.1}),
        (torch.optim.AdamW, {"fused": True}, {"reference": {"dtype": "float32"}}),
        (torch.optim.Adam, {}, {"autocast": "float16", "loss_scale": 65536}),
        (torch.optim.Adam, {}, {"micro_batches": 2}),
        (torch.optim.Adam, {}, {"execution": "script"}),
    ],
)
def test_options_and_set_ups_pass(kind, args, keys):
    report = trained(kind, args, steps=3, **keys)
    assert report.verdict == "round_off" and set(report.steps.verdict) <= {"identical", "round_off"}


class Adam(torch.optim.Optimizer):
    """AdamW. Below float64, from its third step, `fault` changes the norm's update by about 1e-3."""

    def __init__(self, parameters, fault=None):
        super().__init__(parameters, {"lr": 1e-3, "betas": (0.9, 0.999), "fault": fault})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for index, weight in enumerate(group["params"]):
            state = self.state[weight]
            step = state["step"] = state.get("step", 0) + 1
            fault = group["fault"] if weight.dtype != torch.float64 and step >= 3 and index == 2 else None
            state["m"] = 0.9 * state.get("m", 0) + 0.1 * weight.grad
            state["v"] = 0.999 * state.get("v", 0) + 0.001 * weight.grad**2
            size = (state["v"] / (1 - 0.999 ** (step * (1.002 if fault == "bias correction" else 1)))).sqrt()
            update = (
                state["m"] / (1 - 0.9**step) / (size + (1e-3 * size.median() if fault == "epsilon" else 1e-8))
            )
            if fault == "tail":
                update[32:] *= 1.001
            if fault == "state":
                state["v"] = state["v"] * 1.001
            weight.mul_(1 - 1e-3 * (0.011 if fault == "weight decay" else 0.01)).sub_(update, alpha=1e-3)


@pytest.mark.parametrize("fault", ["bias correction", "weight decay", "epsilon", "tail", "state"])
def test_a_fault_of_a_thousandth_is_found_at_its_step_though_the_weights_are_near_1(fault):
    report = trained(Adam, {"fault": fault}, steps=4)
    assert (*culprit(report), report.culprit_step) == ("mismatch", "norm", "update", 3)
    assert list(report.steps.verdict) == ["round_off", "round_off", "mismatch", "mismatch"]
    assert set(report.tensors.step) == {3} and "`norm.weight`" in report.runs.summary[0]
    assert list(report.culprits.modules[0]) == ["norm"]


def test_wrong_clipping_is_found_though_adam_hardly_feels_it():
    clip, calls = nn.utils.clip_grad_norm_, []

    def spoilt(weights, limit, **options):
        calls.extend([None] * (weights[0].dtype == torch.float32))
        return clip(weights, limit * (1.001 if len(calls) == 2 and weights[0].dtype == torch.float32 else 1))

    with patch.object(nn.utils, "clip_grad_norm_", spoilt):
        report = trained(torch.optim.Adam, steps=3, clip_grad_norm=0.01)
    assert (report.verdict, report.culprit_op, report.culprit_step) == ("mismatch", "clip_grad_norm_", 2)
    assert "a constant factor of 1.001" in report.culprits.pattern[0]


def test_the_norm_of_millions_of_gradients_may_lose_what_a_plain_sum_does():
    report = trained(torch.optim.SGD, model=nn.Linear(2048, 2048), inputs=randn(1, 2048), clip_grad_norm=0.01)
    clipped = report.tensors.query("role == 'clipped_grad'")
    assert report.verdict == "round_off" and clipped.error.max() > 100 * 2.0**-24


class RoundedBeta(torch.optim.Optimizer):
    """A kernel that holds its rate in the weights' dtype, and is off by `slip` below float64."""

    def __init__(self, parameters, beta, slip=0.0):
        super().__init__(parameters, {"beta": beta, "slip": slip})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for weight in group["params"]:
            rest = 1 - torch.tensor(group["beta"], dtype=weight.dtype)
            weight -= (
                weight.grad
                * rest
                * (1 + group["slip"] * (weight.dtype != torch.float64))
                / (1 - group["beta"])
            )


@pytest.mark.parametrize(
    ("args", "verdict"), [({"beta": 0.9999}, "round_off"), ({"beta": 0.9, "slip": 1e-4}, "mismatch")]
)
def test_a_rate_near_1_may_be_rounded_and_no_other_excuses_as_much(args, verdict):
    assert trained(RoundedBeta, args).verdict == verdict


class Descent(torch.optim.Optimizer):
    """With a factor that only a fused form has, which the reference's plain form leaves out."""

    def __init__(self, parameters, factor, fused=False):
        super().__init__(parameters, {"factor": factor, "fused": fused})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for weight in group["params"]:
            weight -= weight.grad * (group["factor"] if group["fused"] else 0.1)


@pytest.mark.parametrize(
    ("factor", "verdict"), [(float(torch.tensor(0.1)), "precision_loss"), (0.1 * (1 + 1e-6), "mismatch")]
)
def test_a_float32_constant_in_a_float64_update_is_lost_precision_and_no_larger_error_is(factor, verdict):
    assert trained(Descent, {"factor": factor, "fused": True}, dtype="float64").verdict == verdict


class Signs(torch.optim.Optimizer):
    """Steps by the sign of a difference that is all round-off, or with `margin`, that is not."""

    def __init__(self, parameters, margin=0.0):
        super().__init__(parameters, {"margin": margin})

    @torch.no_grad()
    def step(self):
        margin = self.param_groups[0]["margin"]
        for weight in self.param_groups[0]["params"]:
            if "old" in self.state[weight]:
                flip = -1 if margin and weight.dtype != torch.float64 else 1
                weight -= 1e-3 * flip * (weight.grad * 0.3 * (1 + margin) - self.state[weight]["old"]).sign()
            self.state[weight]["old"] = weight.grad * 0.1 * 3


@pytest.mark.parametrize(("margin", "verdict"), [(0.0, "round_off"), (1e-4, "mismatch")])
def test_a_sign_may_flip_only_within_round_off_of_zero(margin, verdict):
    assert trained(Signs, {"margin": margin}, nn.Linear(8, 64), steps=2).verdict == verdict


@pytest.mark.parametrize(
    ("dtype", "rate", "verdict", "is_noted"),
    [
        ("bfloat16", 1e-6, "precision_loss", False),
        ("bfloat16", 1e-3, "round_off", True),
        ("float32", 1e-10, "round_off", True),
        ("float32", 1e-3, "round_off", False),
    ],
)
def test_swallowed_updates_are_lost_precision_only_in_a_narrow_dtype(dtype, rate, verdict, is_noted):
    report = trained(torch.optim.Adam, {"lr": rate}, dtype=dtype)
    assert (report.verdict, says(report, "stay as they are")) == (verdict, is_noted)
    assert report.passed or (
        report.culprit_phase == "update" and "100% of the weights" in report.runs.summary[0]
    )


class Compensated(torch.optim.Optimizer):
    """Descent that keeps what a narrow weight cannot hold."""

    def __init__(self, parameters, keeps):
        super().__init__(parameters, {"keeps": keeps})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, change = self.state[weight], weight.grad * -1e-5
            if self.param_groups[0]["keeps"] == "master":
                weight.copy_(state.setdefault("master", weight.to(torch.float32, copy=True)).add_(change))
            else:
                before, due = weight.clone(), change + state.get("rest", 0)
                state["rest"] = due - (weight.add_(due) - before)


@pytest.mark.parametrize("keeps", ["master", "rest"])
def test_an_update_that_the_optimizer_keeps_for_later_is_not_lost(keeps):
    assert trained(Compensated, {"keeps": keeps}, dtype="bfloat16", steps=3).verdict == "round_off"


class Damped(torch.optim.SGD):
    """Its step depends on the epsilon of `dtype`, or else of each weight's."""

    def __init__(self, weights, dtype=None, factor=1, asks_in="step"):
        super().__init__(weights, lr=0.1)
        self.defaults.update(dtype=dtype, factor=factor)
        self.kept = self.epsilon_for(self.param_groups[0]["params"][0]) if asks_in == "__init__" else None

    def epsilon_for(self, weight):
        return torch.finfo(getattr(torch, self.defaults["dtype"] or "", weight.dtype)).eps

    def step(self):
        for weight in self.param_groups[0]["params"]:
            factor = 1 if weight.dtype == torch.float64 else self.defaults["factor"]
            weight.data -= weight.grad * (factor * 0.1 / (1 + 1e6 * (self.kept or self.epsilon_for(weight))))


@pytest.mark.parametrize("asks_in", ["step", "__init__"])
@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (1.01, "mismatch")])
def test_the_reference_updates_with_the_epsilon_that_the_candidate_got(dtype, factor, verdict, asks_in):
    assert trained(Damped, {"dtype": dtype, "factor": factor, "asks_in": asks_in}).verdict == verdict


class Promoting(Damped):
    def epsilon_for(self, weight):
        return torch.finfo(torch.promote_types(weight.dtype, torch.float32)).eps


@pytest.mark.parametrize("asks_in", ["step", "__init__"])
@pytest.mark.parametrize(("kind", "verdict"), [(Promoting, "round_off"), (Damped, "mismatch")])
def test_another_optimizer_takes_the_epsilon_that_it_would_in_the_candidates_dtype(kind, verdict, asks_in):
    theirs = {"_target_": f"{__name__}.Promoting", "args": {"asks_in": "step"}}
    report = trained(kind, {"asks_in": asks_in}, dtype="bfloat16", reference={"optimizer": theirs})
    assert report.verdict == verdict


class Averaging(Promoting):
    """It keeps tensors in an attribute, counts in a closure, and asks for one more `finfo` in 16 bits."""

    def __init__(self, weights):
        super().__init__(weights)
        self.averages = {weight: weight.detach().clone() for weight in self.param_groups[0]["params"]}
        self.steps = 0
        self.count = lambda: setattr(self, "steps", self.steps + 1)

    def step(self):
        self.count()
        for weight, average in self.averages.items():
            average.lerp_(weight.data, 0.1)
            if weight.element_size() == 2:
                weight.grad.clamp_(max=torch.finfo(weight.dtype).max)
            weight.data -= weight.grad * (0.1 * self.steps / (1 + 1e6 * self.epsilon_for(weight)))


@pytest.mark.parametrize(
    ("dtype", "factor", "verdict"),
    [("weight.dtype", 1, "round_off"), ("torch.float64", 1, "round_off"), ("weight.dtype", 1.01, "mismatch")],
)
def test_a_schedule_takes_the_epsilon_that_the_candidates_got(run, dtype, factor, verdict):
    before = f"""
def optimizer(model):
    weight, plain = model.weight, torch.optim.SGD(model.parameters(), lr=0.1)
    slip = 1 if weight.dtype == torch.float64 else {factor}
    rate = lambda step: slip**step / (1 + step + 1e6 * torch.finfo({dtype}).eps)
    return plain, torch.optim.lr_scheduler.LambdaLR(plain, rate)
"""
    assert run(model_file("nn.Linear(8, 4)", before=before), optimizer="file", steps=3).row.verdict == verdict


def test_finding_an_optimizers_epsilon_does_not_depend_on_what_else_it_keeps():
    assert trained(Averaging, dtype="bfloat16", steps=2).verdict == "round_off"


class Hooking(Damped):
    def __init__(self, weights):
        super().__init__(weights, asks_in="__init__")
        for weight in self.param_groups[0]["params"]:
            weight.register_hook(lambda gradient: gradient / 2)


def test_finding_an_optimizers_epsilon_leaves_no_hook_on_the_weights():
    assert trained(Hooking).verdict == "round_off"


def test_an_optimizer_with_another_epsilon_than_the_references_is_a_mismatch():
    theirs = {"_target_": "torch.optim.Adafactor", "args": {"lr": 0.1, "eps": [None, 1e-3]}}
    keys = {
        "dtype": "bfloat16",
        "reference": {"optimizer": theirs},
        "loss": lambda y: y.float().square().mean() / 10,
    }
    assert trained(torch.optim.Adafactor, {"lr": 0.1, "eps": [1e-30, 1e-3]}, **keys).verdict == "mismatch"


def test_adafactor_passes_in_bfloat16_whose_epsilon_it_takes():
    report = trained(torch.optim.Adafactor, {"lr": 0.1}, dtype="bfloat16", steps=2)
    assert list(report.steps.verdict) == ["round_off"] * 2, report


def test_adam_in_float16_loses_its_epsilon():
    report = trained(torch.optim.Adam, dtype="float16", loss=lambda y: y.sum() * 1e-3)
    assert (report.verdict, report.culprit_phase, report.runs.cause[0]) == (
        "precision_loss",
        "update",
        "unstable",
    )


def test_scaled_gradients_that_overflow_skip_the_update():
    report = trained(torch.optim.Adam, autocast="float16", loss_scale=2.0**30)
    assert (report.verdict, report.culprit_phase) == ("precision_loss", "backward") and says(
        report, "was skipped"
    )


@pytest.mark.parametrize(("fault", "verdict"), [(None, "round_off"), ("tail", "mismatch")])
def test_another_optimizer_may_be_the_reference(fault, verdict):
    report = trained(Adam, {"fault": fault}, steps=3, reference={"optimizer": "adamw"})
    assert report.verdict == verdict and says(report, "each kept its own state")


def test_the_reference_may_change_one_argument():
    report = trained(torch.optim.Adam, {"lr": 0.01}, reference={"optimizer": {"args": {"eps": 1e-4}}})
    assert (report.verdict, report.culprit_phase) == ("mismatch", "update")


@pytest.mark.parametrize(
    ("tolerance", "verdict"),
    [
        ({"exempt": ["norm"]}, "round_off"),
        ({"scale": 100}, "round_off"),
        ("assert_close", "round_off"),
        ({"policy": "assert_close", "rtol": 0, "atol": 0}, "mismatch"),
    ],
)
def test_the_tolerance_holds_for_updates_too(tolerance, verdict):
    assert trained(Adam, {"fault": "tail"}, steps=3, tolerance=tolerance).verdict == verdict


def test_like_sides_are_identical():
    assert trained(torch.optim.Adam, steps=2, dtype="float64", tolerance="bitwise").verdict == "identical"


def test_empty_scalar_and_complex_weights():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            values = torch.zeros(0, 8), torch.tensor(0.5), torch.randn(8, dtype=torch.complex64)
            self.weights = nn.ParameterList(values)

        def forward(self, x):
            return (torch.cat([x, self.weights[0]]) * self.weights[1] * self.weights[2]).abs()

    assert trained(torch.optim.Adam, model=Odd(), steps=2, clip_grad_norm=0.1).verdict == "round_off"


def test_sparse_gradients_and_frozen_weights():
    model = chain(table=nn.Embedding(50, 8, sparse=True), frozen=nn.Linear(8, 4).requires_grad_(False))
    report = trained(torch.optim.SparseAdam, model=model, inputs=torch.arange(6), steps=2)
    assert report.verdict == "round_off" and set(report.tensors.query("phase == 'update'").module) == {
        "table"
    }


class Noisy(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data += torch.randn_like(weight) * 1e-3


class Raising(torch.optim.SGD):
    def step(self):
        if self.param_groups[0]["params"][0].dtype == torch.float32:
            raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("kind", "args", "verdict", "words"),
    [
        (Noisy, {}, "inconclusive", "random numbers of its own"),
        (Raising, {}, "crash", "raised in the update"),
        (torch.optim.LBFGS, {}, "error", "closure"),
        (torch.optim.Adam, {"rate": 1}, "error", "unexpected keyword argument 'rate'"),
        (nn.ParameterList, {}, "error", "must be a torch.optim.Optimizer"),
    ],
)
def test_an_optimizer_that_cannot_be_judged_is_named(kind, args, verdict, words):
    report = trained(kind, args, steps=2)
    assert report.verdict == verdict and words in report.runs.summary[0]


@pytest.mark.slow
def test_a_fused_kernel_that_ignores_strides_gets_a_reproducer(run):
    text = model_file(
        "nn.Sequential(nn.Linear(8, 6))",
        before="""
import os
class Descent(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            gradient = weight.grad
            if self.param_groups[0]["fused"] and not os.environ.get("FIXED"):
                gradient = gradient.as_strided(weight.shape, weight.stride())
            weight.data -= 0.1 * gradient
def optimizer(model):
    def transpose(weight):
        weight.grad = weight.grad.t().contiguous().t()
    model[0].weight.register_post_accumulate_grad_hook(transpose)
    return Descent(model.parameters(), {"fused": True})
""",
    )
    report = run(text, optimizer="file")
    assert culprit(report) == ("mismatch", "0", "update")
    assert_reproduces(report)


def test_an_optimizer_that_is_built_already_is_refused():
    with pytest.raises(ValueError, match="use watch"):
        compare(net(), randn(6, 8), optimizer=torch.optim.Adam(net().parameters()))


def test_a_scale_that_the_loss_cannot_hold_is_refused():
    report = trained(torch.optim.SGD, dtype="float16", loss=torch.mean, loss_scale=65536)
    assert report.verdict == "error" and "too large for a loss in float16" in report.runs.summary[0]


class WithSpareLayer(nn.Module):
    """The spare layer gets a gradient of zeros, or none."""

    def __init__(self, gives_zeros):
        super().__init__()
        torch.manual_seed(0)
        self.used, self.spare, self.gives_zeros = nn.Linear(8, 4), nn.Linear(8, 4), gives_zeros

    def forward(self, x):
        return self.used(x) + 0 * self.spare(x) if self.gives_zeros else self.used(x)


@pytest.mark.parametrize("on_candidate", [True, False])
def test_zeros_for_a_gradient_of_none_fail_only_if_the_optimizer_tells_them_apart(on_candidate):
    def report_with(kind, **args):
        sides = {"model": WithSpareLayer(on_candidate), "reference_model": WithSpareLayer(not on_candidate)}
        return trained(kind, args, clip_grad_norm=0.1, **sides)

    assert report_with(torch.optim.SGD, lr=0.1).passed
    report = report_with(torch.optim.AdamW, lr=0.1)
    assert culprit(report) == ("mismatch", "spare", "update")
    assert f"zeros on the {'candidate' if on_candidate else 'reference'}" in report.runs.summary[0]


DECAYS_ALL = """
    class Decaying(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data *= 1 - 0.1 * 0.1
            super().step()

    def build():
        return nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 4))

    def inputs():
        return torch.randn(6, 8)

    def optimizer(model, is_own=False):
        plain = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
        return Decaying(model.parameters(), lr=0.1) if is_own else plain
"""


def test_an_optimizer_must_leave_a_frozen_weight_alone(run):
    own, plain = (Optimizer("file", args={"is_own": is_own}) for is_own in (True, False))
    assert run(DECAYS_ALL, optimizer=plain).passed
    assert culprit(run(DECAYS_ALL, {"optimizer": plain}, optimizer=own)) == ("mismatch", "0", "update")
