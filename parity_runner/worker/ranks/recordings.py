"""The recordings that all ranks made of one run, read under the names that one device would use."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Iterator, NamedTuple, Sequence

import torch

from ..base.recording import Recording
from ..passes.merged_calls import merged_record
from ..protocol.formats import narrowest
from ..protocol.keys import PART, CallId, Key, is_within, module_of
from ..protocol.ranks import Collective, Holding, RankHeader, folder_of_rank
from ..protocol.records import CallRecord
from .boxes import from_json, sizes_of, subscript_of
from .holdings import part_in
from .layout import Group, Layout, PieceId, comparable, distance_of, size_of

_MOST_PIECES = 256


class Held(NamedTuple):
    """One rank's part of one weight."""

    rank: int
    holding: Holding


class CallsInParts:
    """Where a step calls the model several times, each call belongs to one of those parts."""

    def __init__(self, parts: Sequence[int] = ()) -> None:
        self._parts = parts
        self._places: dict[CallId, tuple[int | None, int]] = {}
        self._counts: Counter[tuple[int | None, str]] = Counter()

    def add(self, call: CallId, parent: CallId | None) -> None:
        part = self.place_of(parent)[0] if parent else None
        if call.module == PART:
            part = self._parts[call.number] if call.number < len(self._parts) else call.number
        self._places[call] = part, self._counts[part, call.module]
        self._counts[part, call.module] += 1

    def place_of(self, call: CallId) -> tuple[int | None, int]:
        """Its part, and how many calls of its module came before it there."""
        return self._places.get(call, (None, call.number))


