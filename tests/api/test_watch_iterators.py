"""A check takes nothing from the iterators that a model's code can reach."""

import functools
import itertools

import pytest
import torch
from loops import loop_with, squares, summary, watched_reports
from nets import Lambda, chain, culprit
from torch import nn
from whole_loops import kernel, mlp, spoiling

from parity_runner import watch

STREAM = None


def noise():
    while True:
        yield torch.randn(4)


def next_noise():
    return next(STREAM)


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = (1 + n / 8 for n in itertools.count())

    def factor(self):
        return next(self.factors)

    def forward(self, x):
        return x * self.factor()


def restarting():
    batches = iter([])

    def layer(x):
        nonlocal batches
        try:
            return x * next(batches)
        except StopIteration:
            batches = iter([2.0, 3.0])
            return x * next(batches)

    return Lambda(layer)


def from_a_loader():
    state = {"batches": iter(torch.utils.data.DataLoader(torch.arange(64.0), 4))}
    return Lambda(lambda x: x + next(state["batches"]))


def bound():
    take, other = itertools.count(1).__next__, functools.partial(next, itertools.cycle([1, 2, 3]))
    default = (iter(range(1, 99)),)
    return Lambda(lambda x, pair=default: x * take() * other() * next(pair[0]))


LAYERS = {
    "global": lambda: Lambda(lambda x: x + next(STREAM).mul_(2)),
    "helper": lambda: Lambda(lambda x: x + next_noise()),
    "attribute": Scaling,
    "restarting": restarting,
    "loader": from_a_loader,
    "bound": bound,
}


def net_with(make_layer):
    global STREAM
    STREAM = noise()
    return chain(
        body=mlp(), taking=make_layer(), drop=nn.Dropout(0.1), end=Lambda(lambda x: kernel(x, "loss"))
    )


def twice(model, x, number):
    return squares(model, x, number) + squares(model, x.flip(0), number)


@pytest.mark.parametrize("name", LAYERS)
def test_a_check_gets_the_items_that_the_loop_took(name):
    (report,) = watched_reports(loop_with(twice, count=3), lambda: net_with(LAYERS[name]), at_steps=[2])
    assert report.verdict == "round_off", report


def test_a_fault_beside_an_iterator_is_found():
    with spoiling("loss"):
        (report,) = watched_reports(loop_with(squares, count=2), lambda: net_with(LAYERS["global"]))
    assert culprit(report) == ("mismatch", "end", "backward"), report


def in_the_backward_pass(x):
    x.register_hook(lambda gradient: gradient + next(STREAM))
    return x * 1


@pytest.mark.parametrize("layer", [in_the_backward_pass, lambda x: x + STREAM.send(None)])
def test_a_use_that_cannot_be_repeated_is_inconclusive(layer):
    (report,) = watched_reports(loop_with(squares, count=2), lambda: net_with(lambda: Lambda(layer)))
    assert report.verdict == "inconclusive" and "iterator `STREAM`" in summary(report), report


def test_the_search_for_a_nan_takes_nothing_either():
    taken = itertools.count(1)
    model = chain(body=mlp(), taking=Lambda(lambda x: x * (torch.nan if next(taken) == 3 else 1)))
    reports = []

    def watching(model):
        reports.append(watch(model, non_finite=True))
        return reports[0]

    loop_with(squares, count=4)(model, watching, None)
    assert next(taken) == 5 and not reports[0].reports[-1].passed
