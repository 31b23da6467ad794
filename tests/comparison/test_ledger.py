"""Every result of every run is accounted for, and what cannot be compared is no pass."""

import collections
import dataclasses
import itertools
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Lambda, Spoilt, around, chain, culprit, randn, says, scaled
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity_runner import compare

RESULTS = (
    "tensor",
    "array",
    "number",
    "hidden",
    "loss",
    "grad",
    "input_grad",
    "buffer",
    "parameter",
    "input",
)


class Corrupted(nn.Module):
    """A small net, of which one result is wrong in one of the candidate's runs."""

    def __init__(self, layers, result, run, factor):
        super().__init__()
        self.body, self.scale = nn.Sequential(*layers), nn.Parameter(torch.rand(4) + 1)
        self.register_buffer("seen", torch.rand(4) + 1)
        self.scale.register_post_accumulate_grad_hook(self.after_accumulation)
        self.result, self.run, self.factor = result, run, factor
        Corrupted.runs, Corrupted.wrong = itertools.count(), {}

    @staticmethod
    def after_accumulation(parameter):
        parameter.grad.mul_(Corrupted.wrong.get("grad", 1))

    def forward(self, x, spare):
        is_due = x.dtype == torch.float32 and next(Corrupted.runs) == self.run
        Corrupted.wrong = wrong = {self.result: self.factor} if is_due else {}
        spare.data.mul_(wrong.get("input", 1))
        self.seen.data.mul_(wrong.get("buffer", 1))
        self.scale.data.mul_(wrong.get("parameter", 1))
        if spare.requires_grad:
            spare.register_hook(lambda grad: grad * wrong.get("input_grad", 1))
        y = self.body(x) + self.scale.sum() * 0.1 + (spare - spare.detach()).sum()
        size = y.detach().abs() + 1
        return {
            "tensor": y * wrong.get("tensor", 1),
            "array": (size * wrong.get("array", 1)).numpy(),
            "number": float(size.mean()) * wrong.get("number", 1),
            "hidden": types.SimpleNamespace(inner=types.SimpleNamespace(value=size * wrong.get("hidden", 1))),
        }


def loss_of(output):
    total = output["tensor"].square().mean()
    return total + total.detach() * (Corrupted.wrong.get("loss", 1) - 1)


LAYERS = st.sampled_from(
    [nn.Tanh, nn.ReLU, nn.GELU, nn.Dropout, lambda: nn.BatchNorm1d(8), lambda: nn.LayerNorm(8)]
)


def corrupted(kinds, result, run, factor, seed):
    torch.manual_seed(seed)
    layers = [layer for kind in kinds for layer in (nn.Linear(8, 8), kind())]
    inputs = (torch.randn(6, 8), (torch.rand(3) + 1).requires_grad_())
    return compare(Corrupted(layers, result, run, factor), inputs, loss=loss_of, repeats=4)


@pytest.mark.parametrize("result", RESULTS)
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    kinds=st.lists(LAYERS, min_size=1, max_size=3),
    run=st.integers(0, 3),
    size=st.floats(1e-3, 1e3),
    sign=st.sampled_from([1, -1]),
    seed=st.integers(0, 99),
)
@pytest.mark.slow
def test_one_corrupted_result_in_any_one_run_never_passes(result, kinds, run, size, sign, seed):
    report = corrupted(kinds, result, run, 1 + sign * size, seed)
    assert report.verdict in ("mismatch", "precision_loss"), report


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(kinds=st.lists(LAYERS, min_size=1, max_size=3), seed=st.integers(0, 99))
def test_the_same_nets_pass_when_nothing_is_corrupted(kinds, seed):
    report = corrupted(kinds, None, 0, 1, seed)
    assert report.verdict == "round_off", report


def with_hook(hook):
    net = around(nn.Tanh())
    net.last.weight.register_post_accumulate_grad_hook(hook)
    return net


def double(parameter):
    parameter.grad.mul_(2)


@pytest.mark.parametrize("side", ["candidate", "reference"])
def test_a_grad_that_one_side_changes_afterwards_is_charged_to_its_module(side):
    nets = [with_hook(double), around(nn.Tanh())][:: 1 if side == "candidate" else -1]
    report = compare(nets[0], randn(6, 8), reference_model=nets[1], share_weights=True)
    assert culprit(report) == ("mismatch", "last", "backward")
    assert "After the step, `weight.grad` of `last` (Linear) is wrong" in report.runs.summary[0]


