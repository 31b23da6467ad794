"""The evidence behind real decisions, stored so that the judge can take them again without torch.

Each decision has the label of its run, which comes from how the run was built and never from the judge.
To add to them, run a script or a module whose comparisons all have one label:

    python tests/judge/stored_evidence.py NAME healthy benchmarks/operators.py float32
    python tests/judge/stored_evidence.py NAME healthy parity_runner model=resnet18 dtype=bfloat16

`collect_evidence.py` collects the catalogue and the corpus, whose runs differ in their labels.
`add_decisions` takes evidence that was gathered in any other way.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import json
import lzma
import math
import runpy
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from parity_runner.judge.evidence import Finding, Observation
from parity_runner.judge.policy import Rule, assess
from parity_runner.verdicts import PASSES
from parity_runner.worker.protocol.codec import decoded, encoded

FOLDER = Path(__file__).with_name("evidence")


class Label(enum.StrEnum):
    HEALTHY = "healthy"
    PLANTED = "planted"  # a fault of either kind below, or of neither
    WRONG_VALUE = "planted_wrong_value"  # it would be wrong in exact arithmetic too
    LOST_DIGITS = "planted_lost_digits"  # the formula is right, and is computed with too few digits


class Decision(NamedTuple):
    source: str  # names the run
    label: Label
    seen: Observation  # with the results of all its experiments
    rule: Rule
    pairs: list
    expected: list | None = None  # see `gist`

    @classmethod
    def parsed(cls, source, label, seen, rule, pairs, expected=None):
        pairs = list(map(tuple, pairs))
        return cls(source, Label(label), decoded(Observation, seen), Rule(*rule), pairs, expected)

    @property
    def subject(self):
        return self.seen.key

    def taken_again(self):
        """The judge gets each stored result only when it asks. If one is lacking, that is the answer."""
        seen = dataclasses.replace(self.seen, experiments={})
        while not isinstance(answer := assess(seen, self.rule, self.pairs), Finding):
            stored = self.seen.experiments.get(answer.name, [])
            if seen.tries(answer) == len(stored):
                return ["asks for", answer.name]
            seen.experiments[answer.name] = stored[: seen.tries(answer) + 1]
        return gist(answer)


def gist(finding):
    return [finding.verdict, finding.cause, finding.allowance and float(f"{finding.allowance:.3g}")]


def line_of(kind, *fields):
    """Four digits keep the files small. Evidence so near a limit that it needs more keeps them all."""
    text = encoded(fields)
    whole, short = json.loads(text), json.loads(text, parse_float=_short)
    answer, shorts_answer = (kind.parsed(*each).taken_again() for each in (whole, short))
    parts = [*short, shorts_answer] if shorts_answer[:2] == answer[:2] else [*whole, answer]
    return json.dumps(parts, separators=(",", ":")) + "\n"


def _short(text):
    value = float(text)
    return value if math.frexp(value)[0] == 0.5 else float(f"{value:.4g}")  # powers of two must stay exact


def lines_in(path):
    if not path.exists():
        return []
    with lzma.open(path, "rt") as file:
        return list(file)


def add_lines(path, lines, is_outdated=None):
    kept = [line for line in lines_in(path) if not (is_outdated and is_outdated(json.loads(line)[0]))]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(lzma.compress("".join(dict.fromkeys([*kept, *lines])).encode()))


def path_of(name):
    return FOLDER / f"{name}.jsonl.xz"


def names():
    return sorted(path.name.partition(".")[0] for path in FOLDER.glob("*.jsonl.xz"))


@functools.cache
def decisions_in(name):
    return [Decision.parsed(*json.loads(line)) for line in lines_in(path_of(name))]


def add_decisions(name, evidence, is_outdated=None):
    """Adds each (source, label, Observation, Rule, pairs) to the file `name`, with the judge's answer.

    `is_outdated` says of a source whether the decisions that it has there so far are to go.
    """
    added = [line_of(Decision, *each) for each in evidence]
    for source, *_, answer in map(json.loads, added):
        if answer[0] == "asks for":
            raise ValueError(f"A decision of {source} lacks a result of the experiment `{answer[1]}`.")
    add_lines(path_of(name), added, is_outdated)
    decisions_in.cache_clear()


class Noted(NamedTuple):
    seen: Observation
    rule: Rule
    pairs: list
    finding: Finding

    @property
    def is_telling(self):
        return bool(self.seen.experiments) or self.finding.verdict not in PASSES


@contextlib.contextmanager
def noting_decisions():
    """Yields a list, which gathers those that are taken in this process."""
    from parity_runner.comparison import inquiry

    noted = []

    def noting(seen, rule, pairs):
        answer = assess(seen, rule, pairs)
        if isinstance(answer, Finding):
            noted.append(Noted(copy.deepcopy(seen), rule, pairs, answer))
        return answer

    with mock.patch.object(inquiry, "assess", noting):
        yield noted


def evidence_of(source, label, noted):
    """Keeps the decisions that took an experiment or did not pass.

    If there are none, the nearest to its limit stands for the run, so that a missed fault leaves a trace.
    """

    def share_of_limit(each):
        return (each.finding.error or 0) / (each.finding.allowance or 1)

    kept = [each for each in noted if each.is_telling] or sorted(noted, key=share_of_limit)[-1:]
    return [(source, label, each.seen, each.rule, each.pairs) for each in kept]


def collect(name, label, program, *arguments):
    label, sys.argv = Label(label), [program, *arguments]
    source = " ".join([Path(program).name, *arguments])
    sys.path.insert(0, str(Path(program).parent))
    with noting_decisions() as noted:
        try:
            (runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")
        finally:
            add_decisions(name, evidence_of(source, label, noted))


if __name__ == "__main__":
    collect(*sys.argv[1:])
