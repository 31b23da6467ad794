"""Wherever an optimizer keeps its state, making its update again neither changes it nor excuses a fault."""

import contextlib
import functools
import gc
import logging
import random
import weakref
from collections import OrderedDict, deque

import pytest
import torch
from nets import randn, says
from torch import nn

from parity_runner import compare, watch
from parity_runner.worker.training.optimizer_copies import copy_of

COUNTS = {"steps": 0}


class Counter:
    def __init__(self):
        self.steps = 0

    def __call__(self):
        self.steps += 1
        return self.steps


def in_a_cell(optimizer):
    steps = 0

    def count():
        nonlocal steps
        steps += 1
        return steps

    return count


def in_a_deque(optimizer):
    optimizer.history = deque()
    optimizer.note = optimizer.history.append
    return lambda: optimizer.note(1) or len(optimizer.history)


def in_a_tensor(optimizer):
    optimizer.total = torch.zeros(1)
    return lambda: int(optimizer.total.add_(1))


def in_a_module(optimizer):
    norm = nn.BatchNorm1d(1)
    return torch.no_grad()(lambda: int(norm.num_batches_tracked.add_(1)))


def behind_an_object(optimizer):
    counter = Counter()
    counter.through = lambda: optimizer.add()
    optimizer.param_groups[0]["counter"] = counter
    return lambda: optimizer.param_groups[0]["counter"].through()


COUNTERS = {
    "closure": lambda optimizer: lambda: optimizer.add(),
    "default": lambda optimizer: lambda of=optimizer: of.add(),
    "method": lambda optimizer: optimizer.add,
    "partial": lambda optimizer: functools.partial(Counting.add, optimizer),
    "weak": lambda optimizer: lambda of=weakref.ref(optimizer): of().add(),  # noqa: B008
    "builtin": lambda optimizer: random.Random(0).random,
    "object": lambda optimizer: Counter(),
    **{each.__name__: each for each in (in_a_cell, in_a_deque, in_a_tensor, in_a_module, behind_an_object)},
}


class Counting(torch.optim.SGD):
    """Its rate falls with the steps, which `count` counts."""

    def __init__(self, weights, counter="method", slip=1):
        super().__init__(weights, lr=0.1)
        self.steps, self.slip, self.log = 0, slip, logging.getLogger(__name__)
        self.count = COUNTERS[counter](self) if counter else self.count

    def add(self):
        self.steps += 1
        return self.steps

    def count(self):
        COUNTS["steps"] += 1
        return COUNTS["steps"]

    def step(self):
        rate = 0.1 / self.count()
        for weight in self.param_groups[0]["params"]:
            weight.data -= weight.grad * rate * (1 if weight.dtype == torch.float64 else self.slip)


class CountingInItsClass(Counting):
    total = 0

    def count(self):
        CountingInItsClass.total += 1
        return CountingInItsClass.total


def trained(make_optimizer, is_watched):
    COUNTS["steps"] = CountingInItsClass.total = 0
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    optimizer = make_optimizer(model.parameters())
    with watch(model, at_steps=[2]) if is_watched else contextlib.nullcontext() as watched:
        for seed in range(3):
            optimizer.zero_grad()
            model(randn(6, 8, seed=seed)).square().mean().backward()
            optimizer.step()
    return model.weight, watched and watched.reports[0]


def report_of_unchanged_loop(make_optimizer):
    weight, report = trained(make_optimizer, is_watched=True)
    assert torch.equal(weight, trained(make_optimizer, is_watched=False)[0])
    return report


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (0.9, "mismatch")])
@pytest.mark.parametrize("counter", COUNTERS)
def test_a_watched_optimizer_is_copied_with_all_that_it_holds(counter, slip, verdict):
    assert report_of_unchanged_loop(lambda weights: Counting(weights, counter, slip)).verdict == verdict


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (0.9, "mismatch")])
def test_each_trial_of_an_update_starts_from_the_same_count(slip, verdict):
    optimizer = {"_target_": f"{__name__}.Counting", "args": {"counter": "in_a_cell", "slip": slip}}
    assert compare(nn.Linear(8, 4), randn(6, 8), optimizer=optimizer, steps=3).verdict == verdict


@pytest.mark.parametrize("slip", [1, 0.9])
@pytest.mark.parametrize("kind", [Counting, CountingInItsClass])
def test_state_outside_the_optimizer_is_put_back_and_leaves_the_update_unjudged(kind, slip):
    report = report_of_unchanged_loop(lambda weights: kind(weights, None, slip))
    assert report.verdict == "inconclusive" and "keeps state outside itself" in report.runs.summary[0]


def test_momentum_in_an_attribute_is_widened_with_the_weights():
    class Heavy(torch.optim.SGD):
        def __init__(self, weights):
            super().__init__(weights, lr=0.1)
            self.velocities = {each: torch.zeros_like(each) for each in self.param_groups[0]["params"]}

        def step(self):
            for weight, velocity in self.velocities.items():
                weight.data -= 0.1 * velocity.mul_(0.9).add_(weight.grad)

    report = report_of_unchanged_loop(Heavy)
    assert report.verdict == "round_off" and not says(report, "itself computes in")


