"""A language model's log-probs: the figures, and the layers that move them most."""

import math
from collections.abc import Callable

from ..wording import counted, in_a_column, module_name, number, one_line
from .run import Row, Run

_IN_A_SUMMARY, _ON_A_PAGE = 5, 20  # layers


def log_prob_lines(run: Run) -> list[str]:
    row = run.row
    if not row["tokens_compared"]:
        return []

    def line(words: str, *columns: str, shown: Callable[[float], str] = number) -> str:
        alone = [row[f"round_off_{column}"] for column in columns]
        beside = "" if None in alone else f" (round-off alone: {' and '.join(map(shown, alone))})"
        return words.format(*(shown(row[column]) for column in columns)) + beside

    positions = counted(row["tokens_compared"], "position")
    return [
        line("KL divergence: mean {}, largest {}", "mean_kl", "max_kl"),
        line("largest gap in the chosen token's log-prob: {}", "max_log_prob_gap"),
        line(f"the top token agrees at {{}} of {positions}", "top_token_agreement", shown=_percent),
    ]


def effect_lines(run: Run) -> list[str]:
    return [
        f"{_percent(row['share'])} {_name(row)}; kept wide down to here, the mean KL is about "
        f"{number(row['kl_if_kept_wide'])}"
        for row in _largest(run, _IN_A_SUMMARY)
    ]


def effect_rows(run: Run) -> list[list[str]]:
    return [
        [
            _name(row),
            row["module_type"] or "",
            in_a_column(row["error"]),
            f"{row['share']:.1%}",
            in_a_column(row["kl_if_kept_wide"]),
        ]
        for row in _largest(run, _ON_A_PAGE)
    ]


def _largest(run: Run, count: int) -> list[Row]:
    return [row for row in run.effect_table.slice(0, count).to_pylist() if row["share"] >= 0.001]


def _name(row: Row) -> str:
    return one_line(module_name(row["module"]))


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(share * 1000) / 10:g}%"
