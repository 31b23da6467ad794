"""No false alarm on models that are awkward, but right."""

from dataclasses import dataclass

import pytest
import torch
from nets import Lambda, around, chain, randn
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from parity_runner import compare


class Tangled(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant = reentrant
        self.table = nn.Embedding(30, 12, padding_idx=0)
        self.twice = nn.Linear(12, 12)
        self.clip = nn.ReLU(inplace=True)
        self.drop = nn.Dropout(0.4)
        self.gru = nn.GRU(12, 12, batch_first=True)
        self.block = chain(fc=nn.Linear(12, 12), act=nn.ReLU(), drop=nn.Dropout(0.2), norm=nn.LayerNorm(12))
        self.out = nn.Linear(12, 30, bias=False)
        self.out.weight = self.table.weight
        self.idle = nn.Linear(1, 1)

    def forward(self, tokens):
        h = self.twice(self.table(tokens))
        self.clip(h)
        h, state = self.gru(self.drop(self.twice(h)) + h)
        h = checkpoint(self.block, h, use_reentrant=self.reentrant)
        return {"scores": self.out(h), "more": [state, None], "best": h.argmax(-1)}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.randn(16, 6) / 4)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))

    def forward(self, x):
        weights, picked = (x @ self.gate).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = (picked == number).nonzero(as_tuple=True)
            y = y.index_add(0, rows, expert(x[rows]) * weights[rows, ranks].unsqueeze(1))
        return y


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


