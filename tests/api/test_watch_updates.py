"""`watch` on the way from the gradients to the new weights, and from one update to the next."""

import copy

import pytest
import torch
from loops import batches, loop_with, squares, summary, watched_reports
from nets import culprit, says
from torch import nn
from whole_loops import Adam, mlp, spoiling

from parity_runner import watch


def training(between, make=torch.optim.SGD, count=1, **scaling):
    """`between(model, optimizer, scaler)` comes after each backward pass, and may take the step itself."""

    def loop(model, watching, folder):
        optimizer = make(model.parameters())
        scaler = torch.amp.GradScaler("cpu", enabled=bool(scaling), **scaling)
        with watching(model):
            for batch in batches(count):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16, enabled="backoff_factor" in scaling):
                    loss = squares(model, batch["x"], 1)
                scaler.scale(loss).backward()
                if between(model, optimizer, scaler) != "stepped":
                    scaler.step(optimizer)
                    scaler.update()

    return loop


def nothing(*given):
    pass


def by_norm(model, limit=0.01):
    nn.utils.clip_grad_norm_(model.parameters(), limit)


def by_hand(model, as_number=float):
    size = as_number(torch.stack([weight.grad.norm() for weight in model.parameters()]).norm())
    for weight in model.parameters():
        weight.grad.mul_(0.01 / size)


CLIPS = {
    "norm": by_norm,
    "largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf"),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "in_two_calls": lambda model: nn.utils.clip_grads_with_norm_(
        model.parameters(), 0.01, nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    ),
    "imported": lambda model, clip=nn.utils.clip_grad_norm_: clip(model.parameters(), 0.01),
    "by_hand": lambda model: by_hand(model, lambda size: size),
}


@pytest.mark.parametrize("name", CLIPS)
@pytest.mark.parametrize("unscales", [True, False])
def test_gradients_are_unscaled_before_they_are_clipped(name, unscales):
    def between(model, optimizer, scaler):
        if unscales:
            scaler.unscale_(optimizer)
        CLIPS[name](model)

    (report,) = watched_reports(training(between, init_scale=1024.0), mlp)
    assert report.verdict == "round_off" if unscales else report.runs.cause[0] == "scaled"


def halved(model, optimizer, scaler):
    for weight in model.parameters():
        weight.grad = weight.grad / 2


def unscaled_by_hand(model, optimizer, scaler):
    for weight in model.parameters():
        weight.grad /= scaler.get_scale()
    optimizer.step()
    return "stepped"


@pytest.mark.parametrize(
    ("between", "verdict"),
    [
        (lambda model, optimizer, scaler: by_norm(model, 0.01 * scaler.get_scale()), "round_off"),
        (lambda model, optimizer, scaler: by_norm(model, torch.inf), "round_off"),
        (halved, "round_off"),
        (lambda model, optimizer, scaler: (scaler.get_scale(), by_norm(model)), "mismatch"),
        (lambda model, optimizer, scaler: by_hand(model), "inconclusive"),
        (lambda model, optimizer, scaler: (scaler.get_scale(), CLIPS["by_hand"](model)), "inconclusive"),
        (lambda model, optimizer, scaler: (scaler.get_scale(), optimizer.step(), "stepped")[-1], "mismatch"),
        (unscaled_by_hand, "round_off"),
        (lambda model, optimizer, scaler: squares(model, torch.ones(2, 8), 1).backward(), "mismatch"),
    ],
    ids=[
        "scaled_limit",
        "only_measured",
        "linear",
        "logged",
        "by_a_number",
        "logged_and_by_hand",
        "never_unscaled",
        "unscaled_by_hand",
        "two_scales",
    ],
)
def test_what_a_loop_may_do_with_scaled_gradients(between, verdict):
    assert watched_reports(training(between, init_scale=1024.0), mlp)[0].verdict == verdict


@pytest.mark.parametrize("is_scaled", [True, False])
def test_every_term_of_the_loss_goes_through_the_scaler(is_scaled):
    def loop(model, watching, folder):
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
        with watching(model):
            penalty = model.last.weight.square().sum()
            loss = scaler.scale(squares(model, batches(1)[0]["x"], 1))
            (loss + (scaler.scale(penalty) if is_scaled else penalty)).backward()
            scaler.step(optimizer)

    assert watched_reports(loop, mlp)[0].passed == is_scaled


def test_a_wrong_unscaling_is_found(monkeypatch):
    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    monkeypatch.setattr(
        torch, unscale.__name__, lambda given, found, factor: unscale(given, found, factor * 1.01)
    )
    (report,) = watched_reports(training(nothing, init_scale=1024.0), mlp)
    assert (report.verdict, report.culprit_op) == ("mismatch", "unscale_")


