"""Strides taken from another tensor, overwritten tensors, NaNs and refusals. Each fault has a right twin."""

import itertools

import pytest
import torch
from nets import assert_reproduces, model_file, randn
from torch import nn
from torch.nn import functional

from parity_runner import assert_kernel, compare

ORDINARY = {
    "dtype": "float32",
    "input_scale": 1,
    "input_layout": "as_given",
    "gradient_layout": "as_given",
    "check_overwrites": False,
}


def sentence(kernel, inputs, tried, **keys):
    """What breaks it, or None. Of the usual lists, only those of the keys in `tried` are."""
    fixed = {key: value for key, value in ORDINARY.items() if key not in tried}
    try:
        assert_kernel(kernel, inputs, **fixed | keys)
    except AssertionError as error:
        return str(error).partition("\n")[0].removeprefix("In float32, ").partition(". Only")[0]
    return None


def read(tensor, stride):
    """What a kernel sees through a pointer. Past the end it finds other memory."""
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return torch.cat([memory, memory.new_ones(4096)]).as_strided(
        tensor.shape, stride, tensor.storage_offset()
    )


def function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Kernel", (torch.autograd.Function,), methods).apply


def dense_rows(x):
    return x if x.stride(-1) == 1 else x.contiguous()


def three():
    return tuple(torch.randn(3, 6, 8))


@pytest.mark.parametrize(
    ("kernel", "broken_by"),
    [
        (lambda a, b, c: a * b + read(c, c.stride()), None),
        (
            lambda a, b, c: a * b + (read(c, (8, 1)) if b.is_contiguous() else c),
            "input_layout=transposed@2 and input_layout=sliced@2",
        ),
        (lambda a, b, c: a * b + read(dense_rows(c), dense_rows(b).stride()), "input_layout=padded, "),
    ],
    ids=["right", "another's contiguity", "another's row stride"],
)
def test_each_input_is_moved_alone(kernel, broken_by):
    said = sentence(kernel, tuple(x.clone() for x in three()), ["input_layout"], backward=False)
    assert said.startswith(f"it is broken by {broken_by}".rstrip(", ")) if broken_by else said is None


def test_an_input_is_named_by_its_position_or_keyword():
    seen = set()

    def kernel(x, scale):
        seen.add((x.stride(), scale.stride()))
        return x * scale

    inputs = {"x": randn(3, 4), "scale": randn(4)}
    report = assert_kernel(kernel, inputs, **ORDINARY | {"input_layout": ["transposed@*", "sliced@*"]})
    layouts = [overrides[2].partition("=")[2] for overrides in report.runs.overrides]
    assert layouts == ["transposed", "sliced@x", "sliced@scale"]
    assert seen == {((4, 1), (1,)), ((1, 3), (1,)), ((9, 2), (1,)), ((4, 1), (2,))}
    assert "Did you mean 'scale'?" in compare(kernel, inputs, input_layout="sliced@scal").runs.error[0]


def sine(reading):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    return function(forward, lambda ctx, gradient: ctx.saved_tensors[0].cos() * reading(gradient))


@pytest.mark.parametrize("reference", [None, torch.sin], ids=["alone", "against torch"])
@pytest.mark.parametrize(
    ("reading", "broken_by"),
    [
        (lambda g: read(g, g.stride()), []),
        (lambda g: read(g, (8, 1)), ["transposed", "sliced", "padded", "expanded"]),
        (lambda g: read(dense_rows(g), (8, 1)), ["padded"]),
        (lambda g: read(g, (g.stride(0) or 8, g.stride(1) or 1)), ["expanded"]),
        (lambda g: g * (1.01 if g.storage_offset() else 1), ["offset"]),
    ],
    ids=["right", "no strides", "no row stride", "no zero stride", "alignment"],
)
def test_the_incoming_gradient_is_moved(reading, broken_by, reference):
    said = sentence(sine(reading), randn(6, 8), ["gradient_layout"], reference_model=reference) or ""
    assert [word.strip(",").partition("=")[2] for word in said.split() if "=" in word] == broken_by
    assert said.startswith("it is broken by") == bool(broken_by) and ";" not in said