class Counting(nn.Module):
    """Its result depends on Python state that each call changes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        self.calls.append(1)
        return x.tanh() * len(self.calls)


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(16, 16).requires_grad_(False)
        self.mean = torch.zeros(16)

    def forward(self, x):
        self.teacher.weight.data.mul_(0.5)
        self.mean.add_(1)
        return self.teacher(x) + self.mean.to(x.dtype)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = around(nn.Tanh())

    def forward(self, x):
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]


class Signed(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()

    def forward(self, x):
        return x * self.act(x).sgn()


def with_epsilons(x):
    single = x.float()
    return x * torch.finfo(x.dtype).eps + (single * torch.finfo(single.dtype).eps).to(x.dtype)


def turned(x):
    rows, columns = (torch.arange(size, dtype=x.dtype) for size in x.shape)
    return x * (rows[:, None] * (columns / -9).exp()).cos()


def thresholded(x):
    return (
        x * (x > 0.3)
        + x.sigmoid().clamp(0.1, 0.7)
        + functional.softshrink(x, 0.3)
        + functional.hardtanh(x, -0.3, 0.3)
    )


def with_frozen_norm():
    net = around(nn.BatchNorm1d(16))
    net.middle.eval()
    return net


@dataclass
class Boxed:
    value: torch.Tensor


def tokens(*shape):
    return torch.randint(0, 30, shape, generator=torch.Generator().manual_seed(0))


def frozen():
    net = around(nn.GELU())
    net.first.requires_grad_(False)
    return net


def lowest_mask(x):
    return (x + torch.full_like(x, torch.finfo(x.dtype).min).triu(1)).softmax(-1)


def padded():
    return {"x": randn(3, 7, 16), "padding": torch.arange(7) >= torch.tensor([[7], [4], [2]])}


HEALTHY = {
    "tangled": lambda: (Tangled(), tokens(4, 7)),
    "reentrant_checkpoint": lambda: (Tangled(reentrant=True), tokens(4, 7)),
    "routing": lambda: (around(Experts()), randn(1500, 8)),
    "attention": lambda: (Masked(), padded()),
    "lstm": lambda: (nn.LSTM(8, 12, 2, dropout=0.3, bidirectional=True), randn(9, 3, 8)),
    "functional_kinks": lambda: (
        around(Lambda(lambda x: functional.hardswish(x * 3.1, True).abs() + (x * 1.7).clamp(-1, 1)), 4096),
        randn(64, 8),
    ),
    "kinks_in_place": lambda: (
        around(Lambda(lambda x: (x * 1.7 - 0.5).clamp_(min=0).abs_()), 4096),
        randn(64, 8),
    ),
    "gradient_without_memory": lambda: (around(Signed()), randn(6, 8)),
    "quantiser": lambda: (
        around(Lambda(lambda x: x + ((x * 7.3).round() / 7.3 - x).detach()), 512),
        randn(64, 8),
    ),
    "gelu_tail": lambda: (around(Lambda(lambda x: functional.gelu(x - 4.5))), randn(64, 8)),
    "table_of_positions": lambda: (around(Lambda(turned), 64), randn(48, 8)),
    "rms_norm": lambda: (chain(small=Lambda(lambda x: x / 64), norm=nn.RMSNorm(8)), randn(6, 8)),
    "epsilon": lambda: (around(Lambda(with_epsilons)), randn(6, 8)),
    "thresholds": lambda: (around(Lambda(thresholded), 64), randn(64, 8)),
    "moving_average": lambda: (around(Averaged()), randn(6, 8)),
    "max_norm": lambda: (chain(table=nn.Embedding(30, 8, max_norm=1.0), fc=nn.Linear(8, 3)), tokens(5)),
    "gradient_in_forward": lambda: (Forces(), randn(6, 8)),
    "frozen_norm": lambda: (with_frozen_norm(), randn(1, 8)),
    "noise": lambda: (around(Lambda(lambda x: x + torch.randn_like(x))), randn(6, 8)),
    "lowest_mask": lambda: (around(Lambda(lowest_mask)), randn(16, 8)),
    "state": lambda: (around(Counting()), randn(6, 8)),
    "dataclass": lambda: (chain(fc=nn.Linear(8, 4), box=Lambda(Boxed)), randn(6, 8)),
    "frozen": lambda: (frozen(), randn(6, 8)),
    "data_parallel": lambda: (nn.DataParallel(around(nn.Tanh())).cpu(), randn(6, 8)),
    "sparse_gradient": lambda: (chain(table=nn.Embedding(30, 8, sparse=True), fc=nn.Linear(8, 3)), tokens(5)),
    "weight_norm": lambda: (around(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))), randn(6, 8)),
    "input_read_as_numpy": lambda: (
        chain(read=Lambda(lambda x: x * len(x.float().numpy())), fc=nn.Linear(8, 3)),
        randn(6, 8),
    ),
    "zero_bias_gradient": lambda: (
        chain(conv=nn.Conv2d(3, 6, 3), norm=nn.BatchNorm2d(6), act=nn.ReLU(True), pool=nn.MaxPool2d(2)),
        randn(8, 3, 40, 40),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_model_is_round_off(name, dtype):
    report = compare(*HEALTHY[name](), dtype=dtype)
    assert report.verdict == "round_off", report
    assert not report.tensors.duplicated(["module", "call", "phase", "role", "name"]).any()


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "round_off"), ("bfloat16", "inconclusive")])
def test_saturation_is_round_off_until_no_gradient_gets_through(dtype, verdict):
    assert compare(around(Lambda(lambda x: (x + 9).sigmoid())), randn(6, 8), dtype=dtype).verdict == verdict


def test_the_same_set_up_on_both_sides_is_identical():
    assert compare(Tangled(), tokens(4, 7), dtype="float64").verdict == "identical"
    assert compare(Tangled(), tokens(4, 7), reference={"dtype": "float32"}).verdict == "identical"


def test_complex_values_are_compared():
    net = chain(fft=Lambda(torch.fft.rfft), square=Lambda(lambda z: z * z), back=Lambda(torch.fft.irfft))
    report = compare(net, randn(4, 16))
    assert report.verdict == "round_off"
    assert set(report.tensors.module) >= {"fft", "square", "back"}


def test_forward_only_takes_the_fused_path_and_has_no_gradients():
    report = compare(Masked().eval(), padded(), backward=False)
    assert report.verdict == "round_off", report
    assert set(report.tensors.phase) == {"forward"}


def test_a_long_cancelling_sum_is_put_down_to_its_order():
    net = chain(conv=nn.Conv2d(1, 4, 3), norm=nn.BatchNorm2d(4), act=nn.ReLU(), pool=nn.AdaptiveAvgPool2d(2))
    report = compare(net, randn(16, 1, 96, 96), memory_format="channels_last")
    assert report.verdict == "round_off", report


def test_the_noise_of_a_sum_of_shares_needs_no_further_run():
    class Fan(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.heads = chain(act=nn.Tanh()), nn.ModuleList(nn.Tanh() for _ in range(60))

        def forward(self, x):
            passes.append(x.dtype)
            shared = self.stem(x)
            return [head(shared) for head in self.heads]

    passes = []
    report = compare(Fan(), randn(64, 64), dtype="bfloat16")
    (total,) = report.tensors.query("role == 'grad_output' and module == 'stem'").itertuples()
    assert report.verdict == "round_off" and total.allowance > 3 * 2**-8  # beyond the screen
    assert passes.count(torch.float64) == 2


def test_flipped_decisions_explain_a_large_end_to_end_difference():
    report = compare(
        chain(stem=nn.Linear(8, 8), rest=around(nn.ReLU(), 4096)), randn(32, 8), dtype="bfloat16"
    )
    run = report.runs.iloc[0]
    assert run.verdict == "round_off" and run.gradient_relative_diff > 1e-3
    assert f"{run.flipped_decisions:,} decisions" in run.summary


def test_another_pick_among_equal_elements_is_round_off():
    def pool(x):
        takes_last = x.dtype == torch.float32
        return (
            functional.max_pool2d(x.flip(2, 3), 2).flip(2, 3) if takes_last else functional.max_pool2d(x, 2)
        )

    report = compare(chain(act=nn.ReLU(), pool=Lambda(pool)), randn(2, 3, 8, 8).round())
    assert (report.verdict, report.runs.cause[0]) == ("round_off", "flipped_decision")


def test_autocast_is_judged_at_its_precision():
    report = compare(Tangled(), tokens(4, 7), autocast="bfloat16")
    assert report.verdict == "round_off", report
    assert any("autocast to bfloat16" in note for note in report.runs.notes[0])


@pytest.mark.parametrize(
    "middle", [Lambda(lambda x: x * 0), Lambda(lambda x: x * float("nan"))], ids=["no gradient", "all NaN"]
)
def test_too_little_seen_is_inconclusive(middle):
    net = chain(a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 8), middle=middle)
    report = compare(net, randn(6, 8))
    assert (report.verdict, report.passed) == ("inconclusive", False)


@torch.library.custom_op("tests::noisy", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def noisy(x: torch.Tensor, size: float, fault: float) -> torch.Tensor:
    y = x * (1 if x.dtype == torch.float64 else 1 + fault)
    return y + size * torch.randn_like(x) if size else y


@pytest.mark.parametrize(
    ("size", "fault", "verdict"),
    [(1.0, 0.0, "inconclusive"), (0.0, 0.0, "identical"), (0.0, 0.01, "mismatch")],
)
def test_an_op_that_may_draw_is_excused_only_if_it_does(size, fault, verdict):
    assert compare(lambda x: noisy(x, size, fault), randn(6, 8), backward=False).verdict == verdict


class MergedInEval(nn.Linear):
    """As a LoRA layer is."""

    def __init__(self):
        super().__init__(8, 8)
        self.adapter = nn.Parameter(torch.randn(8, 8))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
        return super().train(mode)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_weight_that_eval_changes_stays_changed(dtype):
    report = compare(MergedInEval(), randn(6, 8), mode="eval", dtype=dtype)
    assert report.verdict == "round_off", report