def compressed(model, optimizer, scaler):
    for weight in model.parameters():
        weight.grad.copy_(weight.grad.bfloat16())


def through_an_array(model, optimizer, scaler):
    model.last.bias.grad.numpy()[0] += 1


@pytest.mark.parametrize(
    ("between", "verdict"),
    [(halved, "round_off"), (compressed, "precision_loss"), (through_an_array, "inconclusive")],
)
def test_the_loops_own_edits_are_checked(between, verdict):
    assert watched_reports(training(between), mlp)[0].verdict == verdict


@pytest.mark.parametrize(("batches_added", "stalls"), [(4, False), (600, True)])
def test_a_sum_of_gradients_may_not_stall(batches_added, stalls, monkeypatch):
    monkeypatch.setattr("parity_runner.api.watching.step_check.StepCheck.of_backward", nothing)  # for speed

    def loop(model, watching, folder):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with watching(model):
            for _ in range(batches_added):
                model(torch.ones(1, 2).bfloat16()).sum().backward()
            optimizer.step()

    (report,) = watched_reports(loop, lambda: nn.Linear(2, 2).bfloat16())
    assert (report.runs.cause[0] == "accumulator") == stalls


def test_gradients_that_were_never_cleared_get_a_note():
    def loop(model, watching, folder):
        optimizer = torch.optim.SGD(model.parameters())
        with watching(model):
            for batch in batches(2):
                squares(model, batch["x"], 1).backward()
                optimizer.step()

    first, second = watched_reports(loop, mlp, at_steps=[1, 2])
    assert second.passed and says(second, "from before this step") and not says(first, "from before")


@pytest.mark.parametrize("fault", [None, "model"])
def test_gradients_that_the_loop_takes_and_stores_itself(fault):
    def loop(model, watching, folder):
        weights, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)
        with watching(model):
            slopes = torch.autograd.grad(squares(model, batches(1)[0]["x"], 1), weights)
            for weight, slope in zip(weights, slopes, strict=True):
                weight.grad = slope
            optimizer.step()

    with spoiling(fault):
        assert watched_reports(loop, mlp)[0].verdict == ("mismatch" if fault else "round_off")


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (torch.enable_grad()(lambda weight: weight.detach().sub_(0.1 * weight.grad)), "round_off"),
        (lambda weight: weight.sub_(0.1 * weight.grad), "round_off"),
        (lambda weight: setattr(weight, "data", weight.data - 0.1 * weight.grad), "round_off"),
        (lambda weight: weight.copy_((weight - 0.1 * weight.grad).bfloat16()), "precision_loss"),
        (lambda weight: weight.detach().numpy().fill(1), "inconclusive"),
    ],
    ids=["detached", "in_place", "data", "narrowed", "array"],
)
def test_an_update_by_hand_is_checked(change, verdict):
    def loop(model, watching, folder):
        with watching(model):
            squares(model, batches(1)[0]["x"], 1).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    change(weight)

    assert watched_reports(loop, mlp)[0].verdict == verdict


def warming_up(count):
    def loop(model, watching, folder):
        optimizer = Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step >= 2))
        with watching(model):
            for batch in batches(count):
                optimizer.zero_grad()
                squares(model, batch["x"], 1).backward()
                optimizer.step()
                schedule.step()

    return loop


@pytest.mark.parametrize("fault", [None, "optimizer"])
def test_the_default_is_the_first_step_that_moves_the_weights(fault):
    with spoiling(fault):
        (report,) = watched_reports(warming_up(5), mlp)
    assert (int(report.steps.step[0]), report.passed) == (3, not fault)


def test_a_step_that_moves_nothing_passes_only_if_the_user_chose_it():
    assert watched_reports(warming_up(2), mlp, at_steps=[1])[0].passed
    (report,) = watched_reports(warming_up(2), mlp)
    assert report.verdict == "inconclusive" and "No update moved" in summary(report)


@pytest.mark.parametrize("fault", [None, "optimizer"])
def test_complex_weights(fault):
    loop = loop_with(lambda model, x, number: model(x.to(torch.cfloat)).abs().mean(), Adam, 1)
    with spoiling(fault):
        (report,) = watched_reports(loop, lambda: nn.Linear(8, 4, dtype=torch.cfloat))
    assert culprit(report)[::2] == (("mismatch", "update") if fault else ("round_off", None))