@pytest.mark.parametrize(("layout", "stride"), [("transposed", (1, 6)), ("expanded", (0, 0))])
def test_the_gradient_of_a_users_loss_is_moved_on_the_candidate_alone(layout, stride):
    seen = set()
    kernel = sine(lambda g: seen.add((g.dtype, g.stride())) or g)
    keys = {"gradient_layout": layout, "derivatives": "none"}
    assert compare(kernel, randn(6, 8), loss=lambda y: y.mul_(2).square().mean(), **keys).passed
    assert seen == {(torch.float32, stride), (torch.float64, (8, 1))}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["transposed", "expanded"])
def test_a_reproducer_keeps_the_gradients_strides(run, layout):
    kernel = """import os
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x
    @staticmethod
    def backward(ctx, g):
        return g * (2 if g.is_contiguous() or os.environ.get("FIXED") else 3)
"""
    report = run(model_file("Twice.apply", before=kernel), gradient_layout=layout)
    assert (report.verdict, report.culprit_phase) == ("mismatch", "backward")
    assert_reproduces(report)


class Pool(dict):
    """A kernel's workspace. Writes go through a pointer, so autograd sees none."""

    def holding(self, values):
        kept = self.setdefault((values.shape, values.dtype), torch.empty_like(values))
        kept.data.copy_(values)
        return kept.data


class Fresh:
    def holding(self, values):
        return values.clone()


def reusing_its_output(memory):
    return function(lambda ctx, x: memory.holding(2 * x), lambda ctx, g: 2 * g)


def reusing_its_gradient(memory):
    return function(lambda ctx, x: 2 * x, lambda ctx, g: memory.holding(2 * g))


def reusing_what_it_saves(memory):
    def forward(ctx, x):
        ctx.slope = memory.holding(x.cos())
        return x.sin()

    return function(forward, lambda ctx, g: g * ctx.slope)


def reusing_a_statistic(memory):
    def forward(ctx, x):
        ctx.x, ctx.norm = x, memory.holding(x.norm())
        return x.norm()

    return function(forward, lambda ctx, g: g * ctx.x / ctx.norm)


def overwriting_its_gradient(memory):
    return function(
        lambda ctx, x: 2 * x, lambda ctx, g: g.data.mul_(2) if isinstance(memory, Pool) else 2 * g
    )


def overwriting_its_output(memory):
    def forward(ctx, x):
        y = x.exp()
        ctx.y = y.data if isinstance(memory, Pool) else y.clone()
        return y

    return function(forward, lambda ctx, g: ctx.y.mul_(g).clone())


RESULT = "it overwrites an earlier result"
SAVED = "a second call overwrites what the first kept for its backward pass"


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize(
    ("make", "said"),
    [
        (reusing_its_output, RESULT),
        (reusing_its_gradient, RESULT),
        (reusing_what_it_saves, SAVED),
        (reusing_a_statistic, SAVED),
        (overwriting_its_gradient, "it overwrites its incoming gradient"),
    ],
)
def test_what_is_overwritten_is_named(make, said, has_reference):
    keys = {"reference_model": make(Fresh()) if has_reference else None}
    assert sentence(make(Pool()), randn(6, 8), ["check_overwrites"], **keys) == said
    assert sentence(make(Fresh()), randn(6, 8), ["check_overwrites"], **keys) is None


def test_a_backward_pass_may_not_overwrite_the_output():
    x = randn(6, 8).requires_grad_()
    report = compare(overwriting_its_output(Pool()), x, check_overwrites=True)
    assert (report.runs.cause[0], report.culprit_phase) == ("overwritten_result", "backward")
    assert compare(overwriting_its_output(Fresh()), x, check_overwrites=True).passed


