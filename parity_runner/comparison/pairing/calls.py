"""Pairing the calls of two sides whose insides differ, and saying which paired."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.formulas import (
    behind_the_difference,
    doubted,
    first_other_shape,
    has_faded,
    spoilt_by_anchoring,
    trusted,
)
from ...wording import counted, some_names
from ...worker.protocol.keys import LOSS, ROOT, CallId, is_inside, module_of
from ...worker.protocol.measurements import Counterpart
from ...worker.protocol.messages import Align, Pairing, PairUp, Recorded
from ..examine import Examination
from ..findings import Findings


@dataclass
class PairedUp:
    """The pairing of two recordings' tensors. The constructor has the reference record its own step."""

    direct: Examination  # the reference's replay of the candidate's recording as it is
    theirs: str  # the folder to pair with: that recording, or one of the candidate's model in float64
    keeps_weights: bool = False  # the reference also stores its weights, to be paired by value

    def __post_init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="pairing-", dir=self.direct.scratch))
        self._request = PairUp(
            self.direct.recording,
            self.theirs,
            self.direct.candidate.job.micro_batches,
            own=str(self._folder / "own"),
            draws=str(self._folder / "draws"),
            weights=str(self._folder / "weights") if self.keeps_weights else None,
        )
        self.own, self.weights = self._request.own, self._request.weights
        self.reply: Pairing = self.direct.reference.ask(self._request)
        self._trusted = trusted(self.reply)

    @property
    def draws(self) -> str | None:
        """A recording of the candidate's draws that pair up, under the reference's names for them."""
        return self._request.draws if self.reply.has_draws else None

    @property
    def is_one_to_one(self) -> bool:
        """Whether all the tensors that both sides have can be compared as they are."""
        plain = [each for each in self._trusted if each.fits and each.parts == [each.key]]
        return not self.reply.unfit and len(plain) == len(self.reply.counterparts)

    def replayed(self, replay_of: Callable[[Recorded], Examination], as_units: bool) -> Examination:
        """Replay the other side's step, anchored at the tensors that mean the same on both sides.

        With `as_units`, a call with no paired tensor inside is judged as one program, since its round-off
        adds up.
        """

        numbers = itertools.count()

        def anchored_at(counterparts: list[Counterpart]) -> Examination:
            into = self.direct.recording._replace(folder=str(self._folder / f"aligned-{next(numbers)}"))
            opaque = self._paired_only_whole() if as_units else []
            self.direct.reference.ask(
                Align(self._request, [*counterparts, *self.reply.draws], opaque, into.folder)
            )
            return replay_of(into)

        cautious, in_doubt = anchored_at(self._trusted), doubted(self.reply)
        bold = anchored_at([*self._trusted, *in_doubt]) if in_doubt and not cautious.failure else None
        found = (
            behind_the_difference(self.reply, cautious.observations, bold.observations)
            if bold and not bold.failure
            else []
        )
        # Test the earliest doubted tensor alone: later anchors, or a ReLU, may hide that it means something
        # else.
        first = [each for each in found if each.position == min(e.position for e in found)]
        if self._are_other_layers(first) or (
            first != found
            and spoilt_by_anchoring(self.reply, anchored_at([*self._trusted, *first]).observations)
        ):
            found = []
        found += first_other_shape(self.reply, cautious.observations)
        self._trusted += found
        return anchored_at(self._trusted) if found else cautious

    def _are_other_layers(self, names_of_a_tensor: list[Counterpart]) -> bool:
        """Whether two modules share only their name: one has weights, as when a Sequential is renumbered."""
        reference = self.direct.reference
        sides = (
            self.direct.candidate.description.state,
            map(reference.partners.name_of, reference.description.state),
        )
        theirs, ours = ({module_of(name) for name in side} for side in sides)
        return any(
            e.key.role == "output" and e.key.module in theirs ^ ours and has_faded(e, self.reply)
            for e in names_of_a_tensor
        )

    def _outputs(self) -> dict[str, list[Counterpart]]:
        """The outputs that pair up, by module."""
        outputs = defaultdict(list)
        for each in self._trusted:
            if each.key.role == "output" and each.fits and each.key.module not in (ROOT, LOSS):
                outputs[each.key.module].append(each)
        return outputs

    def _unpaired(self) -> dict[str, str]:
        """For each module that does not pair up, the reason."""
        paired, units = self._outputs(), self.direct.header.units
        theirs = dict.fromkeys(call.module for call in self.direct.calls)
        ours = dict.fromkeys(record.call.module for record in self.reply.calls)
        other_values = {
            each.key.module for each in self.reply.counterparts if each.fits and each.key.role == "output"
        }
        reasons = {}
        for module in {**theirs, **ours}:
            if module in (ROOT, LOSS, *paired) or any(is_inside(module, unit) for unit in units):
                continue
            if module not in theirs or module not in ours:
                reasons[module] = f"Only the {'candidate' if module in theirs else 'reference'} calls it"
            elif module in other_values:
                reasons[module] = "Its values differ, and the results do not show it"
            else:
                reasons[module] = "Its outputs have other shapes or dtypes on the other side"
        return reasons

    def _paired_only_whole(self) -> list[str]:
        """The modules that pair up themselves, though none of the modules that they call does."""
        paired = [ROOT, *self._outputs()]
        callers = {each.parent.module for each in self.direct.calls.values() if each.parent}
        return [m for m in paired if m in callers and not any(is_inside(inner, m) for inner in paired)]

    def report(self) -> Findings:
        """A row for each module, and a note unless all of them pair up as they are."""
        paired, unpaired = self._outputs(), self._unpaired()
        joined = [module for module, outputs in paired.items() if outputs[0].dimension is not None]
        findings = {module: _of_paired(outputs) for module, outputs in paired.items()} | {
            module: Finding("inconclusive", "unseen", f"{reason}, so it was compared as part of its caller.")
            for module, reason in unpaired.items()
        }
        rows = [
            Judged.of_call(CallId(module, 0), "call", "", "forward", each)
            for module, each in findings.items()
        ]
        note = f"Modules that pair up: {len(paired):,} of {len(findings):,}"
        note += f", {len(joined):,} of them once their calls are joined" if joined else ""
        note += (
            f". These were compared as part of their callers: {some_names(list(unpaired))}."
            if unpaired
            else "."
        )
        return Findings(rows, [note] if joined or unpaired else [])


def _of_paired(outputs: list[Counterpart]) -> Finding:
    """A finding that only records the pairing. It is `identical`, so it never changes the verdict."""
    first = outputs[0]
    if first.dimension is None:
        return Finding("identical", None, "Its calls pair up.")
    ours, theirs = {each.key.call for each in outputs}, {part.call for each in outputs for part in each.parts}
    detail = (
        f"The candidate's {counted(len(theirs), 'call')} and the reference's {len(ours):,} pair up, "
        f"joined along dimension {first.dimension}."
    )
    return Finding("identical", None, detail)
