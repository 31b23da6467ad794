"""Changing one part of the judge, to find a stored decision that depends on it."""

import contextlib
import functools
import itertools
from collections import defaultdict
from types import ModuleType
from unittest import mock

from stored_evidence import decisions_in, names
from stored_rulings import rulings

from parity_runner.worker.protocol import thresholds

# The others take tensors to try, and so have their tests beside those of the code that applies them.
THRESHOLDS = list(
    itertools.takewhile(lambda name: name != "CLOSE_WEIGHTS", filter(str.isupper, vars(thresholds)))
)


def all_decisions():
    """The catalogue's come first, since they are the likeliest to change."""
    in_order = sorted(names(), key=lambda name: name != "catalogue")
    return [*rulings(), *(decision for name in in_order for decision in decisions_in(name))]


def has_changed(decision):
    """In its verdict or cause, or in which experiments it takes to reach them."""
    return decision.taken_again()[:2] != decision.expected[:2]


@contextlib.contextmanager
def _noting_reads():
    read = set()

    class Noting(ModuleType):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    thresholds.__class__ = Noting
    try:
        yield read
    finally:
        thresholds.__class__ = ModuleType


@functools.cache
def _first_pass():
    """Each decision with its answer now, and by threshold the decisions that read it."""
    answered, readers = [], defaultdict(list)
    decisions = all_decisions()
    with _noting_reads() as read:
        for decision in decisions:
            read.clear()
            answered.append((decision, decision.taken_again()))
            for name in read:
                readers[name].append(decision)
    return answered, readers


def answers():
    return _first_pass()[0]


def pins(name, factor):
    """Whether some decision changes with the threshold times `factor`. Only one that reads it can."""
    readers = _first_pass()[1][name]
    with mock.patch.object(thresholds, name, getattr(thresholds, name) * factor):
        return any(map(has_changed, readers))


def decides_something(module, table, row):
    others = [each for each in getattr(module, table) if each is not row]
    likeliest_first = sorted((each for each, _ in answers()), key=lambda each: each.expected[1] != row.cause)
    with mock.patch.object(module, table, others):
        return any(map(has_changed, likeliest_first))
