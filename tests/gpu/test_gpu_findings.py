"""What is wrong on a GPU gets the right verdict, and the name of its op."""

import pytest
from nets import STOCK, assert_reproduces, culprit, model_file

from parity_runner.worker.protocol.schema import Optimizer

ATTEND = "lambda x: nn.functional.scaled_dot_product_attention(x, x.flip(-1), x.flip(-2), is_causal=True) + x"


@pytest.mark.parametrize(
    ("op", "phase", "model", "shape"),
    [
        ("cudnn_batch_norm", "forward", "nn.BatchNorm2d(8)", (4, 8, 6, 6)),
        ("cudnn_batch_norm_backward", "backward", "nn.BatchNorm2d(8)", (4, 8, 6, 6)),
        ("_scaled_dot_product_efficient_attention", "forward", ATTEND, (2, 2, 32, 32)),
        ("_scaled_dot_product_efficient_attention_backward", "backward", ATTEND, (2, 2, 32, 32)),
        ("_cudnn_rnn", "forward", "nn.GRU(8, 8)", (5, 3, 8)),
    ],
    ids=lambda value: value if "_" in str(value) and "(" not in str(value) else "",
)
def test_a_kernel_that_the_cpu_lacks_is_named(on_gpu, op, phase, model, shape):
    spoil = f"import spoilt_kernels; spoilt_kernels.spoil({op!r}, lambda y: y * 1.001)"
    report = on_gpu(model_file(model, f"torch.randn{shape}", spoil))
    assert (*culprit(report), report.culprit_op) == ("mismatch", "", phase, f"aten.{op}"), report
    assert_reproduces(report)


ROUTED = """
    import spoilt_kernels

    def last_first(experts, *args, **options):
        order = (experts.cpu() * 64 - torch.arange(64)).argsort()
        {spoil}
        return experts[order], order.to(experts.device)

    spoilt_kernels.replace("sort.stable", last_first)

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x, experts):
            order = experts.sort(stable={stable})[1]
            return torch.zeros_like(x).index_add(0, order, self.act(x[order]))

    def build():
        return Experts()

    def inputs():
        return torch.randn(64, 8), torch.randint(4, (64,))
"""


@pytest.mark.parametrize(
    ("spoil", "stable", "verdict"),
    [("", False, "round_off"), ("", True, "mismatch"), ("order[1] = order[0]", False, "mismatch")],
)
def test_equal_integers_may_be_sorted_in_any_order_that_loses_none_unless_it_must_be_stable(
    on_gpu, spoil, stable, verdict
):
    report = on_gpu(ROUTED.format(spoil=spoil, stable=stable))
    assert report.verdict == verdict, report


def test_the_order_of_equal_integers_is_followed_between_converted_layers(on_gpu):
    report = on_gpu(ROUTED.format(spoil="", stable=False), execution="trace")
    assert report.verdict == "round_off", report


def test_the_median_of_all_integers_is_a_value_and_no_place(on_gpu):
    spoil = "import spoilt_kernels; spoilt_kernels.spoil('median', lambda y: y - 1)"
    report = on_gpu(model_file("lambda x, n: x * n.median()", "torch.randn(4), torch.full((8,), 3)", spoil))
    assert report.verdict == "mismatch", report


@pytest.mark.parametrize(("size", "verdict"), [(4e-6, "precision_loss"), (1e-4, "mismatch")])
def test_cudnns_rnn_may_have_an_approximate_tanh_and_no_larger_error(on_gpu, size, verdict):
    spoil = (
        f"import spoilt_kernels; spoilt_kernels.spoil('_cudnn_rnn', lambda y: y + {size} * (y * 9).cos() * y)"
    )
    report = on_gpu(model_file("nn.LSTM(32, 64)", "torch.randn(20, 4, 32)", spoil), backward=False)
    assert (report.verdict, "approximate tanh" in report.row.summary) == (verdict, size < 1e-5), report


