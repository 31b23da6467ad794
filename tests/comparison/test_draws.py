"""What a random op draws with is compared before its draw is handed over, or its dropout switched off."""

import pytest
import torch
from nets import Lambda, around, chain, culprit, randn
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.ops import StochasticDepth

from parity_runner import compare


def against(ours, theirs, **keys):
    return compare(around(ours), randn(64, 8), reference_model=around(theirs), share_weights=True, **keys)


def is_narrow(x):
    return x.dtype != torch.float64


SAMPLERS = {  # each takes a flag, which makes it wrong
    "probabilities": lambda x, bad: x + torch.multinomial((x.flip(-1) if bad else x).softmax(-1), 1),
    "range": lambda x, bad: x + torch.randint(101 if bad else 100, (len(x), 1)),
    "lower_end": lambda x, bad: x + (torch.randint(1, 9, (4,)) if bad else torch.randint(9, (4,))).sum(),
    "rate": lambda x, bad: x * torch.empty_like(x).bernoulli_(0.88 if bad else 0.9),
    "deviation": lambda x, bad: x + torch.normal(0.0, x.detach().abs() * (1.01 if bad else 1)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_wrong_operand_of_a_draw_is_found(name):
    sample = SAMPLERS[name]
    right, rewrite = Lambda(lambda x: sample(x, False)), Lambda(lambda x: sample(x, True))
    assert against(right, right).passed
    assert culprit(against(rewrite, right)) == ("mismatch", "middle", "forward")
    kernel = Lambda(lambda x: sample(x, is_narrow(x)))
    assert culprit(compare(around(kernel), randn(64, 8))) == ("mismatch", "middle", "forward")


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        (nn.Dropout(0.4), "mismatch"),
        (nn.Identity(), "mismatch"),
        (Lambda(lambda x: x * (torch.rand_like(x) > 0.2) / 0.8), "inconclusive"),
        (Lambda(lambda x: x * (1 - torch.empty_like(x).bernoulli_(0.2)) / 0.8), "inconclusive"),
    ],
    ids=["other_rate", "none", "by_hand", "inverted"],
)
def test_another_dropout_is_a_mismatch_unless_it_may_be_the_same_in_another_form(ours, verdict):
    report = against(ours, nn.Dropout(0.2))
    assert (report.verdict, report.culprit_module) == (verdict, "middle"), report


def test_weights_of_another_total_are_the_same_distribution():
    ours, theirs = (
        Lambda(lambda x, f=f: x + torch.multinomial(f(x), 1)) for f in (torch.exp, nn.Softmax(-1))
    )
    assert against(ours, theirs).passed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sampler_that_ignores_its_rate_is_found(dtype):
    net, library = around(nn.Dropout(0.1)), torch.library.Library("aten", "IMPL")
    assert compare(net, randn(64, 8), dtype=dtype).passed

    def kernel(mask, p=0.5, *, generator=None):
        return mask.copy_(torch.rand(mask.shape) < (0.5 if is_narrow(mask) else p))

    library.impl("bernoulli_.float", kernel, "CPU")
    try:
        report = compare(net, randn(64, 8), dtype=dtype)
    finally:
        library._destroy()
    assert (*culprit(report), report.runs.cause[0]) == ("mismatch", "middle", "forward", "distribution"), (
        report
    )


class Attends(nn.Module):
    def __init__(self, rate, fused):
        super().__init__()
        self.drop, self.fused = nn.Dropout(rate), fused

    def forward(self, x):
        if self.fused:
            return F.scaled_dot_product_attention(x, x, x, dropout_p=self.drop.p)
        return self.drop((x @ x.mT / 4).softmax(-1)) @ x


@pytest.mark.parametrize(
    ("ours", "theirs", "mode", "passes"),
    [
        (nn.Dropout(0.5), nn.Dropout(0.1), "train", False),
        (nn.Identity(), nn.Dropout(0.1), "train", False),
        (nn.Dropout1d(0.1), nn.Dropout(0.1), "train", False),
        (Lambda(lambda x: F.dropout(x, 0.1)), nn.Dropout(0.1), "eval", False),
        (StochasticDepth(0.3, "row"), StochasticDepth(0.1, "row"), "train", False),
        (Attends(0.2, fused=True), Attends(0.1, fused=False), "train", False),
        (Lambda(lambda x: F.dropout(x, 0.1)), nn.Dropout(0.1), "train", True),
        (nn.Dropout(0.5), nn.Dropout(0.1), "eval", True),
        (Attends(0.1, fused=True), Attends(0.1, fused=False), "train", True),
    ],
)
def test_dropout_that_is_switched_off_is_compared_by_its_rate_and_mode(ours, theirs, mode, passes):
    report = against(ours, theirs, mode=mode, backward=False, execution="trace")
    assert report.verdict == ("round_off" if passes else "mismatch"), report
    assert passes or report.culprit_module.startswith("middle")


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_write_after_dropout_reaches_its_input_only_while_it_is_idle(mode):
    class Skip(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + x

    ours = Skip(nn.Dropout(0.1), nn.ReLU(inplace=True))
    report = against(ours, Skip(nn.Dropout(0.1), nn.ReLU()), mode=mode, backward=False, execution="trace")
    assert report.passed == (mode == "train"), report


class Saving(nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, x):
        return checkpoint(self.inner, x, **self.options)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_module", [False, True])
def test_a_checkpoint_that_draws_its_masks_afresh_is_found(is_module, reentrant):
    inner = chain(drop=nn.Dropout(0.02), act=nn.GELU()) if is_module else lambda x: F.dropout(x, 0.02).sin()
    right, wrong = (
        around(Saving(inner, use_reentrant=reentrant, preserve_rng_state=keeps)) for keeps in (True, False)
    )
    assert compare(right, randn(64, 8)).passed
    assert culprit(compare(wrong, randn(64, 8))) == ("mismatch", "middle", "backward")


class Looping(nn.ModuleList):
    """A lambda looks its variable up when it runs, which for a checkpoint is after the loop has ended."""

    binds_late = False

    def forward(self, x):
        for block in self:
            run = (lambda y: block(y).tanh()) if self.binds_late else lambda y, own=block: own(y).tanh()  # noqa: B023
            x = checkpoint(run, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checkpoint_that_computes_something_else_is_found(dtype):
    net = around(Looping(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)) for _ in range(3)))
    assert compare(net, randn(64, 8), dtype=dtype).passed
    net.middle.binds_late = True
    assert culprit(compare(net, randn(64, 8), dtype=dtype)) == ("mismatch", "middle", "backward")