@pytest.mark.parametrize(("is_used", "verdict"), [(False, "round_off"), (True, "inconclusive")])
def test_what_cannot_be_copied_matters_only_if_a_step_uses_it(is_used, verdict):
    def with_a_generator(weights):
        optimizer, numbers = Counting(weights), (number for number in range(1, 9))
        optimizer.count = lambda: next(numbers) if is_used else optimizer.add()
        return optimizer

    report = report_of_unchanged_loop(with_a_generator)
    assert report.verdict == verdict and ("uses a `generator`" in str(report)) == is_used


def test_what_an_optimizer_knows_by_identity_holds_in_its_copy():
    unset = object()

    class ByIdentity(Counting):
        def __init__(self, weights):
            super().__init__(weights, None)
            weight, bias = self.param_groups[0]["params"]
            self.rates, self.decayed = {id(weight): 2, id(bias): 3}, {id(weight)}
            self.limit, self.use_hooks = unset, True

        def count(self):
            first = id(self.param_groups[0]["params"][0])
            return self.rates.get(first, 1) + (first in self.decayed) + (self.limit is unset) + self.use_hooks

    assert report_of_unchanged_loop(ByIdentity).verdict == "round_off"


def test_no_copy_runs_the_finalizer_of_something_that_the_optimizer_holds():
    closed, held = [], []

    class Handle:
        def __del__(self):
            closed.append(self)

    def with_a_handle(weights):
        optimizer = Counting(weights)
        optimizer.counter = Counter()
        optimizer.counter.handle = Handle()
        held.append(optimizer)
        return optimizer

    assert report_of_unchanged_loop(with_a_handle).verdict == "round_off"
    gc.collect()
    assert not closed


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (0.9, "inconclusive")])
def test_a_suspect_update_that_no_copy_can_make_is_left_open(slip, verdict, monkeypatch):
    monkeypatch.setitem(COUNTERS, "generator", lambda optimizer: (n for n in range(1, 9)).__next__)
    optimizer = {"_target_": f"{__name__}.Counting", "args": {"counter": "generator", "slip": slip}}
    assert compare(nn.Linear(8, 4), randn(6, 8), optimizer=optimizer).verdict == verdict


def test_a_lack_of_memory_is_not_taken_for_something_that_cannot_be_copied():
    class Huge:
        def __deepcopy__(self, memo):
            return torch.empty(2**50)

    optimizer = Counting(nn.Linear(2, 2).parameters())
    optimizer.table = Huge()
    with pytest.raises(RuntimeError, match="allocate"):
        copy_of(optimizer, {})


class Heavy(torch.optim.Optimizer):
    """Momentum, which each subclass keeps in its own way."""

    def __init__(self, weights, slip=1):
        self.weights, self.slip = list(weights), slip
        super().__init__(self.weights, {})
        self.prepare()

    def prepare(self):
        self.table = OrderedDict()

    def momentum_of(self, weight):
        return self.table.setdefault(id(weight), torch.zeros_like(weight))

    def step(self):
        for weight in self.weights:
            rate = 0.1 * getattr(weight, "rate", 1) * (1 if weight.dtype == torch.float64 else self.slip)
            self.move(weight, self.momentum_of(weight).mul_(0.9).add_(weight.grad) * rate)

    def move(self, weight, change):
        weight.data -= change


class OnItsWeights(Heavy):
    def prepare(self):
        for weight in self.weights:
            weight.rate, weight.momentum = 0.5, torch.zeros_like(weight)

    def momentum_of(self, weight):
        return weight.momentum


class ThroughAFlatBuffer(Heavy):
    def prepare(self):
        super().prepare()
        self.flat = torch.cat([weight.detach().flatten() for weight in self.weights])
        torch.nn.utils.vector_to_parameters(self.flat, self.weights)

    def move(self, weight, change):
        start = 0 if weight is self.weights[0] else self.weights[0].numel()
        self.flat[start : start + weight.numel()] -= change.flatten()


class ByAddress(Heavy):
    def momentum_of(self, weight):
        return self.table.setdefault(weight.data_ptr(), torch.zeros_like(weight))


class DeepInItsClass(Heavy):
    slots = {}  # noqa: RUF012

    def prepare(self):
        self.slots.clear()

    def momentum_of(self, weight):
        return self.slots.setdefault(weight.dim(), {"momentum": torch.zeros_like(weight)})["momentum"]


@pytest.mark.parametrize(("slip", "verdict"), [(1, "round_off"), (0.99, "mismatch")])
@pytest.mark.parametrize("kind", [Heavy, OnItsWeights, ThroughAFlatBuffer])
def test_a_copy_keeps_the_weights_attributes_and_shared_memory(kind, slip, verdict):
    assert report_of_unchanged_loop(lambda weights: kind(weights, slip)).verdict == verdict


@pytest.mark.parametrize("slip", [1, 0.99])
@pytest.mark.parametrize("kind", [ByAddress, DeepInItsClass])
def test_an_update_that_a_copy_in_the_same_dtype_does_not_repeat_is_left_open(kind, slip):
    report = report_of_unchanged_loop(lambda weights: kind(weights, slip))
    assert report.verdict == "inconclusive" and "makes another update" in report.runs.summary[0]