def test_a_wrong_backward_pass_behind_dropout(on_gpu):
    text = """
        class Act(nn.Module):
            def forward(self, x):
                y = x.tanh()
                return y if x.is_cpu else y + 1e-3 * (y - y.detach())

        def build():
            return nn.Sequential(nn.Linear(8, 8), nn.Dropout(), Act())

        def inputs():
            return torch.randn(6, 8)
    """
    assert culprit(on_gpu(text)) == ("mismatch", "2", "backward")


def test_taking_rrelus_draws_does_not_hide_a_fault_in_its_result(on_gpu):
    spoil = "import spoilt_kernels; spoilt_kernels.spoil('rrelu_with_noise', lambda y: y * 1.001)"
    assert culprit(on_gpu(model_file("nn.RReLU()", before=spoil))) == ("mismatch", "", "forward")


SCATTER = """
    import numpy

    LOSSES = numpy.random.default_rng(0)  # it goes on from run to run, where torch's is seeded again

    def build():
        def scatter(x):
            rows = torch.arange(len(x), device=x.device) % 2
            if {loses_updates} and not x.is_cpu:
                x = x.index_fill(0, torch.tensor(LOSSES.integers(0, 256, 40) * 4, device=x.device), 0)
            return x.new_zeros(2, 64).index_add_(0, rows, x)
        return scatter

    def inputs():
        return torch.randn(8192, 64)
"""


def test_honest_atomic_adds_in_bfloat16_lose_digits_and_are_no_race(on_gpu):
    report = on_gpu(SCATTER.format(loses_updates=False), dtype="bfloat16", determinism=STOCK, backward=False)
    assert (report.verdict, report.row.cause) == ("precision_loss", "accumulator"), report


def test_lost_updates_among_them_are_a_race(on_gpu):
    report = on_gpu(SCATTER.format(loses_updates=True), dtype="bfloat16", determinism=STOCK, backward=False)
    assert (report.verdict, report.row.cause) == ("mismatch", "race"), report


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        ("nn.Hardswish()", "hardswish"),
        ("nn.Hardsigmoid()", "hardsigmoid"),
        ("lambda x: (y := nn.functional.hardsigmoid(x)) - y.detach() + x", "hardsigmoid_backward"),
    ],
)
def test_these_kernels_have_a_float32_constant_in_float64(on_gpu, layer, op):
    report = on_gpu(model_file(layer), dtype="float64")
    assert report.verdict == "precision_loss" and f"aten.{op}".startswith(report.culprit_op), report


def test_capturable_adam_takes_its_bias_corrections_in_float32(on_gpu):
    optimizer = Optimizer("adamw", args={"capturable": True})
    report = on_gpu(model_file("nn.Linear(8, 8)"), dtype="float64", optimizer=optimizer, steps=2)
    assert (report.verdict, report.culprit_phase, report.row.cause) == (
        "precision_loss",
        "update",
        "narrowing",
    )


STEEP_RADAM = """
class Steep(torch.optim.RAdam):
    def step(self):
        group = self.param_groups[0]
        group["lr"] = 0.1 * ({factor} if group["capturable"] and self.state else 1)
        super().step()

def optimizer(model):
    return Steep(model.parameters(), capturable=True)
"""


@pytest.mark.parametrize(("factor", "found"), [(1, ("precision_loss", 6)), (1.001, ("mismatch", 2))])
def test_capturable_radam_loses_digits_once_it_rectifies_and_that_excuses_no_other_step(
    on_gpu, factor, found
):
    text = model_file("nn.Linear(8, 8)", before=STEEP_RADAM.format(factor=factor))
    report = on_gpu(text, optimizer="file", steps=6)
    assert (report.verdict, report.culprit_step) == found, report


def test_overwriting_what_cpu_gives_is_another_function_on_a_gpu(on_gpu):
    report = on_gpu(model_file("lambda x: ((y := x.sin()), y.cpu().mul_(2))[0] + 1"), backward=False)
    assert report.verdict == "mismatch", report


def test_a_factor_beyond_float32s_rounding_is_a_mismatch_in_float64(on_gpu):
    report = on_gpu(model_file("lambda x: x.tanh() * (1 if x.is_cpu else 1 + 1e-6)"), dtype="float64")
    assert report.verdict == "mismatch", report
