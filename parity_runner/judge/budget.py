"""The figures of a language model's log-probs, and what a budget on them may excuse."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from ..worker.protocol.tokens import TokenRow
from .combine import Judged
from .formulas import OTHER_FORMULA

BUDGET = "budget"  # the cause, where one decided
_OTHER_VALUES = ("wrong_value", OTHER_FORMULA)


def token_columns(tokens: Sequence[TokenRow]) -> dict[str, float]:
    """The columns of runs.parquet."""
    columns: dict[str, float] = {"tokens_compared": len(tokens)} if tokens else {}
    for prefix in ("", "round_off_") if tokens else ():
        kl, gaps, agrees = (
            [getattr(row, prefix + name) for row in tokens] for name in ("kl", "log_prob_gap", "top_agrees")
        )
        if None not in kl:
            columns[f"{prefix}mean_kl"], columns[f"{prefix}max_kl"] = statistics.fmean(kl), max(kl)
            columns[f"{prefix}max_log_prob_gap"] = max(gaps)
            columns[f"{prefix}top_token_agreement"] = statistics.fmean(agrees)
    return columns


def is_of_digits(item: Judged) -> bool:
    """Whether a tensor has finite values in the right shape, and they are merely off.

    Weights that were rounded into a float tensor look like another formula, so in the forward pass that
    counts too. The log-probs say nothing of a gradient, which must have been found to lose digits.
    """
    finding, seen = item.finding, item.observation
    if seen is None or seen.measured is None or seen.measured.exact or not math.isfinite(finding.error or 0):
        return False
    if finding.verdict == "precision_loss":
        return finding.cause != "overflow"
    is_off = finding.verdict == "mismatch" and finding.cause in _OTHER_VALUES
    is_doubtful = finding.verdict == "inconclusive" and finding.cause == "untried"
    return item.phase == "forward" and item.key.role != "buffer" and (is_off or is_doubtful)


def left_to_the_ranking(item: Judged) -> Judged:
    """Over the budget each layer keeps its verdict, but the one with the largest effect is the culprit."""
    return replace(item, exempt=True, finding=replace(item.finding, cause=BUDGET))


def within_budget(item: Judged) -> Judged:
    return replace(item, finding=replace(item.finding, verdict="round_off", cause=BUDGET))
