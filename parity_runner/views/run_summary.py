"""What a summary says about one run, before any markup."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ..verdicts import FAULTS
from ..wording import counted, first_few, in_a_column, module_name, number, one_line, printable, source_line
from .log_probs import effect_lines, log_prob_lines
from .run import Row, Run
from .sides import version_differences

REPRODUCER = "reproducer: "  # how its line starts
_HARDLY = 100  # a fault "hardly shows" end to end if the difference there is this many times smaller


class SummaryLine(NamedTuple):
    label: str
    lines: list[str]


class Limits(NamedTuple):
    """How much of each list is shown. None shows all."""

    culprits: int | None = None
    modules: int | None = None
    items: int | None = None
    error_lines: int | None = None
    characters: int | None = None


ONE_SCREEN = Limits(culprits=3, modules=3, items=3, error_lines=6, characters=240)
ONE_PAGE = Limits(culprits=20, modules=4, items=20, error_lines=60, characters=2000)


def summary_lines(run: Run, limits: Limits, path_of: Callable[[str], str] = str) -> list[SummaryLine]:
    """`path_of` gives the path to show for a reproducer, which the tables name within the job's folder."""
    found = [*_culprits(run, limits, path_of), SummaryLine("Error", _error_lines(run, limits))]
    if run.row["ops_on_cpu"]:
        found.append(
            SummaryLine("On the CPU", [one_line(", ".join(run.row["ops_on_cpu"]), limits.characters)])
        )
    found += [
        SummaryLine("End to end", _end_to_end(run)),
        SummaryLine("Log-probs", log_prob_lines(run)),
        SummaryLine("Effects", effect_lines(run)),
        SummaryLine("Compared", _coverage(run.row)),
    ]
    lists = {"Notes": run.row["notes"]}
    if versions := version_differences(run):
        found.append(SummaryLine("Versions", [one_line("; ".join(versions), limits.characters)]))
        lists["Candidate warned"] = run.row["candidate_warnings"]
        lists["Reference warned"] = run.row["reference_warnings"]
    for label, items in lists.items():
        lines = [one_line(item, limits.characters) for item in items or ()]
        is_cut = limits.items and len(lines) > limits.items + 1  # "and 1 more" would take a line too
        found.append(SummaryLine(label, first_few(lines, limits.items) if is_cut else lines))
    return [fact for fact in found if fact.lines]


def aligned(found: list[SummaryLine]) -> list[tuple[str, str]]:
    """For a fixed-width font: each line, after its label or as much blank space."""
    width = max((len(fact.label) for fact in found), default=0) + 2
    return [
        (("" if position else fact.label).ljust(width), line)
        for fact in found
        for position, line in enumerate(fact.lines)
    ]


def long_summary(run: Run) -> str:
    """Plain text for a file, which has more room than a screen."""
    lines = [label + text for label, text in aligned(summary_lines(run, ONE_PAGE))]
    return "\n".join([f"{run.verdict}: {printable(run.summary)}", "", *lines]).rstrip()


def _error_lines(run: Run, limits: Limits) -> list[str]:
    """The error's text, unless the summary quotes it all. A long one keeps its first line and its end."""
    error = printable(run.row["error"] or "").strip("\n")
    if one_line(error) in one_line(run.summary):
        return []
    lines, most = [_cut(line, limits.characters) for line in error.splitlines()], limits.error_lines
    if most is None or len(lines) <= most:
        return lines
    first = next((n for n, line in enumerate(lines) if not line.startswith(" ")), 0)  # after the traceback
    if len(lines) - first < most:
        return ["...", *lines[1 - most :]]
    return [lines[first], "...", *lines[2 - most :]]


def _cut(line: str, limit: int | None) -> str:
    return line if limit is None or len(line) <= 2 * limit else f"{line[:limit]} ... {line[-limit:]}"


def culprit_error(run: Run) -> str:
    """The first culprit's relative error, as text. Empty for a crash or a wrong shape, which have none."""
    error = run.culprits[0]["error"] if run.verdict in FAULTS and run.culprits else None
    return "" if error is None else f"error {in_a_column(error)}"


def culprit_with_error(run: Run) -> str:
    return ", ".join(filter(None, [culprit_place(run), culprit_error(run)]))


def culprit_place(run: Run) -> str:
    if run.row["culprit_module"] is None:
        return ""
    step = f", step {run.row['culprit_step']}" if (run.row["culprit_step"] or 1) > 1 else ""
    return one_line(f"{module_name(run.row['culprit_module'])} {run.row['culprit_phase'] or ''}{step}")