def test_a_model_with_no_checkpoint_is_not_run_again_to_check_one():
    dtypes = []
    compare(around(Lambda(lambda x: dtypes.append(x.dtype) or x.tanh())), randn(6, 8), repeats=1)
    assert dtypes.count(torch.float32) == 2  # once recorded, and once with nothing attached


def test_a_mask_by_hand_is_no_mismatch_where_only_the_references_dropout_is_off():
    by_hand = Lambda(lambda x: x * torch.empty_like(x).bernoulli_(0.9) / 0.9)
    assert against(by_hand, nn.Dropout(0.1), execution="trace").verdict == "inconclusive"


def test_noise_that_a_backward_pass_adds_is_no_redrawn_mask():
    def noisy(x):
        y = x + torch.randn_like(x)
        y.register_hook(lambda gradient: gradient + torch.randn_like(gradient) / 8)
        return y

    assert compare(around(Lambda(noisy)), randn(64, 8)).runs.cause[0] != "redrawn"


def with_noise(generator):
    return Lambda(lambda x: x + torch.randn(x.shape, generator=generator()).to(x))


def test_noise_that_is_the_same_in_every_call_is_another_formula():
    fresh, stuck = with_noise(lambda: None), with_noise(lambda: torch.Generator().manual_seed(0))
    assert culprit(against(stuck, fresh)) == ("mismatch", "middle", "forward")
    assert culprit(against(fresh, stuck)) == ("mismatch", "middle", "forward")
    assert against(stuck, stuck).passed


def backend_with(dropout):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is F.dropout:
                node.target = dropout
        graph.recompile()
        return graph

    name = f"with_{dropout.__name__}"
    if name not in torch.compiler.list_backends(()):
        torch._dynamo.register_backend(backend, name)
    return name


def honest(x, p, *flags):
    return x * (torch.rand_like(x) >= p) / (1 - p) if p else x.clone()


def doubled(x, p, *flags):
    return honest(x, 2 * p)


def left_out(x, p, *flags):
    return x.clone()


def one_mask(x, p, *flags):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) >= p) / (1 - p)


@pytest.mark.parametrize("dropout", [honest, doubled, left_out, one_mask])
def test_the_dropout_that_a_compiler_makes_is_held_against_the_models_own(dropout):
    torch.compiler.reset()
    keys = {"execution": "compile", "compile": {"backend": backend_with(dropout)}}
    report = compare(around(nn.Dropout(0.2)), randn(64, 8), **keys)
    # This backend has no kernels of its own, so at best it is inconclusive.
    assert report.runs.cause[0] == ("not_compiled" if dropout is honest else "distribution"), report


def test_a_comparison_leaves_dynamo_knowing_the_real_functions():
    torch.compiler.reset()
    torch._dynamo.trace_rules.clear_lru_cache()  # as starting a process group does
    compare(around(nn.Dropout(0.2)), randn(6, 8), execution="compile", compile={"backend": "aot_eager"})
    assert {F.dropout, torch.rand} <= set(torch._dynamo.trace_rules.get_torch_obj_rule_map())


def test_a_check_of_ours_that_cannot_be_made_is_no_pass(monkeypatch):
    def raising(stepper):
        stepper.placed.model(torch.zeros(1))

    monkeypatch.setattr("parity_runner.worker.passes.trace_stages.first_other_result", raising)
    model = around(Lambda(lambda x: checkpoint(torch.tanh, x, use_reentrant=False)))
    report = compare(model, randn(6, 8))
    assert report.verdict == "inconclusive" and "checkpoints" in report.runs.summary[0], report


def test_a_mask_that_is_drawn_once_and_kept_is_another_formula():
    class Keeping(nn.Module):
        noise = None

        def forward(self, x):
            self.noise = torch.randn(x.shape) if self.noise is None else self.noise
            return x + self.noise.to(x)

    assert culprit(against(Keeping(), with_noise(lambda: None))) == ("mismatch", "middle", "forward")


def test_a_model_that_compiles_itself_may_have_dropout():
    def backend(graph, inputs):  # it draws its masks in a way of its own, as Inductor does
        return torch._dynamo.lookup_backend(backend_with(honest))(graph, inputs)

    torch.compiler.reset()
    assert compare(torch.compile(around(nn.Dropout(0.2)), backend=backend), randn(64, 8)).passed
