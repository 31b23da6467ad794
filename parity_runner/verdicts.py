"""The verdicts, their order and their exit statuses."""

from collections.abc import Collection, Iterable

# Worst first: where several apply, the earliest wins.
VERDICTS = (
    "crash",
    "mismatch",
    "precision_loss",
    "error",
    "inconclusive",
    "nondeterministic",
    "round_off",
    "identical",
)
FAULTS = ("crash", "mismatch", "precision_loss")
PASSES = ("nondeterministic", "round_off", "identical")
UNDECIDED = ("error", "inconclusive")


def worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=VERDICTS.index)


def exit_status(verdict: str, fail_on: Collection[str]) -> int:
    """0 for a pass, 1 for a finding, 2 for no answer. A job that could not run never passes."""
    if verdict != "error" and verdict not in fail_on:
        return 0
    return 2 if verdict in UNDECIDED else 1
