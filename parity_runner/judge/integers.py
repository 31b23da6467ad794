"""Integers have no round-off, so they may differ only where round-off flipped the decision that made them."""

from .evidence import Finding, Observation, Request

# A few samples of jitter miss the far end of the range that an element can take, as among many near equals.
_MAY_BE_MISSED = 0.25
_FEW_FLIPS = 0.05  # of the elements: float32 flips no more


def assess_integers(seen: Observation, allows_flips: bool) -> Finding | Request:
    if seen.statistics["identical"]:
        return Finding("identical", error=0.0)
    if seen.key.role == "text":
        return Finding(
            "inconclusive", "unread", "It is text, and differs. Whether round-off did that is unknown."
        )
    differing = seen.statistics["differing"]
    detail = f"{differing:,} of its integer values differ."
    if seen.decisions_shared or not allows_flips:
        return Finding("mismatch", "wrong_value", detail)
    if not seen.tries("near_ties"):
        return Request("near_ties")
    if not seen.results("near_ties"):
        if seen.precision.is_narrow or differing <= _FEW_FLIPS * seen.size:
            return Finding(
                "inconclusive", "untried", f"{detail} Whether round-off flipped them was not tried."
            )
        return Finding("mismatch", "wrong_value", detail)
    unexplained = seen.results("near_ties")[0]["unexplained"]
    if unexplained <= _MAY_BE_MISSED * differing:
        return Finding("round_off", "flipped_decision", f"{detail} Round-off can flip them.")
    return Finding("mismatch", "wrong_value", f"{detail} Round-off cannot flip {unexplained:,} of them.")