def test_a_hook_that_both_sides_run_is_round_off():
    def step(parameter):
        parameter.data.sub_(parameter.grad / parameter.grad.norm())
        parameter.grad.sub_(parameter.grad.mean())

    report = compare(with_hook(step), randn(6, 8))
    assert report.verdict == "round_off" and report.runs.distinct_values[0] == 1, report
    assert set(report.tensors.query("role == 'result'").name) == {
        "param_grad.last.weight",
        "parameter.last.weight",
    }


def test_a_healthy_run_lists_no_result_twice():
    report = compare(around(nn.BatchNorm1d(16)), randn(6, 8), loss=lambda y: y.square().mean())
    assert report.passed and not set(report.tensors.role) & {"result", "end_to_end"}


DDP = """
import sys, torch, torch.distributed as dist
from torch import nn
from parity_runner import compare

dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
torch.manual_seed(0)

def reduce(divisor, bucket):
    summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return summed.then(lambda future: future.value()[0] / divisor)

for divisor in (2, 1):
    net, plain = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)) for _ in "ab")
    ddp = nn.parallel.DistributedDataParallel(net)
    ddp.register_comm_hook(divisor, reduce)
    holder = nn.Sequential()
    holder.module = plain
    report = compare(ddp, torch.randn(4, 8), reference_model=holder, share_weights=True)
    print(report.verdict, report.culprit_phase, list(report.culprits.pattern))
"""


