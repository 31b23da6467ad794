"""`compare` and `watch` on a GPU: they give the right verdict, and leave the caller's training as it is."""

import contextlib
import copy
import os
from unittest.mock import patch

import pytest
import torch
from nets import Lambda, Spoilt, around, randn, scaled
from torch import nn

from parity_runner import compare, watch


class Tagger(nn.Module):
    def __init__(self, is_functional):
        super().__init__()
        self.rnn, self.is_functional = (
            nn.GRU(8, 8, num_layers=2, dropout=0 if is_functional else 0.4),
            is_functional,
        )

    def forward(self, x):
        if self.is_functional:
            return torch.gru(
                x, x.new_zeros(2, 3, 8), list(self.rnn.parameters()), True, 2, 0.4, True, False, False
            )[0]
        return self.rnn(x)[0]


def trained(model, device, watching, program=None, between_steps=lambda: None):
    """The losses of three steps, the weights after them, and the verdicts."""
    model.to(device)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    with watch(model, at_steps=[2]) if watching else contextlib.nullcontext() as watched:
        for step in range(3):
            optimizer.zero_grad()
            output = (program or model)(randn(5, 3, 8, seed=step).to(device))
            output.square().mean().backward()
            optimizer.step()
            losses.append(output.detach().cpu().square().mean().item())
            between_steps()
    weights = [weight.detach().cpu().tolist() for weight in model.parameters()]
    return losses, weights, [report.verdict for report in watched.reports] if watching else []


def with_rnn_dropout(device, check, is_functional):
    torch.manual_seed(0)
    model = Tagger(is_functional)
    compared = lambda: check == "compare" and compare(model, randn(5, 3, 8).to(device))  # noqa: E731
    return trained(model, device, check == "watch", between_steps=compared)


@pytest.mark.parametrize("is_functional", [False, True])
@pytest.mark.parametrize("check", ["watch", "compare"])
def test_an_rnn_with_dropout_passes_and_goes_on_with_the_same_masks(beside_gpu, check, is_functional):
    *checked, verdicts = beside_gpu(with_rnn_dropout, check, is_functional)
    assert verdicts == ["round_off"] * (check == "watch")
    assert checked == list(beside_gpu(with_rnn_dropout, None, is_functional)[:2])


def under_cuda_graphs(device, watching, rate):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = around(nn.Sequential(nn.Tanh(), nn.Dropout(rate)))
    return trained(model, device, watching, torch.compile(model, mode="reduce-overhead"))


@pytest.mark.parametrize(("rate", "verdict"), [(0.0, "round_off"), (0.1, "inconclusive")])
def test_watch_does_not_overwrite_what_a_cuda_graph_gave_the_loop(beside_gpu, rate, verdict):
    *checked, verdicts = beside_gpu(under_cuda_graphs, True, rate)
    assert checked == list(beside_gpu(under_cuda_graphs, False, rate)[:2])
    assert verdicts == [verdict]


def beside_a_held_output(device):
    torch.compiler.reset()
    model, x = around(nn.Tanh()).to(device), randn(6, 8).to(device)
    keys = {"execution": "compile", "compile": {"mode": "reduce-overhead"}}
    output = torch.compile(model, mode="reduce-overhead")(x)
    output.sum().backward()
    before, refused = output.detach().cpu(), compare(model, x, **keys)
    assert torch.equal(output.detach().cpu(), before)
    del output
    model.zero_grad()
    return refused.runs.summary[0], compare(model, x, **keys).verdict


def test_compare_replays_no_cuda_graph_while_the_caller_holds_an_output_of_one(beside_gpu):
    summary, later = beside_gpu(beside_a_held_output)
    assert "Delete those first" in summary and later == "round_off"


def on_the_second_device(device, check):
    """The first stays current. Returns None if there is no second."""
    backend = getattr(torch, device)
    if backend.device_count() < 2:
        return None
    torch.manual_seed(0)
    torch.rand(9, device=f"{device}:0")  # so that the two states differ
    place, elsewhere = (
        f"{device}:1",
        Lambda(lambda x: nn.functional.dropout(x.to(f"{device}:0")).to(x.device)),
    )
    model = around(nn.Sequential(nn.Dropout(), elsewhere))
    compared = lambda: check == "compare" and compare(model, randn(5, 8).to(place))  # noqa: E731
    *results, verdicts = trained(model, place, check == "watch", between_steps=compared)
    states = [backend.get_rng_state(index).tolist() for index in (0, 1)]
    return (results, states, backend.current_device()), verdicts


@pytest.mark.parametrize("check", ["watch", "compare"])
def test_each_devices_generator_and_the_current_device_are_left_as_they_were(beside_gpu, check):
    plain = beside_gpu(on_the_second_device, None) or pytest.skip("only one GPU")
    assert beside_gpu(on_the_second_device, check) == (plain[0], ["round_off"] * (check == "watch"))


def where_a_move_cannot_widen(device):
    with patch.dict(os.environ, SIM_GPU_AS_MPS="1"):
        return trained(around(nn.Tanh()), device, watching=True)[2]


def test_a_tensor_is_moved_to_the_cpu_before_it_is_widened(beside_gpu):
    assert beside_gpu(where_a_move_cannot_widen) == ["round_off"]


def with_a_loss_that_asserts(device):
    targets = (randn(6, 16) > 0).float()

    def loss(x):
        factor = 1 if x.dtype == torch.float64 else 1 + 1e-4
        return nn.functional.binary_cross_entropy(x, targets.to(x), reduction="none") * factor

    report = compare(loss, (randn(6, 16) * 4).sigmoid().to(device))
    getattr(torch, device).synchronize()
    return report.verdict


def test_a_trial_with_data_that_a_kernel_refuses_does_not_break_the_callers_device(beside_gpu):
    assert beside_gpu(with_a_loss_that_asserts) in ("mismatch", "inconclusive")


def of_a_model_on_the_device(device, size):
    model = around(Spoilt(scaled(size))).to(device)
    duplicate = copy.deepcopy(model)
    assert duplicate.first.weight.data_ptr() != model.first.weight.data_ptr()
    report = compare(duplicate, randn(6, 8).to(device), reference_model=model)
    return report.verdict, report.culprit_module


@pytest.mark.parametrize(("size", "found"), [(0, ("round_off", None)), (1e-3, ("mismatch", "middle"))])
def test_two_models_that_are_on_the_device_already(beside_gpu, size, found):
    assert beside_gpu(of_a_model_on_the_device, size) == found
