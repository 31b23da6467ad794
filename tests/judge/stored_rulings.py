"""The judge's decisions about a whole step, which rest on more than one observation.

Each is the arguments that one of its functions got in a run of the catalogue, and the gist of its answer.
"""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

from stored_evidence import FOLDER, Label, line_of, lines_in

from parity_runner.judge import combine, derivatives, formulas, gaps, updates, wiped_out
from parity_runner.judge.evidence import Finding, Observation
from parity_runner.worker.protocol.codec import decoded
from parity_runner.worker.protocol.measurements import InheritedError, MaskCheck, SharedNan, UpdateRow
from parity_runner.worker.protocol.messages import Pairing

PATH = FOLDER / "rulings" / "catalogue.jsonl.xz"


class Question(NamedTuple):
    function: Callable
    asked_in: str  # a module of parity_runner.comparison
    argument_types: tuple
    gist: Callable  # gives a verdict or None, and what else must not change
    is_telling: Callable = lambda *arguments: True


def _verdict_and_cause(finding):
    return [finding.verdict, finding.cause] if finding else [None, None]


def _yes_or_no(answer):
    return [None, answer]


def _count(items):
    return [None, len(list(items))]


QUESTIONS = {
    each.function.__name__: each
    for each in (
        Question(
            combine.combine,
            "result",
            (list[combine.Judged],),
            _verdict_and_cause,
            lambda judged: any(item.finding.is_blind for item in judged),
        ),
        Question(formulas.is_same, "checks.formulas", (float,), _yes_or_no),
        Question(formulas.trusted, "pairing.calls", (Pairing,), _count),
        Question(
            formulas.behind_the_difference, "pairing.calls", (Pairing, *[list[Observation]] * 2), _count
        ),
        Question(formulas.spoilt_by_anchoring, "pairing.calls", (Pairing, list[Observation]), _count),
        Question(derivatives.assess_masks, "checks.dropouts", (MaskCheck,), _verdict_and_cause),
        Question(gaps.gaps_of_nans, "checks.completeness", (SharedNan, str), _count),
        Question(
            updates.swallowing,
            "checks.updates",
            (list[UpdateRow],),
            lambda blamed: ["precision_loss" if blamed else None, len(blamed)],
        ),
        Question(
            wiped_out.is_wiped_out,
            "checks.wiped_out",
            (Observation, Finding),
            _yes_or_no,
            lambda seen, finding: finding.is_blind,
        ),
        Question(
            wiped_out.assess_effect, "checks.wiped_out", (Observation, Finding, float), _verdict_and_cause
        ),
        Question(wiped_out.suddenly_lost, "checks.wiped_out", (list[InheritedError],), _count),
        Question(wiped_out.assess_inherited, "checks.wiped_out", (InheritedError, float), _verdict_and_cause),
    )
}


class Ruling(NamedTuple):
    source: str
    label: Label
    subject: str  # one of QUESTIONS
    arguments: list
    expected: list | None = None

    @classmethod
    def parsed(cls, source, label, subject, arguments, expected=None):
        typed = zip(QUESTIONS[subject].argument_types, arguments, strict=True)
        return cls(source, Label(label), subject, [decoded(*each) for each in typed], expected)

    def taken_again(self):
        question = QUESTIONS[self.subject]
        return question.gist(question.function(*self.arguments))


@functools.cache
def rulings():
    return [Ruling.parsed(*json.loads(line)) for line in lines_in(PATH)]


@contextlib.contextmanager
def noting_rulings(source, label):
    """Yields a list, which gathers their lines."""
    lines = []

    def noting(subject, *arguments):
        if QUESTIONS[subject].is_telling(*arguments):
            lines.append(line_of(Ruling, source, label, subject, arguments))
        return QUESTIONS[subject].function(*arguments)

    with contextlib.ExitStack() as patches:
        for subject, question in QUESTIONS.items():
            target = f"parity_runner.comparison.{question.asked_in}.{subject}"
            patches.enter_context(mock.patch(target, functools.partial(noting, subject)))
        yield lines
