"""Which of the reference's modules and weights is which of the candidate's, by their names."""

import re
from collections.abc import Iterable, Mapping

from ...worker.protocol.keys import ROOT
from ...worker.protocol.partners import Partners
from ...worker.protocol.records import Description

Rename = Mapping[str, str | list[str]]

# The levels that DataParallel, torch.compile, activation checkpointing and peft add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|base_model\.model|base_layer)(\.|$)"
)


def match_names(candidate: Description, reference: Description, rename: Rename) -> Partners:
    own_state, their_state = reference.state, candidate.state
    state, joined = _matched(own_state, their_state, rename), _joined(own_state, their_state, rename)
    state.update({part: name for name, parts in joined.items() for part in parts})
    names = {**_matched(reference.modules, candidate.modules, rename), **state}
    return Partners(names, joined)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).rstrip(".")


def _matched(own_names: Iterable[str], candidates: Iterable[str], rename: Rename) -> dict[str, str]:
    """Map each of `own_names` to the candidate's name. One with no match stays as `rename` leaves it."""
    renamed = {own: _renamed(own, rename) for own in own_names}
    known = list(candidates)
    taken = set(known) & set(renamed.values())
    # A wrapper and its module have the same unwrapped name. Pair them in order, outermost first.
    free: dict[str, list[str]] = {}
    for name in known:
        if name not in taken:
            free.setdefault(unwrapped(name), []).append(name)
    for own, name in renamed.items():
        if name not in taken and free.get(unwrapped(name)):
            renamed[own] = free[unwrapped(name)].pop(0)
    return renamed


def _renamed(own: str, rename: Rename) -> str:
    pairs = [(theirs, ours) for theirs, ours in rename.items() if isinstance(ours, str)]
    for theirs, ours in sorted(pairs, key=lambda pair: -len(pair[1])):
        rest = _after(ours, own)
        if rest is not None:
            return (theirs + rest).lstrip(".")
    return own


def _joined(own_names: list[str], candidates: Iterable[str], rename: Rename) -> dict[str, list[str]]:
    """For each of the candidate's fused weights, the reference's that it is made of."""
    by_plain_name = {unwrapped(own): own for own in own_names}
    joined = {}
    for name in candidates:
        for theirs, parts in rename.items():
            rest = _after(theirs, name)
            if rest is not None and not isinstance(parts, str):
                found = [by_plain_name.get(unwrapped(part + rest)) for part in parts]
                if all(found):
                    joined[name] = list(filter(None, found))
    return joined


def _after(prefix: str, name: str) -> str | None:
    """What follows `prefix` in `name`, or None. The prefix may leave out levels such as `_orig_mod`."""
    for spelling in (name, unwrapped(name)):
        if name != ROOT and f"{spelling}.".startswith(f"{prefix}."):
            return spelling[len(prefix) :]
    return None