class RankRecordings:
    def __init__(self, folder: str, ranks: int, name: str, like: RankRecordings | None = None) -> None:
        """An unobserved run has no calls, and takes those of the run that it is `like`."""
        self.recordings = [Recording(folder_of_rank(folder, rank, name)) for rank in range(ranks)]
        self.headers = [recording.header_as(RankHeader) for recording in self.recordings]
        self.held: dict[str, list[Held]] = defaultdict(list)  # by weight
        self.calls: dict[str, list[tuple[int, CallRecord]]] = defaultdict(list)  # by module, with their ranks
        self.collectives: list[Collective] = []
        # By the part of the step and the key without its numbers: each piece's key, and its call's ordinal.
        self._keys: dict[tuple[int | None, Key], dict[PieceId, tuple[Key, int]]] = defaultdict(dict)
        self.own_calls = CallsInParts()  # the reference's, which it must `add` as it makes them
        for rank, (recording, header) in enumerate(zip(self.recordings, self.headers)):
            places = _places_of_modules(header.holdings)
            for holding in header.holdings:
                self.held[holding.weight].append(Held(rank, holding))
            for call, record in recording.calls.items():
                self.calls[_renamed(call.module, places)].append((rank, record))
            for each in header.collectives:
                owner = each.call and CallId(_renamed(each.call.module, places), each.call.number)
                self.collectives.append(replace(each, call=owner))
            made = CallsInParts(header.parts)
            counts: Counter[object] = Counter()
            for call, record in recording.calls.items():
                made.add(call, record.parent)
            for key in recording.entries:
                part, ordinal = made.place_of(key.call)
                kind = part, key._replace(module=_renamed(key.module, places)).in_any_call
                self._keys[kind][PieceId(rank, counts[kind])] = key, ordinal
                counts[kind] += 1
        self.calls = like.calls if like else self.calls
        self.narrowest = self._narrowest()

    def _narrowest(self) -> str:
        """The narrowest dtype that any op took or gave."""
        casts = [record.narrowest for records in self.calls.values() for _, record in records]
        dtypes = [cast.dtype for cast in (*casts, *(each.cast for each in self.collectives)) if cast]
        return narrowest("float64", self.recordings[0].header.dtype or "float64", *dtypes)

    def _keys_for(self, key: Key) -> dict[PieceId, tuple[Key, int]]:
        return self._keys.get((self.own_calls.place_of(key.call)[0], key.in_any_call), {})

    def choices_for(self, key: Key) -> list[list[PieceId]]:
        """The pieces of the same call on each rank, and then those of all calls, as of micro-batches."""
        keys, wanted = self._keys_for(key), self.own_calls.place_of(key.call)[1]
        same = [each for each, (_, ordinal) in keys.items() if ordinal == wanted]
        return [ids for ids in (same, [] if len(same) == len(keys) else list(keys)[:_MOST_PIECES]) if ids]

    def pieces(self, key: Key, ids: Sequence[PieceId]) -> dict[PieceId, torch.Tensor]:
        keys = self._keys_for(key)
        return {each: self.recordings[each.rank][keys[each][0]] for each in ids if each in keys}

    def memory_of(self, key: Key) -> set[tuple[int, int]]:
        """Equal for two keys under which the ranks pass the very same tensors on."""
        keys = self._keys_for(key).items()
        return {(each.rank, self.recordings[each.rank].entries[own]["offset"]) for each, (own, _) in keys}

    def parts(self, held: Sequence[Held], key: Key) -> tuple[Layout, dict[PieceId, torch.Tensor]]:
        """A tensor that lies as a weight does. `key` has ANY_NAME in the place of the rank's name for that.

        A rank that lacks the tensor has zeros, as a weight without a gradient has.
        """
        groups, pieces = [], {}
        found = [self.recordings[rank].get(key.filled_with(holding.local)) for rank, holding in held]
        dtype = next((tensor.dtype for tensor in found if tensor is not None), torch.float64)
        for number, ((rank, holding), tensor) in enumerate(zip(held, found)):
            box, each = from_json(holding.box), PieceId(rank, number)
            groups.append(Group(tuple(holding.shape), box, (each,)))
            pieces[each] = (
                torch.zeros(sizes_of(box), dtype=dtype) if tensor is None else part_in(tensor, holding)
            )
        return Layout(tuple(groups)), pieces

    def whole(self, held: Sequence[Held], key: Key, elsewhere: torch.Tensor) -> torch.Tensor:
        """The first rank's copy of each part, and the values of `elsewhere` where no rank has one."""
        layout, pieces = self.parts([each for each in held if self.has(each, key)], key)
        whole = (
            elsewhere.to(next((piece.dtype for piece in pieces.values()), elsewhere.dtype))
            .contiguous()
            .clone()
        )
        for group in reversed(layout.groups):
            whole.view(group.shape)[subscript_of(group.box)] = pieces[group.members[0]]
        return whole

    def has(self, held: Held, key: Key) -> bool:
        return key.filled_with(held.holding.local) in self.recordings[held.rank].entries

    def unequal_copies(self, held: Sequence[Held], key: Key, tolerance: float = 0.0) -> list[int]:
        """The ranks whose copy of a part is not that of the first rank that has it."""
        layout, pieces = self.parts([each for each in held if self.has(each, key)], key)
        firsts: dict[object, torch.Tensor] = {}
        ranks = set()
        for group in layout.groups:
            own = comparable(pieces[group.members[0]])
            first = firsts.setdefault(group.place, own)
            if distance_of(own, first, size_of(first), is_exact=False) > tolerance:
                ranks.add(group.members[0].rank)
        return sorted(ranks)

    def is_idle(self, held: Held) -> bool:
        """Whether the rank never ran the layer that holds this weight, though another rank did."""
        ranks = {rank for rank, _ in self.calls.get(module_of(_true_name(held.holding)), ())}
        return bool(ranks) and held.rank not in ranks

    def merged_calls(self) -> Iterator[CallRecord]:
        """For each call that any rank makes, what all calls of its module did."""
        for module, made in self.calls.items():
            merged = merged_record([record for _, record in made])
            for number in range(len(made)):
                yield replace(merged, call=CallId(module, number))


def _true_name(holding: Holding) -> str:
    return holding.weight if holding.is_moved else holding.local


def _places_of_modules(holdings: Sequence[Holding]) -> dict[str, str]:
    """Where a rank has numbered its layers anew, their weights show which they are."""
    found: dict[str, set[str]] = defaultdict(set)
    for holding in holdings:
        own, true = (module_of(name).split(".") for name in (holding.local, _true_name(holding)))
        while own and true and own != true:
            found[".".join(own)].add(".".join(true))
            if own.pop() != true.pop():
                break
        else:
            found[module_of(holding.local)].add(module_of(_true_name(holding)))
    return {own: true.pop() for own, true in found.items() if len(true) == 1 and own}


def _renamed(module: str, places: dict[str, str]) -> str:
    inner = max((own for own in places if is_within(module, own)), key=len, default=None)
    return module if inner is None else (places[inner] + module[len(inner) :]).lstrip(".")
