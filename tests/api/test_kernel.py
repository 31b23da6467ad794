"""The inputs that break kernels, one by one and through `assert_kernel`."""

import pytest
import torch
from nets import assert_reproduces, culprit, model_file, randn, says
from torch.nn import functional

from parity_runner import assert_kernel, compare, load_report
from parity_runner.worker.protocol.schema import Model


def normalise(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-8).rsqrt()


def ignores_strides(x):
    """In every dtype, so only a reference with plain strides can tell."""
    return normalise(x.as_strided(x.shape, (x.size(1), 1)))


def below_float64(wrong, right=normalise):
    return lambda x: right(x) if x.dtype == torch.float64 else wrong(x)


def rows(count):
    return torch.randn(count, 24)


@pytest.mark.parametrize(
    ("layout", "stride", "offset"),
    [
        ("as_given", (12, 4, 1), 0),
        ("transposed", (12, 1, 3), 0),
        ("sliced", (27, 9, 2), 0),
        ("padded", (60, 20, 1), 0),
        ("offset", (12, 4, 1), 1),
    ],
)
def test_the_candidate_gets_the_same_values_scaled_and_laid_out(layout, stride, offset):
    x, ids, seen = randn(2, 3, 4), torch.arange(4), set()

    def function(given, given_ids):
        assert torch.equal(given.float(), x * 8) and torch.equal(given_ids, ids)
        seen.add((given.dtype, given.stride(), given.storage_offset()))
        return given.sin()

    assert compare(function, (x, ids), input_scale=8, input_layout=layout).passed
    assert seen == {(torch.float32, stride, offset), (torch.float64, (12, 4, 1), 0)}


def test_a_scale_with_no_float_input_gets_a_note():
    assert says(
        compare(torch.nn.Embedding(5, 3), torch.arange(5), input_scale=2), "input_scale has no effect"
    )


@pytest.mark.parametrize(
    ("kernel", "broken_by"),
    [
        (ignores_strides, "input_layout=transposed, input_layout=sliced and input_layout=padded"),
        (below_float64(lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-8)), "input_scale=0.001"),
        (
            below_float64(lambda x: x.exp() / x.exp().sum(-1, True), lambda x: x.softmax(-1)),
            "input_scale=100",
        ),
        (below_float64(lambda x: normalise(x) * (1.01 if x.storage_offset() else 1)), "input_layout=offset"),
        (below_float64(lambda x: normalise(x) * (torch.arange(len(x)) < 128)[:, None]), "batch_size=129"),
    ],
    ids=["strides", "epsilon", "overflow", "alignment", "last tile"],
)
def test_the_sentence_says_what_breaks_it(kernel, broken_by):
    with pytest.raises(AssertionError) as raised:
        assert_kernel(kernel, rows, dtype=torch.float32, backward=False)
    assert str(raised.value).startswith(f"In float32, it is broken by {broken_by}.\n")


def test_a_right_kernel_passes_and_its_report_opens(tmp_path):
    report = assert_kernel(normalise, rows(8), dtype=["float32", "bfloat16"], output_dir=tmp_path)
    assert len(report.runs) == 2 * 13 and load_report(tmp_path).passed
    sentences = "In float32 and bfloat16, no input breaks it. Only one batch size was tried."
    assert sentences in (tmp_path / "summary.md").read_text()


def test_a_sample_with_nothing_to_see_fails_the_set_only_if_none_shows_more():
    def tokens(count):
        return tuple(torch.randn(2, count, 8) for _ in "qkv")

    keys = {"dtype": "float32", "input_scale": 1, "input_layout": "as_given"}
    keys |= {"gradient_layout": "as_given", "check_overwrites": False}
    report = assert_kernel(functional.scaled_dot_product_attention, tokens, batch_size=[5, 1], **keys)
    assert list(report.runs.verdict) == ["round_off", "inconclusive"]
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_kernel(functional.scaled_dot_product_attention, tokens, batch_size=1, **keys)


def test_batch_sizes_need_a_function():
    with pytest.raises(ValueError, match="batch_size needs a function"):
        assert_kernel(normalise, rows(8), batch_size=[1, 2])


@torch.library.custom_op("kernels::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


square.register_autograd(
    lambda ctx, gradient: 2.1 * gradient * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_straight_through_estimator_is_told_of_its_exemption():
    class Round(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.round()), staticmethod(lambda ctx, g: g)

    assert "derivatives_exempt" in compare(Round, randn(4, 5)).runs.summary[0]
    assert compare(Round, randn(4, 5), derivatives_exempt=["Round"]).passed


@pytest.mark.parametrize("op", [square, torch.ops.kernels.square, torch.ops.kernels.square.default], ids=repr)
def test_a_library_op_is_a_model_as_it_is(op):
    report = compare(op, randn(4, 5))
    assert (report.verdict, report.culprit_op) == ("mismatch", "kernels.square.backward")


def test_an_op_is_a_target_as_it_is(run):
    report = run(Model(_target_="torch.ops.aten.gelu", input_shape=[5]))
    assert report.verdict == "round_off", report


@pytest.mark.slow
def test_a_reproducer_keeps_the_offset_and_the_variables(run):
    aligned = """import os
def function(x):
    is_wrong = x.storage_offset() and os.environ.get("KERNEL") == "it's fast" and not os.environ.get("FIXED")
    return x.sin() * (1.01 if is_wrong else 1)
"""
    report = run(model_file("function", before=aligned), input_layout="offset", env={"KERNEL": "it's fast"})
    assert culprit(report) == ("mismatch", "", "forward")
    assert_reproduces(report)