class Keeping(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.weight, self.run = nn.Parameter(randn(6, 8)), forward
        self.register_buffer("kept", torch.zeros(6, 8))

    def forward(self, x):
        return self.run(self, x)


def test_a_buffer_may_be_state_but_no_workspace():
    keys = {"backward": False, "check_overwrites": True}
    assert compare(Keeping(lambda m, x: m.kept.lerp_(x, 0.5)), randn(6, 8), **keys).passed
    report = compare(Keeping(lambda m, x: torch.sigmoid(x, out=m.kept)), randn(6, 8), **keys)
    assert report.runs.cause[0] == "overwritten_result"
    assert "A second call overwrites output `0` of the call before." in report.runs.summary[0]


def test_a_gradient_that_varies_anyway_is_not_taken_for_overwritten():
    turns = itertools.count()
    varying = sine(lambda g: g * (1 + torch.finfo(g.dtype).eps * (next(turns) % 3)))
    assert compare(varying, randn(6, 8), check_overwrites=True).passed


@pytest.mark.parametrize(
    "model",
    [
        torch.relu_,
        lambda x: (x, x.sin()),
        lambda x: x.t()[1:],
        lambda x: (x.exp(),) * 2,
        lambda x: x.sort(),
        lambda x: functional.dropout(x, 0.5),
        Keeping(lambda m, x: (x * m.weight, m.weight)),
        nn.BatchNorm1d(8),
        nn.LayerNorm(8),
        nn.GRU(8, 8),
    ],
    ids=["in place", "input", "view", "twice", "indices", "random", "parameter", "statistics", "norm", "gru"],
)
def test_right_kernels_pass_with_any_gradient_and_a_second_call(model):
    assert sentence(model, randn(6, 8), ["gradient_layout", "check_overwrites"]) is None


def test_the_second_call_gets_inputs_that_the_kernel_takes():
    matrix = randn(5, 5)
    assert compare(torch.linalg.cholesky, matrix @ matrix.T + torch.eye(5), check_overwrites=True).passed


def attention(softmax):
    return lambda q, k, mask: softmax(q @ k.mT + mask, -1)


def unshifted(scores, dim):
    return scores.exp() / scores.exp().sum(dim, keepdim=True)


@pytest.mark.parametrize("masked", [0.0, -torch.inf])
def test_a_nan_from_finite_values_is_a_fault_though_float64_has_it(masked):
    inputs = randn(6, 8), torch.randn(6, 8), torch.full((6, 6), masked).triu(1)
    keys = {"input_scale": [1, 100], "backward": False}
    assert sentence(attention(torch.softmax), inputs, [], **keys) is None
    said = sentence(attention(unshifted), inputs, [], **keys)
    assert said == "it makes NaNs from finite values with input_scale=100"


def test_a_few_nans_are_enough():
    x = randn(6, 8) * torch.arange(6)[:, None]
    assert sentence(functional.normalize, x + 1, []) is None
    report = compare(lambda x: x / x.norm(dim=1, keepdim=True), x, check_nans=True)
    assert (report.verdict, report.runs.cause[0]) == ("mismatch", "made_nan")
    assert "first in aten.div" in report.runs.summary[0]


@pytest.mark.parametrize("given", [torch.nan, -torch.inf])
def test_a_nan_that_the_inputs_bring_is_no_fault(given):
    x = randn(6, 8)
    x[0] = given
    assert compare(nn.Softmax(-1), x, check_nans=True).passed


def test_only_our_own_samples_may_leave_an_ops_domain():
    x = torch.rand(6, 8) / 2
    assert sentence(torch.acos, x, ["input_scale"]) is None
    assert sentence(torch.acos, x * 2.5, ["input_scale"]) == "it cannot be judged even on ordinary inputs"
    hidden = sentence(lambda x: torch.where(x < 1, x.acos(), x), x, ["input_scale"])
    assert hidden == "it makes NaNs from finite values with input_scale=100"


def refusing(limit):
    def kernel(x):
        if x.abs().max() > limit:
            raise ValueError("too large")
        return x.sin()

    return kernel


@pytest.mark.parametrize(
    ("limit", "references_limit", "said"),
    [
        (10, 10, None),
        (10, 1000, "it is broken by input_scale=100"),
        (1000, 10, "no input breaks it; input_scale=100 could not be judged"),
        (0.1, 0.1, "it cannot be judged even on ordinary inputs"),
    ],
    ids=["both", "the candidate", "the reference", "ordinary inputs"],
)
def test_only_odd_inputs_that_both_sides_refuse_are_excused(limit, references_limit, said):
    reference = refusing(references_limit)
    assert sentence(refusing(limit), randn(6, 8), ["input_scale"], reference_model=reference) == said


def test_a_saved_trace_keeps_what_was_overwritten(run, tmp_path):
    kernel = """kept = {}
def kernel(x):
    return torch.sin(x, out=kept.setdefault(x.dtype, torch.empty_like(x)))
"""
    model, trace = model_file("kernel", before=kernel), str(tmp_path / "trace")
    assert (
        run(model, backward=False, check_overwrites=True, save_trace=trace).row.cause == "overwritten_result"
    )
    assert run(model, load_trace=trace).row.cause == "overwritten_result"
