"""What keeps a run from passing though no tensor failed: the results that could not be compared."""

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...worker.protocol.keys import ROOT, CallId
from ..report.names import named_call
from .extras import stand_in
from .replay import Replay

_MOSTLY = 0.5

Gap = tuple[str, str, str]  # its phase, cause and detail


def gaps_in(complete: list[Replay], notes: list[str]) -> list[Judged]:
    """`complete` are the audits of the recordings that ran through, the finest first."""
    unobserved = (
        "forward",
        "unobserved",
        "The model runs, but not under observation, so no result was compared.",
    )
    gaps = _gaps(complete[0], notes) if complete else [unobserved]
    gaps += [
        ("forward", "unobserved", f"The reference raises on the whole program. {audit.failure['error']}")
        for audit in complete
        if audit.failure
    ]
    return [
        stand_in(CallId(ROOT, 0), "gap", cause, phase, Finding("inconclusive", cause, detail))
        for phase, cause, detail in gaps
    ]


def _gaps(audit: Replay, notes: list[str]) -> list[Gap]:
    facts = audit.reply["facts"]
    if not facts.get("has_results"):
        notes.append(
            "This trace has format 1, which lacks arrays and numbers among the outputs, each final `.grad`, "
            "the state that the step leaves, and the repeats' values. None of that was compared."
        )
    gaps = [
        (
            "forward",
            "unread",
            f"The output `{name}` is a {kind}, which cannot be read, so it was not compared.",
        )
        for name, kind in audit.reply["unread"].items()
    ]
    given = [seen for seen in audit.observations if seen.is_given]
    if given and not any(seen.size for seen in given):
        gaps.append(("forward", "empty", "The batch is empty, so no value was compared."))
    if facts.get("lacks_gradient") and audit.examined.facts["job"]["backward"]:
        detail = "The loss has no gradient, so no backward pass was compared. To skip it, set backward=false."
        gaps.append(("backward", "no_gradient", detail))
    return gaps + _shared_nan(audit, notes)


def _shared_nan(audit: Replay, notes: list[str]) -> list[Gap]:
    nan = audit.reply["shared_nan"]
    if nan is None:
        return []
    place = f"the {nan['phase']} pass of {named_call(audit.calls, CallId(*nan['owner']))}"
    start = f"Both sides have NaNs, starting in {'the inputs' if nan['is_given'] else place}."
    notes.insert(0, start)
    return [
        (phase, "shared_nan", f"{start} They fill {nan['shares'][kind]:.0%} of the {kind}.")
        for kind, phase in (("outputs", "forward"), ("gradients", "backward"))
        if nan["shares"][kind] > _MOSTLY
    ][:1]
