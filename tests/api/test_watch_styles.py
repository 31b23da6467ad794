"""`watch`, in loops that stray from one call, one backward pass and one update."""

import pytest
import torch
from loops import Net, batches, kernels_nan, loop_with, squares, summary, watched_reports
from nets import Lambda, chain, culprit
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from parity_runner import watch


def wrong_gradient(x):
    y = x.tanh()
    if y.requires_grad and y.dtype == torch.float32:
        y.register_hook(lambda gradient: gradient * 1.1)
    return y * 1


def small(middle=torch.tanh):
    return chain(first=nn.Linear(8, 8), middle=Lambda(middle), last=nn.Linear(8, 8), end=nn.Tanh())


@pytest.mark.parametrize("guard", ["continue", "break", "only_step"])
def test_a_nan_is_caught_though_the_loop_skips_its_backward_pass(guard):
    def loop(model, watching, folder):
        optimizer = torch.optim.Adam(model.parameters())
        with watching(model):
            for batch in batches(4):
                optimizer.zero_grad()
                loss = model(**batch)["loss"]
                if loss.isfinite():
                    loss.backward()
                elif guard == "break":
                    break
                if loss.isfinite() or guard == "only_step":
                    optimizer.step()

    (report,) = watched_reports(loop, lambda: Net(kernels_nan, 3), non_finite=True)
    assert (*culprit(report), report.culprit_step) == ("mismatch", "middle", "forward", 3)


def test_an_infinite_output_that_the_loss_can_take_is_no_finding():
    def build():
        return nn.Sequential(small(), Lambda(lambda x: x.masked_fill(torch.arange(8) > 5, torch.inf)))

    loop = loop_with(lambda model, x, number: model(x).min(1).values.mean(), count=2)
    assert not watched_reports(loop, build, non_finite=True)


def test_a_call_is_checked_though_its_backward_pass_follows_another_optimizers_update():
    def gan(model, watching, folder):
        of_maker, of_critic = (torch.optim.Adam(part.parameters()) for part in model)
        with watching(model):
            fake = model.maker(batches(1)[0]["x"])
            for optimizer, given in ((of_critic, fake.detach()), (of_maker, fake)):
                optimizer.zero_grad()
                model.critic(given).square().mean().backward()
                optimizer.step()

    def build():
        return chain(maker=small(wrong_gradient), critic=small())

    (first,) = watched_reports(gan, build, at_steps=[1])
    assert culprit(first) == ("mismatch", "maker.middle", "backward")
    (second,) = watched_reports(gan, build, at_steps=[2])
    assert culprit(second) == culprit(first)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_layers_inside_a_checkpoint_are_checked(is_reentrant):
    def step(model, x, number):
        return checkpoint_sequential(model, 2, x.requires_grad_(), use_reentrant=is_reentrant).square().mean()

    (report,) = watched_reports(loop_with(step, count=1), small)
    (wrong,) = watched_reports(loop_with(step, count=1), lambda: small(wrong_gradient))
    assert report.passed and culprit(wrong) == ("mismatch", "middle", "backward")


def with_jacobians(model, x, number):
    return squares(model, x, number) + torch.func.vmap(torch.func.jacrev(model))(x).square().mean()


def test_a_transform_of_the_model_is_checked_only_inside_a_module():
    (report,) = watched_reports(loop_with(with_jacobians, count=2), small)
    assert report.verdict == "inconclusive" and "torch.func" in summary(report)

    class Inside(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small()

        def forward(self, x):
            return with_jacobians(self.net, x, 1)

    assert watched_reports(loop_with(squares, count=2), Inside)[0].verdict == "round_off"


@pytest.mark.parametrize("is_given", [False, True])
def test_a_generator_of_the_loops_own_is_rewound_and_restored(is_given):
    generator = torch.Generator()

    class Noisy(nn.Linear):
        def forward(self, x, given):
            return super().forward(x + torch.randn(x.shape, generator=given))

    class Closed(Noisy):
        def forward(self, x, given):
            return super().forward(x, generator)

    def build():
        generator.manual_seed(1)
        return (Noisy if is_given else Closed)(8, 2)

    loop = loop_with(
        lambda model, x, number: model(x, generator if is_given else None).square().mean(), count=2
    )
    (report,) = watched_reports(loop, build)
    assert report.verdict == "round_off"


def test_a_weight_that_the_call_itself_changes():
    class Codebook(nn.Linear):
        def forward(self, x):
            output = self.bias + x @ self.weight.detach().clone().T
            self.weight.data.mul_(0.9)
            return output

    (report,) = watched_reports(loop_with(squares, count=2), lambda: Codebook(8, 2))
    assert report.verdict == "round_off"


def test_an_optimizer_that_steps_inside_the_backward_pass():
    def loop(model, watching, folder):
        optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

        def update(weight):
            optimizers[weight].step()
            weight.grad = None

        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(update)
        with watching(model):
            for batch in batches(3):
                squares(model, batch["x"], 0).backward()

    (report,) = watched_reports(loop, small, at_steps=[2])
    assert report.verdict == "inconclusive" and "inside the backward pass" in summary(report)


def with_hooks(parameters):
    weights = list(parameters)
    optimizer = torch.optim.SGD(weights, 0.1)
    optimizer.register_step_pre_hook(lambda *given: nn.utils.clip_grad_value_(weights, 1e-3))
    optimizer.register_step_post_hook(lambda *given: weights[0].data.clamp_(-0.1, 0.1))
    return optimizer


def counting_in_its_groups(parameters):
    return pytest.importorskip("timm.optim").Lamb(parameters)


def wrapping_another(parameters):
    return pytest.importorskip("timm.optim").Lookahead(torch.optim.Adam(parameters), k=2)


@pytest.mark.parametrize("make", [with_hooks, counting_in_its_groups, wrapping_another])
def test_an_optimizers_own_work_is_judged_and_no_more(make):
    (report,) = watched_reports(loop_with(squares, make, 2), small, at_steps=[2], non_finite=True)
    assert report.verdict == "round_off" and "update" in set(report.tensors.phase)


def test_a_step_that_raised_does_not_hide_later_updates():
    model = small()
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model) as watched:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        squares(model, batches(1)[0]["x"], 1).backward()
        optimizer.step()
    assert "update" in set(watched.reports[0].tensors.phase)


def test_sparse_state_is_kept_as_it_was():
    loop = loop_with(
        lambda model, x, n: squares(model, x.argmax(1), n), lambda w: torch.optim.SGD(w, 0.1, 0.9), 3
    )
    (report,) = watched_reports(loop, lambda: nn.Embedding(8, 4, sparse=True), at_steps=[3])
    assert report.verdict == "round_off" and "update" in set(report.tensors.phase)


def test_quantised_state_leaves_the_update_unchecked():
    loop = loop_with(squares, pytest.importorskip("torchao.optim").AdamW8bit, 2)
    with torch.compiler.set_stance("force_eager"):
        (report,) = watched_reports(loop, lambda: nn.Linear(8, 512), at_steps=[2])
    assert not report.passed and "update was not checked. It holds tensor subclasses" in summary(report)


def test_a_check_that_fails_is_a_warning_and_training_goes_on(tmp_path):
    (tmp_path / "step_1").touch()
    with pytest.warns(UserWarning) as warned:
        reports = watched_reports(loop_with(squares, count=2), small, at_steps=[1, 2], output_dir=tmp_path)
    assert "could not check all of step 1" in str(warned[0].message) and reports[-1].passed
