"""Which of the reference's modules and weights is which of the candidate's, in two implementations."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping

from ...worker.protocol.formats import narrowest
from ...worker.protocol.keys import ROOT
from ...worker.protocol.messages import SampleWeights
from ...worker.protocol.records import Description, Partners
from .recorded_side import RecordedSide
from .sides import Side

Rename = Mapping[str, str | list[str]]
Samples = Mapping[str, list[float]]

# The levels that DataParallel, torch.compile, activation checkpointing and peft add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|base_model\.model|base_layer)(\.|$)"
)
# Independent draws of this many values correlate this well a few times in a million.
_FEWEST_VALUES, _ALIKE = 32, 0.7
_HUGE = 1e30  # as in a mask


def match_names(candidate: RecordedSide, reference: Side, rename: Rename) -> Partners:
    """And has the reference take the candidate's."""
    theirs, ours = (
        candidate.side.description if candidate.side else candidate.description,
        reference.description,
    )

    def sample_weights() -> tuple[Samples, Samples]:
        request = SampleWeights(narrowest(theirs.dtype, ours.dtype))
        return candidate.ask(request) or {}, reference.ask(request)

    partners = _partners_between(theirs, ours, rename, sample_weights)
    reference.take_names(partners)
    return partners


def _partners_between(
    candidate: Description,
    reference: Description,
    rename: Rename,
    sample_weights: Callable[[], tuple[Samples, Samples]],
) -> Partners:
    """`sample_weights` gives some values of each side's weights as they were built."""
    own_state = reference.state or []
    modules = _matched(reference.modules, candidate.modules, rename)
    state = _matched(own_state, candidate.state or (), rename)
    joined = _joined(own_state, candidate.state or (), rename)
    state.update({part: name for name, parts in joined.items() for part in parts})
    if candidate.state is None:  # a trace of format 1 does not list its weights
        return Partners({**modules, **state}, joined, compared=list(state.values()))

    shared = set(state.values()) & set(candidate.state)
    derived = []
    if shared != {*state.values(), *candidate.state}:
        theirs, ours = sample_weights()
        derived = _derived(theirs, {state[own]: ours[own] for own in ours if state[own] not in joined})
    shared -= set(derived)
    trained = set(candidate.trained), {state[own] for own in reference.trained}
    # A side that trains weights of its own, such as adapters, may freeze shared ones in their place.
    frozen = [other - own for own, other in (trained, trained[::-1]) if own - shared]
    return Partners({**modules, **state}, joined, sorted(shared.difference(*frozen)), derived)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).rstrip(".")


def _matched(own_names: Iterable[str], candidates: Iterable[str], rename: Rename) -> dict[str, str]:
    """The candidate's name for each. One that it lacks stays as `rename` leaves it."""
    renamed = {own: _renamed(own, rename) for own in own_names}
    known = list(candidates)
    taken = set(known) & set(renamed.values())
    # Of a wrapper and the module in it, the outer ones pair up. They come first.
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
    """The rest of a name that lies under `prefix`, which may leave the wrappers' levels out."""
    for spelling in (name, unwrapped(name)):
        if name != ROOT and f"{spelling}.".startswith(f"{prefix}."):
            return spelling[len(prefix) :]
    return None


def _derived(theirs: Samples, ours: Samples) -> list[str]:
    """The namesakes that differ, if one side's were computed from the other's.

    Folding a BatchNorm or an adapter into a layer gives such weights, and sharing them would undo it.
    """
    unequal = [name for name in ours if name in theirs and theirs[name] != ours[name]]
    return unequal if any(_are_alike(theirs[name], ours[name]) for name in unequal) else []


def _are_alike(first: list[float], second: list[float]) -> bool:
    is_telling = len(first) == len(second) >= _FEWEST_VALUES and len(set(first)) > 1 < len(set(second))
    is_finite = all(abs(value) < _HUGE for value in (*first, *second))
    return is_telling and is_finite and statistics.correlation(first, second) > _ALIKE
