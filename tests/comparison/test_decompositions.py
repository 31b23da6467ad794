"""Linear algebra that is right in many ways passes in any of them, and a wrong result still fails."""

import contextlib
import warnings
from unittest.mock import patch

import pytest
import torch
from nets import Lambda, Spoilt, chain, culprit, model_file, randn, scaled
from torch import linalg, nn
from torch.utils._python_dispatch import TorchDispatchMode

from parity_runner import compare, watch
from parity_runner.worker.observe.observer import Listener
from parity_runner.worker.passes.recorder import Recorder
from parity_runner.worker.training.choices import SeenChoices

PLAIN = randn(2, 6, 6)
SYMMETRIC = PLAIN + PLAIN.mT
COMPLEX = torch.complex(PLAIN, randn(2, 6, 6, seed=1))
LOW_RANK = randn(2, 6, 2) @ randn(2, 2, 6, seed=1)
BASIS = linalg.qr(PLAIN)[0]
REPEATED = BASIS * torch.tensor([1.0, 1, 1, 2, 2, 3]) @ BASIS.mT
TIED = torch.tensor([[1.0, 2, 3], [-1, 5, 1], [0.5, 1, 7]])


class Kernel(TorchDispatchMode):
    """Another library's kernel for single precision: `change(*results)` alters torch's results in place."""

    def __init__(self, name, change):
        super().__init__()
        self.name, self.change = name, change

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if self.name in str(op) and args[0].dtype in (torch.float32, torch.complex64):
            self.change(*results)
        return results


@contextlib.contextmanager
def eigh_kernel(change):
    """The same for `eigh`, as the device's own kernel, which compiled code calls too."""

    def kernel(matrix, triangle="L", with_vectors=True):
        values, vectors = matrix.new_empty(0), matrix.new_empty(0)
        torch.ops.aten._linalg_eigh(matrix, triangle, with_vectors, eigenvalues=values, eigenvectors=vectors)
        if matrix.dtype == torch.float32:
            change(values, vectors)
        return values, vectors

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("_linalg_eigh", kernel, "CPU")
    try:
        yield
    finally:
        library._destroy()


def negate(columns, rows=None, factor=-1):
    columns[..., 1] *= factor
    if rows is not None:
        rows[..., 1, :] /= factor


def rotate(columns, first=0, angle=0.7):
    turn = linalg.matrix_exp(torch.tensor([[0, angle], [-angle, 0]]))
    columns[..., first : first + 2] = columns[..., first : first + 2] @ turn


def reverse(*results):
    for each in results:
        each.copy_(each.flip(-1))


def pivot_on_row(row):
    def change(order, lower, upper):
        rows = [row, *(each for each in range(3) if each != row)]
        packed = TIED[rows].clone()
        for k in range(2):
            packed[k + 1 :, k] /= packed[k, k]
            packed[k + 1 :, k + 1 :] -= packed[k + 1 :, k, None] * packed[k, k + 1 :]
        order.copy_(torch.eye(3)[:, rows])
        lower.copy_(packed.tril(-1) + torch.eye(3))
        upper.copy_(packed.triu())

    return change


def net(function):
    return chain(before=nn.Identity(), parts=Lambda(function), after=nn.Identity())


def assert_fails(report):
    assert culprit(report)[1:] == ("parts", "forward") and report.verdict in ("mismatch", "precision_loss")


RIGHT = {
    "eigh's signs": ("eigh", SYMMETRIC, lambda w, v: negate(v), True),
    "eigh's phases": ("eigh", COMPLEX, lambda w, v: negate(v, factor=1j), False),
    "a repeated value's basis": ("eigh", REPEATED, lambda w, v: rotate(v), False),
    "eig's order": ("eig", PLAIN, reverse, False),
    "eig's basis": ("eig", REPEATED, reverse, False),
    "svd's signs": ("svd", PLAIN, lambda u, s, vh: negate(u, vh), True),
    "svd's phases": ("svd", COMPLEX, lambda u, s, vh: negate(u, vh, 1j), False),
    "svd's completion": ("svd", randn(6, 3), lambda u, s, vh: rotate(u, 4), True),
    "svd's null space": ("svd", LOW_RANK, lambda u, s, vh: rotate(u, 3), False),
    "qr's signs": ("qr", PLAIN, negate, True),
    "a tied pivot": ("lu", TIED, pivot_on_row(1), True),
}
WRONG = {
    "a turned vector": ("eigh", SYMMETRIC, lambda w, v: rotate(v, angle=1e-3)),
    "a turn between two repeated values": ("eigh", REPEATED, lambda w, v: rotate(v, 2, 1e-3)),
    "unsorted values": ("eigh", SYMMETRIC, reverse),
    "values 1e-4 off": ("eigh", REPEATED, lambda w, v: w.mul_(1 + 1e-4)),
    "a long vector": ("eigh", SYMMETRIC, lambda w, v: negate(v, factor=-1.001)),
    "values without their vectors": ("eig", PLAIN, lambda w, v: reverse(w)),
    "one pair given twice": ("eig", PLAIN, lambda *both: [x[..., 0].copy_(x[..., 1]) for x in both]),
    "one vector given twice": ("eig", torch.eye(4), lambda w, v: v[:, 0].copy_(v[:, 1])),
    "one side's sign": ("svd", PLAIN, lambda u, s, vh: negate(u)),
    "a skew completion": ("svd", randn(6, 3), lambda u, s, vh: u[:, 5].add_(u[:, 4], alpha=1e-3)),
    "a Q that is not orthonormal": ("qr", PLAIN, lambda q, r: negate(q, r, 1.001)),
    "a small pivot": ("lu", TIED, pivot_on_row(2)),
    "a wrong factor": ("lu_factor_ex", PLAIN, lambda packed, *rest: packed[:, 3, 1].add_(1e-3)),
    "a wrong block": ("ldl_factor_ex", SYMMETRIC, lambda packed, *rest: packed[:, 5, 0].add_(1e-3)),
}


