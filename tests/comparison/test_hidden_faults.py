"""Faults that initial weights, a shared fast path or switched-off dropout would hide."""

import subprocess
import sys

import pytest
import torch
from nets import Lambda, around, chain, culprit, randn, says
from torch import nn
from torch.nn import functional

from parity_runner import compare


@pytest.mark.parametrize("ignored", ["weight", "bias"])
def test_a_norm_that_ignores_a_weight_of_ones_or_a_bias_of_zeros(ignored):
    class Forgetful(nn.LayerNorm):
        def forward(self, x):
            return functional.layer_norm(
                x, (16,), **{"weight": self.weight, "bias": self.bias, ignored: None}
            )

    report = compare(
        around(Forgetful(16)),
        randn(6, 8),
        reference_model=around(nn.LayerNorm(16)),
        share_weights=True,
        backward=False,
    )
    assert culprit(report) == ("mismatch", "middle", "forward")
    assert says(report, "Constants hide faults")


def test_a_single_number_that_was_learnt_keeps_its_value():
    net = chain(first=nn.Linear(8, 1), act=nn.PReLU(init=0.2317))
    assert not says(compare(net, randn(6, 8)), "random values")


ENCODER = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, x):
            return self.encoder(x, src_mask={mask})

    def build():
        return Net()

    def inputs():
        return torch.randn(2, 5, 16)
"""


def test_the_reference_does_not_share_the_fast_paths_fault(run):
    """torch's fast path takes an additive mask for a boolean one."""
    report = run(ENCODER.format(mask="x.new_full((5, 5), -0.5).triu()"), mode="eval", backward=False)
    assert culprit(report) == ("mismatch", "encoder", "forward")
    script = report.folder / report.culprits.reproducer[0]
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 1 and "NaN or infinite on one side only" in done.stderr


def test_the_fast_path_passes_where_it_is_right(run):
    report = run(ENCODER.format(mask="x.new_full((5, 5), -torch.inf).triu(1)"), mode="eval", backward=False)
    assert report.verdict == "round_off", report


@pytest.mark.parametrize("execution", ["eager", "script"])
@pytest.mark.parametrize("norm", [None, nn.LayerNorm(16)], ids=["bare", "norm"])
def test_padded_positions_that_the_encoder_zeroes_are_left_out(norm, execution):
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 3, norm).eval()
    padded = torch.arange(6) >= torch.tensor([[5], [3]])
    report = compare(
        net, {"src": randn(2, 6, 16), "src_key_padding_mask": padded}, backward=False, execution=execution
    )
    assert report.verdict == "round_off", report
    assert says(report, "padded positions") == (execution == "eager")
    assert torch.backends.mha.get_fastpath_enabled()


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x**3


def keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.factor = inputs[1]


cube.register_autograd(lambda ctx, g: (g * ctx.factor * ctx.saved_tensors[0] ** 2, None), setup_context=keep)


def test_a_library_ops_formula_is_checked_and_named():
    assert compare(around(Lambda(lambda x: cube(x, 3))), randn(6, 8)).passed
    wrong = around(Lambda(lambda x: cube(x, 3.01)))
    report = compare(wrong, randn(6, 8))
    assert (*culprit(report), report.culprit_op) == ("mismatch", "middle", "backward", "tests.cube.backward")
    exempt = compare(wrong, randn(6, 8), derivatives_exempt=["tests::cube"])
    assert exempt.passed and not says(exempt, "matches nothing")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("redraws", [False, True])
def test_a_compiled_backward_pass_that_draws_another_mask(redraws, dtype):
    class Redrawn(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.dropout(x, 0.5, True))
        backward = staticmethod(lambda ctx, grad: torch.dropout(grad, 0.5, True))

    def backend(graph, example_inputs):
        for node in graph.graph.nodes:
            if redraws and getattr(node.target, "__name__", "") == "dropout" and node.args[1]:
                node.target, node.args = lambda x: Redrawn.apply(x), node.args[:1]
        graph.recompile()
        return lambda *args: [y * 1 for y in graph(*args)]  # with no op of its own, it would have declined

    name = f"redraws_{redraws}_{dtype}"
    torch._dynamo.register_backend(backend, name)
    torch._dynamo.reset()
    report = compare(
        around(nn.Dropout(), 64), randn(16, 8), dtype=dtype, execution="compile", compile={"backend": name}
    )
    assert report.verdict == ("mismatch" if redraws else "round_off"), report
    assert list(report.tensors.query("role == 'masks'").verdict) == ["mismatch" if redraws else "identical"]


def test_a_gradient_that_is_false_without_dropout_too_says_nothing_of_masks():
    net = chain(first=nn.Linear(8, 16), drop=nn.Dropout(), cut=Lambda(lambda x: x + 3 * x.detach()))
    report = compare(net, randn(6, 8), execution="compile", compile={"backend": "eager"})
    assert report.passed and says(report, "dropout masks is unknown"), report


def cut_to_bfloat16(x):
    if x.dtype == torch.float64:
        return x.exp()
    return (x.float().exp().view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()


def test_a_kernel_that_cuts_where_it_should_round():
    report = compare(chain(cut=Lambda(cut_to_bfloat16)), randn(32, 32), dtype="bfloat16", backward=False)
    assert (*culprit(report), report.runs.cause[0]) == ("precision_loss", "cut", "forward", "truncation")


@pytest.mark.parametrize("constant", [1.003, 1.0039, 1.4415, 1.995])
def test_a_constant_that_is_rounded_down_is_no_such_kernel(constant):
    function = lambda x: (x.double().exp() * float(x.new_tensor(constant))).to(x.dtype)  # noqa: E731
    assert compare(function, randn(32, 32), dtype="bfloat16", backward=False).passed


def test_values_bunched_near_one_number_are_no_sign_of_cutting():
    """As running variances are: the rounded 1 - momentum moves them all down by the same step."""
    net = chain(norm=nn.BatchNorm1d(960, momentum=0.01))
    assert compare(net, randn(16, 960) * 0.15, dtype="bfloat16", backward=False).passed
