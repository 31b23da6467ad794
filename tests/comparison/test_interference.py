"""What observing does to a model is never the model's fault, and never hides one."""

import pytest
import torch
from nets import Lambda, Spoilt, around, chain, culprit, randn, says, scaled
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from parity_runner import compare


def raises_when_watched(x):
    assert _get_current_dispatch_mode() is None
    return x.tanh()


def differs_when_watched(x):
    return x.tanh() * (2 if _get_current_dispatch_mode() else 1)


@pytest.mark.parametrize("function", [raises_when_watched, differs_when_watched])
def test_a_module_that_observing_upsets_is_judged_from_outside(function):
    right = chain(stem=around(Lambda(function)), drop=nn.Dropout(0.1))
    report = compare(right, randn(6, 8))
    assert report.verdict == "round_off" and says(report, "Watching `stem.middle`"), report
    wrong = around(Spoilt(scaled(1e-3), function=function))
    assert culprit(compare(wrong, randn(6, 8))) == ("mismatch", "middle", "forward")


def test_a_fault_in_the_recorded_run_alone_is_not_put_down_to_observing():
    factors = iter([2.0])
    once = Lambda(lambda x: x.tanh() * (next(factors, 1.0) if x.dtype == torch.float32 else 1.0))
    report = compare(around(once), randn(6, 8))
    assert report.verdict == "mismatch" and not says(report, "Watching"), report


def test_a_reference_that_observing_upsets_is_left_alone_too():
    report = compare(
        around(nn.Tanh()),
        randn(6, 8),
        reference_model=around(Lambda(raises_when_watched)),
        share_weights=True,
    )
    assert report.verdict == "round_off", report


def test_a_kernel_that_takes_conjugates_runs_as_it_does_unobserved():
    def inverse(x):
        return torch.view_as_real(torch.linalg.pinv(torch.view_as_complex(x)))

    def by_solving(x):
        matrix = torch.view_as_complex(x)
        return torch.view_as_real(torch.linalg.solve(matrix.mH @ matrix, matrix.mH).resolve_conj())

    report = compare(by_solving, randn(6, 3, 2), reference_model=inverse)
    assert report.verdict == "round_off" and not says(report, "Watching"), report


class Transformed(nn.Module):
    def __init__(self, transform, middle):
        super().__init__()
        self.transform, self.net = transform, around(middle)

    def forward(self, x):
        return self.transform(self.net, x)


def along(function, x):
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


TRANSFORMS = {
    "vmap": lambda net, x: torch.vmap(net)(x),
    "jacobian": lambda net, x: torch.vmap(torch.func.jacrev(net))(x),
    "jvp": along,
    "nested_jvp": lambda net, x: along(lambda y: along(net, y), x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_modules_inside_a_transform_are_judged_one_by_one(name):
    report = compare(Transformed(TRANSFORMS[name], nn.Tanh()), randn(6, 8))
    assert report.verdict == "round_off" and not says(report, "Watching"), report
    wrong = Lambda(lambda x: x.tanh() * (1.001 if x.dtype == torch.float32 else 1))
    report = compare(Transformed(TRANSFORMS[name], wrong), randn(6, 8))
    assert culprit(report) == ("mismatch", "net.middle", "forward"), report


def test_an_ensemble_over_a_model_on_the_meta_device():
    weights, _ = torch.func.stack_module_state([nn.Linear(8, 4), nn.Linear(8, 4)])
    base = nn.Linear(8, 4, device="meta")

    def ensemble(x):
        return torch.vmap(lambda own: torch.func.functional_call(base, own, (x,)))(weights)

    assert compare(ensemble, randn(6, 8)).verdict == "round_off"
    assert not compare(base, randn(6, 8), device="cpu").passed


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (1.01, "mismatch")])
def test_a_cond_over_modules_gets_an_answer(factor, verdict):
    middle = Lambda(lambda x: x.tanh() * (factor if x.dtype == torch.float32 else 1))
    net = Transformed(
        lambda net, x: torch.cond(x.square().sum() > 0, net, lambda y: y[:, :4] * 2, (x,)), middle
    )
    assert compare(net, randn(6, 8)).verdict == verdict
