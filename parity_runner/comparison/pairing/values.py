"""What pairing by value found, as findings, notes and rows of the table of pairs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.policy import is_exempt
from ...wording import counted, module_name, some_names
from ...worker.protocol.keys import LOSS, ROOT, CallId, Key, is_within, module_of
from ...worker.protocol.ports import Break, PairedByValue, PairRow
from ..examine import Examination
from ..explain.culprits import Culprit
from ..explain.names import named_call, named_tensor
from ..findings import Findings


@dataclass
class ValuePairs:
    reply: PairedByValue
    replay: Examination  # of the values that pair
    is_candidates: bool = False  # the candidate's own model found the pairs, and so its modules name them

    def __post_init__(self) -> None:
        self._tensors = [row for row in self.reply.rows if row.key]
        self._partners: dict[Key, list[str]] = {}
        for row in self.reply.rows:
            key = Key(ROOT, 0, "parameter", row.ours or "") if row.kind == "weight" else row.key
            if key and row.ours and row.theirs:
                self._partners.setdefault(key, []).append(row.theirs)

    @property
    def _other(self) -> str:
        return "reference" if self.is_candidates else "candidate"

    @property
    def has_pairs(self) -> bool:
        """Whether anything shows that the two sides are the same model."""
        return self.reply.has_pairs or self._has_weight_pairs

    @property
    def weights(self) -> list[str]:
        """The names, on either side, of the weights that pair up."""
        paired = (row for row in self.reply.rows if row.kind == "weight" and row.view)
        return [name for row in paired for name in (row.ours, row.theirs) if name]

    @property
    def weight_partners(self) -> dict[str, str]:
        return {r.ours: r.theirs for r in self.reply.rows if r.kind == "weight" and r.ours and r.theirs}

    def table(self) -> list[dict[str, Any]]:
        return pair_rows(self.reply.rows, self.is_candidates)

    def at_the_break(self, judged: Sequence[Judged]) -> Findings:
        """A tensor that is too wrong to pair, or a wrong gradient, lies before the first pair that is off."""
        faults = [item for item in judged if item.is_fault]
        first, lost, call = next(iter(faults), None), self.reply.first_break, self.reply.gradients_part_in
        if first and first.finding.verdict != "mismatch":
            return Findings()
        if first and first.phase == "backward" and call:
            tensor = named_tensor(self.replay.calls, first.key, first.owner, [])
            finding = replace(first.finding, detail=f"The gradients part here, and {tensor} is then off.")
            item = Judged.of_call(call, "call", "gradient", "backward", finding)
        elif lost and self._comes_first(lost, first):
            finding = Finding("mismatch", "unpaired", self._detail_of(lost))
            faults = [each for each in faults if each is first or each.key not in self._partners]
            item = Judged.of_call(lost.charged_to, "call", "unpaired", "forward", finding)
        else:
            return Findings()
        if is_exempt(self.replay.tolerance, item.owner):
            return Findings()
        follows = Finding(
            "inconclusive", "unseen", f"It follows from the fault in `{module_name(item.owner.module)}`."
        )
        revised: dict[Judged, Judged | None] = {each: replace(each, finding=follows) for each in faults}
        return Findings([item], revised=revised, culprits={item: self.culprit_of(item)}, goes_first=True)

    def _detail_of(self, lost: Break) -> str:
        if lost.right_call:
            layer = named_call(self.replay.calls, lost.right_call)
            array = f"the {self._other}'s `{lost.given}`"
            return f"{layer} gives the {self._other}'s result from {array}, not from its own input."
        keys = [row.key for row in self._tensors if row.key]
        tensor = named_tensor(self.replay.calls, lost.key, lost.charged_to, keys)
        return f"Nothing in the {self._other} comes near {tensor}, and what follows from it is off."

    def _comes_first(self, lost: Break, first: Judged | None) -> bool:
        if first is None:  # all that follows it may be too wrong to pair, the output too
            return lost.is_no_end and bool(self.reply.needed)
        keys = [row.key for row in self._tensors]
        from_there = keys[keys.index(lost.before) :] if lost.before in keys else [lost.before]
        return first.key in from_there and (lost.charged_to != first.owner or lost.right_call is not None)

    def culprit_of(self, item: Judged) -> Culprit:
        call = self.replay.call(item.owner)
        return Culprit.of(item, call.kind, call.own_source)

    def about(self, culprit: Judged) -> str:
        """The other side's name for the culprit's tensor, and how the culprit's own weights lie there."""
        names = self._partners.get(culprit.key.differentiated)
        if self.is_candidates and any(r.key == culprit.key and r.kind == "output" for r in self._tensors):
            names = None  # the reference has taken the candidate's names for its outputs
        sentences = [f"In the {self._other}, that is {some_names(names)}."] if names else []
        moved = [
            f"`{row.ours}` is the {self._other}'s `{row.theirs}`, {row.view}"
            if row.theirs
            else f"`{row.ours}` has the values of none of the {self._other}'s weights"
            for row in self.reply.rows
            if row.kind == "weight" and row.ours and module_of(row.ours) == culprit.owner.module
            if row.view != "same" and self._has_weight_pairs
        ]
        return " ".join([*sentences, *(f"{each}." for each in moved[:1])])

    @property
    def _has_weight_pairs(self) -> bool:
        return any(row.kind == "weight" and row.view for row in self.reply.rows)

    def report(self) -> Findings:
        """A row for each module, and a note on how coarse the answer is."""
        outputs = [row for row in self._tensors if row.key and row.key.role == "output"]
        findings: dict[str, Finding] = {}
        for row in outputs:
            assert row.key
            if row.key.module not in (ROOT, LOSS) and row.charged_to:
                findings.setdefault(row.key.module, _of_module(row, row.key.call, row.charged_to))
        rows = [Judged.of_call(CallId(m, 0), "call", "", "forward", each) for m, each in findings.items()]
        return Findings(rows, lead_note=" ".join(self._on_coverage(findings)))

    def _on_coverage(self, findings: Mapping[str, Finding]) -> Iterator[str]:
        paired = {row.key for row in self._tensors if row.theirs}
        count = len({row.key for row in self._tensors})
        alone = sum(not finding.is_blind for finding in findings.values())
        side = "candidate" if self.is_candidates else "reference"
        layers = f", and {alone:,} of its {counted(len(findings), 'layer')} could be judged alone"
        tensors = f"{len(paired):,} of the {side}'s {counted(count, 'tensor')}"
        yield f"By value, {tensors} pair up{layers if findings else ''}."
        held: dict[CallId, set[str]] = {}
        for row in self._tensors:
            if row.key and row.charged_to and row.key.role == "output" and row.key.call != row.charged_to:
                held.setdefault(row.charged_to, set()).add(row.key.module)
        widest = max(held, key=lambda call: len(held[call]), default=None)
        if widest and len(held[widest]) > 1:
            layers = counted(len(held[widest]), "layer")
            yield f"At worst, a fault is placed in `{module_name(widest.module)}`, among {layers}."


def _of_module(row: PairRow, call: CallId, charged_to: CallId) -> Finding:
    """A finding that only records the pairing, and never changes the verdict."""
    if row.theirs and is_within(charged_to.module, call.module):
        return Finding("identical", None, f"Its output pairs up with `{row.theirs}`.")
    reason = "Its input pairs with nothing" if row.theirs else "Its output pairs with nothing"
    return Finding(
        "inconclusive",
        "unseen",
        f"{reason}, so it was compared as part of `{module_name(charged_to.module)}`.",
    )


def pair_rows(rows: Sequence[PairRow], are_candidates: bool) -> list[dict[str, Any]]:
    """Rows of pairs.parquet. `are_candidates` if the candidate's model found them, and not the reference."""
    sides = ("candidate", "reference") if are_candidates else ("reference", "candidate")
    return [
        {
            "kind": row.kind,
            **dict(zip(sides, (row.ours, row.theirs), strict=True)),
            "view": _TURNED.get(row.view or "", row.view) if are_candidates else row.view,
            "distance": row.distance,
        }
        for row in rows
    ]


# The table says how the candidate's values lie, compared with the reference's.
_TURNED = {"part": "slice", "slice": "part", "padded": "part"}
