"""Collects the evidence of runs that differ in their labels. A run's new evidence replaces its old.

python tests/judge/collect_evidence.py catalogue               # all of it
python tests/judge/collect_evidence.py catalogue "*sequence*"  # the programs with such names
python tests/judge/collect_evidence.py corpus float32 decoder/llama timm
"""

import sys
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from unittest import mock

from stored_evidence import Label, add_decisions, add_lines, evidence_of, noting_decisions

MOST_ALIKE = 2  # decisions of one run of the corpus, whose layers repeat


def collect_catalogue(*patterns):
    import stored_rulings
    from catalogue import PROGRAMS

    chosen = [name for name in PROGRAMS if any(fnmatchcase(name, each) for each in patterns or ["*"])]
    evidence, rulings = [], []
    for name in chosen:
        program = PROGRAMS[name]
        with noting_decisions() as noted, stored_rulings.noting_rulings(name, program.label) as lines:
            report = program.run()
        print(f"{name}: {program.label}, {report.verdict}, {report.runs.cause[0]}", flush=True)
        if report.verdict in ("crash", "error"):
            raise RuntimeError(repr(report))
        evidence += evidence_of(name, program.label, noted)
        rulings += lines

    def is_outdated(source):
        return source in chosen or source not in PROGRAMS

    add_decisions("catalogue", evidence, is_outdated)
    add_lines(stored_rulings.PATH, rulings, is_outdated)


def without_repeats(noted):
    counts = Counter()
    for each in noted:
        tries = tuple((name, len(results)) for name, results in each.seen.experiments.items())
        kind = (each.finding.verdict, each.finding.cause, each.seen.key.role, tries)
        counts[kind] += 1
        if counts[kind] <= MOST_ALIKE or not each.is_telling:
            yield each


def evidence_of_corpus_model(name, build, precision):
    """The benchmark runs a model as it is, and then with a fault, or with another if that changes nothing."""
    import real_models

    runs, compare = [], real_models.compare

    def noting_compare(*arguments, **keys):
        with noting_decisions() as noted:
            report = compare(*arguments, **keys)
        runs.append(noted)
        return report

    with mock.patch.object(real_models, "compare", noting_compare):
        fault = real_models.run(build, name, precision).get("fault")
    evidence = evidence_of(f"{name} {precision}", Label.HEALTHY, list(without_repeats(runs[0])))
    if fault:
        source = f"{name} {precision}, {fault['kind']} {fault['place']} of {fault['module']}"
        label = Label.LOST_DIGITS if fault["kind"] == "narrowed" else Label.WRONG_VALUE
        at_fault = [each for each in runs[-1] if each.seen.owner.module == fault["module"]]
        evidence += evidence_of(source, label, list(without_repeats(at_fault)))
    return evidence


def collect_corpus(precision, *parts_or_models):
    sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
    from corpus_models import PARTS, builders

    for part in PARTS:
        for name, build in builders(part).items():
            if {part, name} & set(parts_or_models):
                evidence, run = evidence_of_corpus_model(name, build, precision), f"{name} {precision}"
                add_decisions("corpus", evidence, lambda source, run=run: source.partition(",")[0] == run)
                print(f"{run}: {len(evidence)} decisions", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"catalogue": collect_catalogue, "corpus": collect_corpus}[sys.argv[1]](*sys.argv[2:])