@pytest.mark.parametrize("at_steps", [None, [1]])
@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (lambda weights: torch.optim.SGD(weights, 0.1, 0.9, 0.5), True),
        (lambda weights: torch.optim.SGD(weights, 0.1, 0.9, 0.5, fused=True), False),
        (lambda weights: torch.optim.Adam(weights, fused=True), True),
    ],
    ids=["plain", "fused_with_dampening", "fused_adam"],
)
def test_a_skipped_update_may_not_change_the_next(make, passes, at_steps):
    loop, watches = training(nothing, make, 3, init_scale=2.0**30, backoff_factor=2.0**-24), []
    # The buffer that fused SGD leaves is uninitialised, so two runs need not end with the same bits.
    loop(mlp(), lambda model: watches.append(watch(model, at_steps=at_steps)) or watches[0], None)
    (report,) = watches[0].reports
    assert says(report, "skips this step") == (at_steps is not None or not passes)
    assert report.passed if passes else report.runs.cause[0] == "skipped"


@pytest.mark.parametrize(
    ("change", "verdict", "is_noted"),
    [
        (lambda values: values, "round_off", False),
        (lambda values: values.bfloat16().float(), "precision_loss", False),
        (
            lambda values: (values / values.abs().max() * 127).round() * values.abs().max() / 127,
            "precision_loss",
            False,
        ),
        (lambda values: values * 2, "round_off", True),
    ],
    ids=["same", "narrowed", "quantised", "other"],
)
def test_state_is_followed_from_one_checked_step_to_the_next(change, verdict, is_noted):
    def between(model, optimizer, scaler):
        saved = copy.deepcopy(optimizer.state_dict())
        for state in saved["state"].values():
            state["exp_avg"] = change(state["exp_avg"])
        optimizer.load_state_dict(saved)

    def build():
        return nn.Linear(8, 128, bias=False)

    _, report = watched_reports(training(between, torch.optim.Adam, 2), build, at_steps=[1, 2])
    assert (report.verdict, says(report, "got other values")) == (verdict, is_noted)


@pytest.mark.parametrize("fault", [None, "optimizer"])
@pytest.mark.parametrize("is_first", [True, False])
def test_an_optimizer_of_weights_outside_the_model_is_checked_too(fault, is_first):
    def loop(model, watching, folder):
        head = nn.Linear(4, 4)
        optimizers = [Adam(head.parameters()), torch.optim.SGD(model.parameters())]
        with watching(model):
            head(model(batches(1)[0]["x"])).square().mean().backward()
            for optimizer in optimizers[:: 1 if is_first else -1]:
                optimizer.step()

    with spoiling(fault):
        (report,) = watched_reports(loop, mlp)
    assert report.passed if not fault else report.culprit_op == "Adam.step"


@pytest.mark.parametrize(
    ("factor", "verdict"), [(torch.clone, "round_off"), (lambda w: w.half(), "precision_loss")]
)
def test_a_decay_by_hand_before_the_update_is_checked(factor, verdict):
    def between(model, optimizer, scaler):
        model.last.weight.data.copy_(factor(model.last.weight.data * 0.9))

    assert watched_reports(training(between), mlp)[0].verdict == verdict


def scaled_penalty(model, scaler, x, divides):
    loss = squares(model, x, 1)
    (slope,) = torch.autograd.grad(scaler.scale(loss), model.last.weight, create_graph=True)
    scaler.scale(loss + (slope / (scaler.get_scale() if divides else 1)).norm()).backward()


def in_two_passes(model, scaler, x):
    made = model(x)
    leaf = made.detach().requires_grad_()
    scaler.scale(leaf.square().mean()).backward()
    made.backward(leaf.grad)


@pytest.mark.parametrize(
    ("backward", "passes"),
    [
        (lambda *given: scaled_penalty(*given, divides=True), True),
        (lambda *given: scaled_penalty(*given, divides=False), False),
        (in_two_passes, True),
        (lambda model, scaler, x: scaler.scale(scaler.scale(squares(model, x, 1))).backward(), False),
    ],
    ids=["penalty", "scaled_penalty", "two_passes", "twice"],
)
def test_the_scale_is_followed_through_the_loops_own_gradients(backward, passes):
    def loop(model, watching, folder):
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 256.0)
        with watching(model):
            backward(model, scaler, batches(1)[0]["x"])
            scaler.step(optimizer)

    (report,) = watched_reports(loop, mlp)
    assert report.passed if passes else report.runs.cause[0] == "scaled"


@pytest.mark.slow
def test_a_compiled_optimizer_is_neither_passed_nor_blamed():
    def between(model, optimizer, scaler):
        torch.compile(lambda: optimizer.step(), backend="aot_eager")()
        return "stepped"

    (report,) = watched_reports(training(between, torch.optim.Adam, 2), mlp)
    assert report.verdict == "inconclusive" and "compiled" in summary(report)