@pytest.mark.slow
def test_a_ddp_hook_that_sums_where_it_should_average(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = [sys.executable, "-c", DDP]
    ranks = [
        subprocess.Popen([*command, str(rank), tmp_path / "meeting"], stdout=-1, text=True) for rank in (0, 1)
    ]
    try:
        printed = [rank.communicate(timeout=300)[0].splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert printed == [["round_off None []", "mismatch backward ['a constant factor of 2']"]] * 2


def test_batch_norm_that_checkpointing_runs_twice():
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    ours, theirs = (around(kind(nn.BatchNorm1d(16), nn.Tanh())) for kind in (Recomputed, nn.Sequential))
    report = compare(ours, randn(6, 8), reference_model=theirs, share_weights=True)
    assert (report.verdict, report.culprit_module) == ("mismatch", "middle.0")
    assert "the buffer `running_mean`" in report.runs.summary[0]
    assert compare(ours, randn(6, 8)).passed


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


CONTAINERS = {
    "deque": lambda value: collections.deque([value]),
    "user_dict": lambda value: collections.UserDict(a=value),
    "slots": Slotted,
    "numbers": lambda value: value.flatten().tolist(),
    "scalar": lambda value: np.float64(value.sum()),
    "distribution": lambda v: torch.distributions.Independent(torch.distributions.Normal(v * 1, 1), 1),
    "nested": lambda value: torch.nested.nested_tensor([value[:2], value[2:]]),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("size", [0, 1e-3])
def test_an_output_in_any_container(container, size):
    def last(x):
        return x.sin(), CONTAINERS[container](
            x.detach().exp() * (1 if x.dtype == torch.float64 else 1 + size)
        )

    report = compare(chain(first=nn.Linear(8, 8), last=Lambda(last)), randn(6, 8))
    assert report.verdict == ("mismatch" if size else "round_off"), report


def test_an_array_is_charged_to_the_call_that_made_it():
    last = Lambda(lambda x: (x.sin(), x.detach().numpy() * (1 if x.dtype == torch.float64 else 2)))
    report = compare(chain(first=nn.Linear(8, 8), last=last), randn(6, 8))
    assert culprit(report) == ("mismatch", "last", "forward")
    assert "the model's second output, from `last`" in report.runs.summary[0]


def test_a_number_that_cancels_is_round_off():
    report = compare(
        lambda x: float((x.exp() + 100).sum() - x.exp().sum() - 4800 + 0.1), randn(6, 8), backward=False
    )
    assert report.verdict == "round_off", report


@pytest.mark.parametrize("lacking", [torch.float32, torch.float64])
def test_an_output_that_one_side_lacks(lacking):
    last = Lambda(lambda x: (x.sin(),) if x.dtype == lacking else (x.sin(), x.detach().cos()))
    report = compare(chain(first=nn.Linear(8, 8), last=last), randn(6, 8))
    assert (*culprit(report), report.runs.cause[0]) == ("mismatch", "last", "forward", "missing")


@pytest.mark.parametrize(
    ("function", "inputs", "words"),
    [
        (lambda x: (x.sin(), (row for row in x)), randn(6, 8), "The output `1` is a generator"),
        (lambda x: (x.sin(), str(x.dtype)), randn(6, 8), "text"),
        (lambda x: x.detach().sin(), randn(6, 8), "set backward=false"),
        (lambda x: x.sum() + 1, randn(0, 8), "The batch is empty"),
    ],
    ids=["unreadable", "text", "no_gradient", "empty"],
)
def test_what_was_not_compared_is_no_pass(function, inputs, words):
    report = compare(function, inputs)
    assert report.verdict == "inconclusive" and words in report.runs.summary[0], report


@pytest.mark.parametrize(
    "function", [lambda x: x.argmax(1), lambda x: (x.sin(), "label", None, x.dtype, x.shape)]
)
def test_integers_need_no_gradient_and_labels_no_tolerance(function):
    assert compare(function, randn(6, 8)).passed


def test_a_fault_that_shows_only_where_the_input_needs_no_gradient():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return (grad * weight, (grad * x).sum(0)) if ctx.needs_input_grad[0] else (None, grad.sum(0))

    net = nn.Linear(8, 8)
    net.forward = types.MethodType(lambda self, x: Scale.apply(x, self.bias), net)
    assert culprit(compare(net, randn(6, 8), derivatives="none")) == ("mismatch", "", "backward")
    assert compare(net, randn(6, 8).requires_grad_(), derivatives="none").passed


def test_a_compiled_program_is_judged_with_the_users_own_inputs():
    def backend(graph, example_inputs):
        is_faulty = len(graph.graph.nodes) > 3 and not any(x.requires_grad for x in example_inputs)
        return lambda *args: [y * (1.001 if is_faulty else 1) for y in graph(*args)]

    torch._dynamo.register_backend(backend, "faulty_without_gradients")
    keys = {"execution": "compile", "compile": {"backend": "faulty_without_gradients"}}
    assert compare(lambda x: x.sin().exp(), randn(6, 8), **keys).verdict == "mismatch"
    assert compare(lambda x: x.sin().exp(), randn(6, 8).requires_grad_(), **keys).passed


def test_a_candidate_that_raises_while_its_variation_is_located_crashes():
    calls = itertools.count()

    def flaky(values):
        number = next(calls)
        if number > 2:
            raise ValueError("out of luck")
        return values * (1 + number * 2e-7)

    assert culprit(compare(around(Spoilt(flaky)), randn(6, 8))) == ("crash", "middle", "forward")


def test_a_large_difference_is_put_down_to_round_off_only_if_nothing_was_exempt():
    report = compare(around(Spoilt(scaled(0.5))), randn(6, 8), tolerance={"exempt": ["middle"]})
    assert report.passed and "Not all of that was judged" in report.runs.summary[0], report
    assert "because" not in report.runs.summary[0]
    assert "because" in compare(around(nn.Tanh()), randn(6, 8), dtype="bfloat16").runs.summary[0]


def test_a_parameter_with_no_partner_is_named_and_varied():
    report = compare(around(nn.LayerNorm(16, elementwise_affine=False)), randn(6, 8), backward=False,
                     reference_model=around(nn.LayerNorm(16)), share_weights=True)  # fmt: skip
    assert report.verdict == "mismatch" and says(report, "Only one side has `middle.weight`"), report


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


class NeedsAnInputGradient(nn.Linear):
    def forward(self, x):
        is_dropped = x.dtype != torch.float64 and not x.requires_grad
        return nn.functional.linear(x, self.weight.detach() if is_dropped else self.weight, self.bias)


def test_a_gradient_that_the_users_own_program_lacks_is_a_fault_unless_the_references_lacks_it_too():
    both = compare(chain(first=Checkpointed(8, 8), last=nn.Linear(8, 4)), randn(6, 8))
    assert both.verdict == "round_off" and says(both, "only if the inputs require one")
    assert both.runs.gradient_relative_diff[0] < 1e-5
    alone = compare(chain(first=NeedsAnInputGradient(8, 8), last=nn.Linear(8, 4)), randn(6, 8))
    assert culprit(alone) == ("mismatch", "first", "backward")
