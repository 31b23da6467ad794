"""The listener that finds each of the reference's tensors on the ranks, and goes on from their values."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Collection, Mapping, Sequence

import torch

from ..base.recording import Recording, Writer
from ..base.tensors import is_complex, is_strided, overwrite
from ..observe.calls import Call
from ..observe.gradients import Share, Site
from ..observe.observer import Listener
from ..pairing.flow import Flow
from ..passes.replayer import recorded_epsilon_dtype
from ..protocol.keys import LOSS, PART, ROOT, CallId, Key, module_name
from .layout import Fit, Layout, PieceId, comparable, fit_of
from .recordings import CallsInParts, RankRecordings
from .rows import Row
from .search import LayoutSearch
from .symptoms import symptom_of

_MOST_SYMPTOMS = 200  # behind a fault all tensors are off, and only the first ones need words


class Matcher(Listener):
    """Anchoring keeps each tensor as near to its pieces as one layer's round-off, so that layouts stand out.

    It leaves a tensor alone that has no layout nearby, since that may rightly mean something else there.
    """

    wants_inner_gradients = False

    def __init__(
        self,
        ranks: RankRecordings,
        calls: Recording,
        tolerance: float,
        excused: Collection[str],
        trusted: Mapping[Key, Row] | None,
        writer: Writer | None,
    ) -> None:
        """`trusted` are the rows that were near in float64. Just those are then taken, however far off."""
        self.ranks, self._calls, self._excused = ranks, calls, excused
        self.trusted, self.writer = trusted, writer
        ranks.own_calls = CallsInParts()
        self.search, self.flow = LayoutSearch(tolerance), Flow()
        self.rows: list[Row] = []
        self.arrivals: dict[str, list[tuple[float, dict[Key, CallId]]]] = {}  # of each weight's gradient
        self.undecided: set[CallId] = set()  # the calls with a decision that the ranks' is not known for
        self.adrift: set[CallId] = set()  # the calls with an input or output that has no layout
        self.has_draws = False  # whose layout is a guess
        self.aliases: dict[Key, list[Key]] = defaultdict(list)  # the other keys of a row's gradient
        self._tried: set[Key] = set()
        self._taken: set[Key] = set()

    def watches(self, call: CallId) -> bool:
        return call in self._calls.calls

    def started(self, call: Call) -> None:
        self.flow.callers[call.id] = call.parent.id if call.parent else None
        self.ranks.own_calls.add(call.id, self.flow.callers[call.id])

    def epsilon_dtype(self, call: Call) -> str | None:
        return recorded_epsilon_dtype(self._calls, call)

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        if key.role == "buffer":
            return
        self.flow.cross(key, tensor, owner.id, seen_as)
        if key.role == "input" and key.module in (ROOT, PART):  # the batch, of which a rank takes any share
            self._keep(key, tensor)
        elif key.module == PART:
            self._anchor_result(key, tensor, owner.id)
        elif not self._passes_on(key, seen_as) and not isinstance(tensor, torch.nn.Parameter):
            self._anchor(key, tensor, owner.id, self.flow.numbers.get(key))
        if key not in self._taken:
            self.adrift.add(call.id)

    def _passes_on(self, key: Key, seen_as: Key | None) -> bool:
        """Whether the ranks, too, only hand on a tensor that has been looked for."""
        memory = self.ranks.memory_of(key)
        if seen_as is None or (
            memory and not (seen_as in self._tried and memory <= self.ranks.memory_of(seen_as))
        ):
            return False
        if seen_as in self._taken:
            self._alias(key, seen_as, requires_grad=False)
        return True

    def _anchor(self, key: Key, tensor: torch.Tensor, owner: CallId, node: int | None) -> bool:
        whole = self.find(key, tensor, owner, node)
        if whole is not None:
            self._keep(key, whole)
            if is_strided(tensor):
                overwrite(tensor, whole)
        return whole is not None

    def _anchor_result(self, key: Key, tensor: torch.Tensor, owner: CallId) -> None:
        """The loop's loss is given, so no gradient would show a wrong output. It is always judged."""
        whole = self.find(key, tensor, owner, self.flow.numbers.get(key), however_far=True)
        if whole is not None:
            self._keep(key, whole)

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        if seen_as in self._taken:
            self._alias(key, seen_as)
        elif isinstance(tensor, torch.nn.Parameter):
            pass
        elif seen_as or not self._anchor(key, tensor, owner.id, None):
            self.undecided.add(owner.id)

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> torch.Tensor | None:
        whole = self.find(key, indices, owner.id, None)
        if whole is None:
            self.undecided.add(owner.id)
            return None
        self._keep(key, whole)
        return whole.to(indices.device)

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        """Values cannot show a draw's layout. It is taken to be copied, or split in the ranks' order."""
        pieces = list(self.ranks.pieces(key, next(iter(self.ranks.choices_for(key)), ())).values())
        are_copies = all(piece.shape == tensor.shape and torch.equal(piece, pieces[0]) for piece in pieces)
        self.has_draws |= not (pieces and are_copies)
        if not pieces or any(piece.dim() != tensor.dim() for piece in pieces):
            return
        dims = [dim for dim, size in enumerate(tensor.shape) if pieces[0].size(dim) != size]
        if len(dims) > 1 or (dims and sum(piece.size(dims[0]) for piece in pieces) != tensor.size(dims[0])):
            return
        whole = torch.cat(pieces, dims[0]) if dims else pieces[0]
        self._keep(key, whole)
        overwrite(tensor, whole)

    def gradient(self, site: Site, shares: dict[Key, Share], total: torch.Tensor) -> torch.Tensor | None:
        owners = {key: share.owner.id for key, share in shares.items()}
        if site.is_parameter:  # the ranks' is known only as the step leaves it
            self.arrivals.setdefault(site.keys[0].name, []).append((len(self.rows) - 0.5, owners))
            return None
        if not is_strided(total) or is_complex(total):
            return None
        node, totals = self.flow.numbers.get(site.keys[0]), site.total_keys()
        adder = self.flow.around(
            [*owners.values()] or [site.enclosing.id if site.enclosing else CallId(ROOT, 0)]
        )
        # The gradient of a tensor that means something else on the ranks does so too.
        pieced = [key for key in totals if key.differentiated in self._taken and self.ranks.memory_of(key)]
        recorded = pieced[0] if pieced else totals[0]
        found = {}
        for key, share in shares.items():
            # A lone share is all that arrives at the last boundary, under whichever name.
            source = key if len(shares) > 1 or self.ranks.memory_of(key) or not pieced else pieced[-1]
            if len(shares) > 1 or self.ranks.memory_of(source) != self.ranks.memory_of(recorded):
                found[key] = self.find(key, _sum_of(share.parts), owners[key], node, source)
        is_shared_out = site.enclosing and found and all(each is not None for each in found.values())
        owner = site.enclosing.id if site.enclosing and is_shared_out else adder
        whole = self.find(recorded, total, owner, node) if pieced else None
        if whole is None and total.numel() == 1 and totals[0].module in (ROOT, LOSS):
            whole = total  # the loss's own gradient, with which an experiment starts
        self.aliases[recorded] += [*totals, *(key for key in shares if found.get(key) is None)]
        if whole is not None:
            self._keep_gradient(totals, whole, {key: found.get(key) for key in shares}, adder)
        return None if whole is None or whole is total else torch.empty_like(total).copy_(whole)

    def _keep_gradient(
        self,
        totals: Sequence[Key],
        whole: torch.Tensor,
        shares: Mapping[Key, torch.Tensor | None],
        adder: CallId,
    ) -> None:
        """Without all its shares, a gradient's whole error is charged to the call around its users."""
        known = {key: values for key, values in shares.items() if values is not None}
        has_shares = len(known) == len(shares) > 0 or len(shares) == 1
        self._keep(
            totals[0], whole, shares=list(shares) * has_shares, hooked_by=None if has_shares else adder
        )
        for key in totals[1:]:
            self._alias(key, totals[0])
        for key in shares if has_shares else known:
            self._keep(key, known[key]) if key in known else self._alias(key, totals[0])

    def find(
        self,
        key: Key,
        tensor: torch.Tensor,
        owner: CallId,
        node: int | None,
        source: Key | None = None,
        however_far: bool = False,
    ) -> torch.Tensor | None:
        """Add the tensor's row. Returns the ranks' values, if the pass is to go on from them.

        `source` is the ranks' key for it, if that is another.
        """
        self._tried.add(key)
        source = source or key
        choices = self.ranks.choices_for(source)
        if not choices or (self.trusted is not None and key not in self.trusted):
            return None
        truth = comparable(tensor)
        fit, is_known = self._fit(source, truth, choices, self.trusted[key].layout if self.trusted else None)
        row = Row(
            key, owner, len(self.rows), node, is_telling=tensor.is_floating_point() and tensor.numel() > 1
        )
        self.rows.append(row)
        if fit is None or fit.whole.is_floating_point() != (tensor.is_floating_point() or is_complex(tensor)):
            return None
        row.layout, row.distance, row.by_rank = fit.layout, fit.distance, fit.by_rank
        row.is_near = is_known or self.search.is_near(fit) or module_name(owner) in self._excused
        if not row.is_near and sum(not each.is_near for each in self.rows) < _MOST_SYMPTOMS:
            members = [each for ids in choices for each in ids]
            row.symptom = symptom_of(
                fit, self.ranks.pieces(source, members), truth, self.search.tolerance, False
            )
        return fit.whole if row.is_near or however_far else None

    def _fit(
        self, key: Key, truth: torch.Tensor, choices: Sequence[Sequence[PieceId]], known: Layout | None
    ) -> tuple[Fit | None, bool]:
        """The best fit, and whether its layout is the one that is `known` from float64."""
        best: Fit | None = None
        if known:
            pieces = self.ranks.pieces(key, [member for group in known.groups for member in group.members])
            best = fit_of(known, pieces, truth) if known.suits(pieces, truth) else None
        of_float64 = best
        # Rounding may route tokens otherwise, and so change a list of indices.
        if best and best.layout.is_regular and self.search.is_near(best):
            return best, True
        for ids in choices:
            fit = self.search.best_fit(truth, self.ranks.pieces(key, ids), key.phase == "backward")
            if fit and (best is None or fit.distance < best.distance):
                is_better = self.search.is_near(fit) and not (known and known.factor != fit.layout.factor)
                best = fit if of_float64 is None or is_better else best
            if self.search.is_near(fit):
                break
        return best, best is not None and best is of_float64

    def _keep(self, key: Key, values: torch.Tensor, **details: Any) -> None:
        self._taken.add(key)
        if self.writer:
            self.writer.add(key, values, requires_grad=False, **details)

    def _alias(self, key: Key, original: Key, **details: Any) -> None:
        self._taken.add(key)
        if self.writer:
            self.writer.alias(key, original, **details)


def _sum_of(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return sum(parts[1:], parts[0])
