"""Which of the reference's modules and weights is which of the candidate's, in two implementations."""

import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...worker.protocol.codec import decoded
from ...worker.protocol.formats import narrowest
from ...worker.protocol.keys import ROOT
from ...worker.protocol.messages import BuiltWeights, SampleWeights
from ...worker.protocol.records import Partners
from .recorded_side import RecordedSide
from .sides import Side

Rename = Mapping[str, str | list[str]]

# The levels that DataParallel, torch.compile, activation checkpointing and peft add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|base_model\.model|base_layer)(\.|$)"
)
# Independent draws of this many values correlate this well a few times in a million.
_FEWEST_VALUES, _ALIKE = 32, 0.7
_BUILT = "built_weights"  # its label in a saved trace
_HUGE = 1e30  # as in a mask


def match_names(candidate: RecordedSide, reference: Side, rename: Rename) -> Partners:
    """And has the reference take the candidate's."""
    theirs, ours = (candidate.side or candidate).description, reference.description
    own_state, their_state = ours.state or [], theirs.state or []
    state, joined = _matched(own_state, their_state, rename), _joined(own_state, their_state, rename)
    state.update({part: name for name, parts in joined.items() for part in parts})
    names = {**_matched(ours.modules, theirs.modules, rename), **state}
    partners = Partners(names, joined, compared=list(state.values()))
    if theirs.state is not None:  # a trace of format 1 does not list its weights
        request = SampleWeights(narrowest(theirs.dtype, ours.dtype))
        if built := candidate.ask(request):
            candidate.answers[_BUILT] = vars(built)
        their_weights = decoded(BuiltWeights, candidate.answers.get(_BUILT, {}))
        is_complete = set(state.values()) == set(their_state)
        partners = _with_differences(partners, their_weights, reference.ask(request), is_complete)
        shared = set(state.values()).intersection(their_state).difference(partners.kept)
        trained = set(theirs.trained), {state[own] for own in ours.trained}
        # A side that trains weights of its own, such as adapters, may freeze shared ones in their place.
        frozen = [other - own for own, other in (trained, trained[::-1]) if own - shared]
        partners.compared = sorted(shared.difference(*frozen))
    reference.take_names(partners)
    return partners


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


def _with_differences(
    partners: Partners, theirs: BuiltWeights, ours: BuiltWeights, is_complete: bool
) -> Partners:
    """Decide on the namesakes whose values differ as the models were built. Sharing would hide why."""

    def unequal(their_values: Mapping[str, Any], own_values: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        named = {partners.names[own]: values for own, values in own_values.items()}
        paired = (name for name in named if name in their_values and name not in partners.joined)
        return {
            name: (their_values[name], named[name]) for name in paired if their_values[name] != named[name]
        }

    parameters, buffers = unequal(theirs.parameters, ours.parameters), unequal(theirs.buffers, ours.buffers)
    # Folding a BatchNorm or an adapter into a layer leaves some weights with no partner, and others alike.
    is_derived = not is_complete and any(_are_alike(*pair) for pair in parameters.values())
    # Where the parameters come from another seed or checkpoint, so may a buffer that is saved with them.
    replaced = [name for name in buffers if parameters and not is_derived and name in theirs.saved]
    constants = [name for name in buffers if name not in replaced]
    return replace(
        partners, derived=list(parameters) if is_derived else [], constants=constants, replaced=replaced
    )


def _are_alike(first: list[float], second: list[float]) -> bool:
    is_telling = len(first) == len(second) >= _FEWEST_VALUES and len(set(first)) > 1 < len(set(second))
    is_finite = all(abs(value) < _HUGE for value in (*first, *second))
    return is_telling and is_finite and statistics.correlation(first, second) > _ALIKE
