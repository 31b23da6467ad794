"""The evidence behind real decisions, stored so that the judge can take them again without torch.

To add to it, run a script or a module that makes comparisons:

    python tests/judge/stored_evidence.py NAME benchmarks/operators.py float32
    python tests/judge/stored_evidence.py NAME parity_runner model=resnet18 dtype=bfloat16
"""

import dataclasses
import functools
import json
import lzma
import math
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

from parity_runner.judge.evidence import Finding, Observation
from parity_runner.judge.policy import Rule, assess
from parity_runner.worker.protocol.codec import decoded, encoded

FOLDER = Path(__file__).with_name("evidence")
PASSES = ("identical", "round_off")


class Decision(NamedTuple):
    source: str
    seen: Observation  # with the results of all its experiments
    rule: Rule
    pairs: list
    expected: list  # see `gist`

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


def decision_from(line):
    source, seen, rule, pairs, expected = json.loads(line)
    return Decision(source, decoded(Observation, seen), Rule(*rule), list(map(tuple, pairs)), expected)


@functools.cache
def decisions_in(name):
    with lzma.open(FOLDER / f"{name}.jsonl.xz", "rt") as file:
        return [decision_from(line) for line in file]


def names():
    return sorted(path.name.partition(".")[0] for path in FOLDER.glob("*.jsonl.xz"))


def line_of(source, seen, rule, pairs):
    """Four digits keep the files small. The answer is the judge's for those very numbers."""
    parts = json.loads(encoded([source, seen, rule, pairs]), parse_float=_short)
    answer = decision_from(json.dumps([*parts, None])).taken_again()
    return json.dumps([*parts, answer], separators=(",", ":")) + "\n"


def _short(text):
    value = float(text)
    return value if math.frexp(value)[0] == 0.5 else float(f"{value:.4g}")  # powers of two must stay exact


def collect(name, program, *arguments):
    """Keeps the decisions that took an experiment or did not pass."""
    from parity_runner.comparison import inquiry

    lines = {}

    def noting(seen, rule, pairs):
        answer = assess(seen, rule, pairs)
        if isinstance(answer, Finding) and (seen.experiments or answer.verdict not in PASSES):
            lines[line_of(" ".join(sys.argv[1:]), seen, rule, pairs)] = None
        return answer

    inquiry.assess, sys.argv = noting, [program, *arguments]
    sys.path.insert(0, str(Path(program).parent))
    try:
        (runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")
    finally:
        with lzma.open(FOLDER / f"{name}.jsonl.xz", "at") as file:
            file.writelines(lines)


if __name__ == "__main__":
    collect(*sys.argv[1:])