def _culprits(run: Run, limits: Limits, path_of: Callable[[str], str]) -> list[SummaryLine]:
    culprits = run.culprits
    has_no_place = run.verdict == "inconclusive" and run.row["culprit_module"] == ""
    if not culprits and run.row["culprit_module"] is not None and not has_no_place:
        return [
            SummaryLine("Culprit", [", ".join(filter(None, [culprit_place(run), run.row["culprit_op"]]))])
        ]
    shown = culprits[: limits.culprits]
    found = [
        SummaryLine(
            "Culprit" if len(culprits) == 1 else f"Culprit {position}",
            _culprit_lines(culprit, run.summary, limits, path_of),
        )
        for position, culprit in enumerate(shown, 1)
    ]
    if len(shown) < len(culprits):
        found.append(SummaryLine("More", _further_culprits(culprits[len(shown) :], limits.characters)))
    return found


def _further_culprits(culprits: list[Row], characters: int | None) -> list[str]:
    """A line for each way of failing, so that many of one kind hide none of another."""
    names: dict[str, list[str]] = defaultdict(list)
    for culprit in culprits:
        way = (
            "missing" if culprit["cause"] == "unsupported_op" else f"{culprit['verdict']}, {culprit['phase']}"
        )
        names[way].append(culprit["op"] or module_name((culprit["modules"] or [None])[0]))
    lines = [one_line(f"{way}: {', '.join(each)}", characters) for way, each in names.items()]
    return [f"{counted(len(culprits), 'other')} in culprits.parquet", *lines]


def _culprit_lines(culprit: Row, said: str, limits: Limits, path_of: Callable[[str], str]) -> list[str]:
    modules = [module_name(module) for module in culprit["modules"] or [None]]
    place = modules[0] + (f" ({culprit['module_type']})" if culprit["module_type"] else "")
    finding = [culprit["verdict"], (culprit["cause"] or "").replace("_", " ")]
    if culprit["error"] is not None and culprit["allowance"] is not None:
        finding.append(f"error {number(culprit['error'])} where {number(culprit['allowance'])} is allowed")
    details = {
        "op": " ".join(filter(None, [culprit["op"], culprit["arguments"]])),
        "source": source_line(culprit["source"]),
        "pattern": None if (culprit["pattern"] or "") in said else culprit["pattern"],
        "also in": ", ".join(first_few(modules[1:], limits.modules)),
    }
    rank = None if culprit["rank"] is None else f"first on rank {culprit['rank']}"
    lines = [
        ", ".join(filter(None, [place, culprit["phase"], rank])) + ": " + ", ".join(filter(None, finding))
    ]
    lines += [f"{label}: {text}" for label, text in details.items() if text]
    lines = [one_line(line, limits.characters) for line in lines]
    if culprit["reproducer"]:  # never shortened, as it is there to be copied
        lines.append(f"{REPRODUCER}{printable(path_of(culprit['reproducer']))}")
    return lines


def _end_to_end(run: Run) -> list[str]:
    outputs, overall = run.row["output_max_abs_diff"], run.row["max_abs_diff"]
    if overall is None:
        return []
    if fault := _unseen_fault(run):  # tiny figures beside it would read as a pass
        return [
            "the outputs and weights' gradients hardly show this fault",
            f"largest difference in the wrong tensor itself: {number(fault)}",
        ]
    parts = [] if outputs is None else [f"{number(outputs)} in the outputs"]
    relative = run.row["gradient_relative_diff"]
    if relative is not None or overall != outputs:
        parts.append(f"{number(overall)} with the weights' gradients")
    lines = [f"largest absolute difference: {', '.join(parts)}"]
    return (
        lines
        if relative is None
        else [*lines, f"the weights' gradients differ by {number(relative)} of their size"]
    )


def _unseen_fault(run: Run) -> float | None:
    """The size of a fault that the end-to-end figures leave out, as in an input's gradient or a buffer."""
    if run.verdict not in FAULTS:
        return None
    overall, relative = run.row["max_abs_diff"], run.row["gradient_relative_diff"] or 0.0
    sizes = [
        row["max_abs_diff"]
        for row in run.tensors()
        if row["verdict"] in FAULTS
        and not row["exempt"]
        and (row["phase"] != "forward" or row["role"] == "buffer")
        and (row["max_abs_diff"] or 0) > _HARDLY * overall
        and (row["error"] or math.inf) > _HARDLY * relative
    ]
    return max(sizes, default=None)


def _coverage(row: Row) -> list[str]:
    if row["tensors_compared"] is None:
        return []
    first = counted(row["tensors_compared"], "tensor")
    if row["tensors_inconclusive"]:
        first += f", {row['tensors_inconclusive']:,} inconclusive"
    if 0 < (row["smallest_visible_fault"] or 0) < math.inf:
        first += f"; the smallest visible fault is typically {number(row['smallest_visible_fault'])}"
    second = []
    if (row["repeats"] or 0) > 1 and row["distinct_values"]:
        distinct = row["distinct_values"]
        outcome = "the same bits" if distinct == 1 else f"up to {distinct:,} distinct values"
        second.append(f"{row['repeats']:,} repeats gave {outcome}")
    if row["flipped_decisions"]:
        second.append(f"{counted(row['flipped_decisions'], 'decision')} flipped")
    return [first, "; ".join(second)] if second else [first]