@pytest.mark.parametrize(("name", "matrix", "change", "backward"), RIGHT.values(), ids=RIGHT)
def test_another_right_answer_passes(name, matrix, change, backward):
    with Kernel(name, change):
        report = compare(net(getattr(linalg, name)), matrix, backward=backward)
    assert report.verdict == "round_off", report


@pytest.mark.parametrize(("name", "matrix", "change"), WRONG.values(), ids=WRONG)
def test_a_wrong_answer_fails_at_its_module(name, matrix, change):
    with Kernel(name, change):
        report = compare(net(getattr(linalg, name)), matrix, backward=False)
    assert_fails(report)


STOCK = {
    "geqrf": torch.geqrf,
    "R alone": lambda a: linalg.qr(a, "r")[1],
    "lu_factor": linalg.lu_factor_ex,
    "ldl_factor": lambda a: linalg.ldl_factor_ex(a + a.mT),
    "pinv": linalg.pinv,
    "lstsq": lambda a: linalg.lstsq(a, a.sin(), driver="gelsd").solution,
    "matrix_rank": linalg.matrix_rank,
    "svd_lowrank": lambda a: torch.svd_lowrank(a, 4),
    "lobpcg": lambda a: torch.lobpcg(a[0] @ a[0].T, 1),
}


@pytest.mark.parametrize("function", STOCK.values(), ids=STOCK)
def test_a_matrix_of_low_rank_passes(function):
    report = compare(net(function), LOW_RANK, backward=False)
    assert report.passed, report


@pytest.mark.parametrize("function", [linalg.pinv, linalg.inv, linalg.matrix_exp])
def test_a_kernel_may_lose_what_its_matrixs_condition_costs_and_no_more(function):
    matrix = randn(3, 24, 24, seed=1)
    assert compare(function, matrix).verdict == "round_off"
    assert not compare(Spoilt(scaled(1e-3), function=function), matrix, backward=False).passed


def test_a_cutoff_that_the_candidate_sets_too_high_fails():
    def pinv(a):
        return linalg.pinv(a, rtol=1e-3 if a.dtype == torch.float32 else None)

    assert compare(pinv, BASIS * torch.logspace(0, -3.5, 6), backward=False).verdict == "mismatch"


def test_the_backward_pass_is_judged_from_the_candidates_choice():
    wrong = Spoilt(scaled(1e-3), "backward", lambda a: linalg.eigh(a)[1])
    with Kernel("eigh", lambda w, v: negate(v)):
        assert culprit(compare(chain(parts=wrong), SYMMETRIC)) == ("mismatch", "parts", "backward")


def test_a_wrong_operand_is_not_taken():
    wrong = net(lambda a: linalg.eigh(a * (1.001 if a.dtype == torch.float32 else 1))[1] * 2)
    assert culprit(compare(wrong, REPEATED, backward=False)) == ("mismatch", "parts", "forward")


def test_another_sign_is_not_blamed_for_a_later_fault():
    with Kernel("eigh", lambda w, v: negate(v)):
        report = compare(chain(parts=Spoilt(scaled(1e-2), function=lambda a: linalg.eigh(a)[1])), SYMMETRIC)
    assert report.verdict == "mismatch" and "eigh" not in str(report.culprit_op)


class Vectors(nn.Module):
    def forward(self, a):
        return torch.linalg.eigh(a + a.transpose(-1, -2))[1].tanh()


@pytest.mark.parametrize(
    "keys", [{"execution": "script"}, {"execution": "compile", "compile": {"backend": "aot_eager"}}], ids=str
)
def test_the_choice_is_followed_in_converted_code(keys):
    with eigh_kernel(lambda w, v: negate(v)):
        assert compare(chain(parts=Vectors()), PLAIN, **keys).verdict == "round_off"
    with eigh_kernel(lambda w, v: rotate(v, angle=1e-2)):
        assert_fails(compare(chain(parts=Vectors()), PLAIN, **keys))


def test_a_choice_that_was_not_seen_is_inconclusive_where_it_matters():
    def unseen(model):
        with (
            patch.object(Recorder, "decomposition", Listener.decomposition),
            Kernel("eigh", lambda w, v: negate(v)),
        ):
            return compare(chain(parts=model), SYMMETRIC)

    report = unseen(Vectors())
    assert (report.verdict, report.runs.cause[0]) == ("inconclusive", "unshared_choice")
    assert unseen(Lambda(lambda a: linalg.eigh(a)[1].square())).passed
    assert unseen(Spoilt(scaled(0.1), function=lambda a: linalg.eigh(a)[1].square())).verdict == "mismatch"


@pytest.mark.parametrize(("factor", "passes"), [(-1, True), (-1.001, False)])
def test_a_trace_that_has_only_signs_is_followed(factor, passes):
    def record_signs(self, key, op, *rest):
        op.run()
        vectors = op.results[1]
        largest = vectors.abs().argmax(-2, keepdim=True)
        self.picks(
            key._replace(role="picks"), (largest + 1) * vectors.gather(-2, largest).sign().long(), None
        )

    with (
        patch.object(Recorder, "decomposition", record_signs),
        Kernel("eigh", lambda w, v: negate(v, factor=factor)),
    ):
        report = compare(chain(parts=Vectors()), PLAIN)
    assert report.passed == passes and report.verdict != "inconclusive"


def test_an_old_releases_choice_is_followed(run, old_python):
    vectors = "class Vectors(nn.Module):\n    def forward(self, a):\n        return torch.svd(a)[2] * 2\n"
    report = run(model_file("Vectors()", "torch.randn(6, 24, 24)", vectors), python=old_python)
    assert report.verdict == "round_off" and "_linalg_svd#1.result2" in set(report.tensors.name), report


class Rotated(torch.optim.Optimizer):
    """Momentum in a basis that follows the gradients, as in SOAP (`qr`), Shampoo (`eigh`) or GaLore (`svd`).

    `slip` names a value that is 0.1% off below float64.
    """

    def __init__(self, weights, by="eigh", slip=None):
        super().__init__(weights, {"by": by, "slip": slip})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                slip = group["slip"] if weight.dtype != torch.float64 else None
                self._update(weight, self.state[weight], group["by"], slip)

    def _update(self, weight, state, by, slip):
        gradient = weight.grad
        state["squares"] = squares = 0.9 * state.get("squares", 0) + gradient @ gradient.T
        squares = squares + (1e-3 * squares.diag().diag() if slip == "operand" else 0)
        scales = 1
        if by == "svd":
            basis = linalg.svd(gradient)[0]
        elif by == "qr" and "basis" in state:
            order = (state["basis"].T @ squares @ state["basis"]).diag().argsort(descending=True)
            state["momentum"] = state["momentum"][order]
            basis = linalg.qr(squares @ state["basis"][:, order])[0]
        else:
            values, basis = linalg.eigh(squares)
            scales = (values.clamp(min=0) + 1e-6).pow(-0.25)[:, None]
        state["basis"], state["momentum"] = basis, 0.9 * state.get("momentum", 0) + basis.T @ gradient
        weight.sub_(basis @ (scales * state["momentum"]), alpha=0.1001 if slip == "rate" else 0.1)


def layer():
    torch.manual_seed(0)
    return nn.Linear(3, 12, bias=False)  # so the gradient's square has a null space


def trained(**args):
    optimizer = {"_target_": f"{__name__}.Rotated", "args": args}
    return compare(layer(), randn(8, 3), optimizer=optimizer, steps=2, end_to_end=False)


def watched(**args):
    model = layer()
    optimizer = Rotated(model.parameters(), **args)
    with watch(model, at_steps=[2]) as loop:
        for batch in randn(2, 8, 3):
            optimizer.zero_grad()
            model(batch).tanh().sum().backward()
            optimizer.step()
    return loop.reports[0]


@pytest.mark.parametrize(("check", "by"), [(trained, "eigh"), (trained, "svd"), (watched, "qr")])
def test_an_optimizer_is_judged_from_its_own_decompositions(check, by):
    report = check(by=by)
    assert report.verdict == "round_off", report
    assert culprit(check(by=by, slip="rate"))[::2] == ("mismatch", "update")


def test_an_optimizers_wrong_decomposition_is_not_taken():
    assert culprit(watched(slip="operand"))[::2] == ("mismatch", "update")
    for change in (lambda w, v: w.mul_(1 + 1e-3), lambda w, v: rotate(v, 10, 1e-2)):
        with eigh_kernel(change):
            assert culprit(watched())[::2] == ("mismatch", "update")


def test_an_optimizers_unseen_choice_is_inconclusive():
    torch.manual_seed(0)
    with patch.object(SeenChoices, "write"), eigh_kernel(lambda w, v: negate(v)):
        report = compare(
            nn.Linear(8, 3, bias=False), randn(8, 8), optimizer={"_target_": f"{__name__}.Rotated"}
        )
    assert (report.verdict, report.runs.cause[0]) == ("inconclusive", "unshared_choice")
