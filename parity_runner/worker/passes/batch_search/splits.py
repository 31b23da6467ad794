"""Given the batch's dimension in one input: which other inputs are split with it, and along what."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Iterator, Mapping, Sequence

from ...base.micro_batches import ARRAYS, shape_of
from ...protocol.keys import is_inside
from .probe import Probe, Reading

_MOST_READINGS = 48


class Unclear(Exception):
    """The batch could lie in two ways, and the verdict depends on which."""


def best_reading(probe: Probe, lead: str, dim: int) -> Reading:
    """The first split of the inputs that gives the whole batch's results back, or else the nearest."""
    items = probe.items
    options = _options(items, lead, dim)
    # Inputs of one shape mostly go together, as the tensors of a cache do.
    alike: dict[Any, list[str]] = {}
    for name in options:
        alike.setdefault((shape_of(items[name]), tuple(options[name])), []).append(name)
    together = list(itertools.islice(_choices(list(alike.values()), options), _MOST_READINGS + 1))
    apart = itertools.islice(_choices([[name] for name in options], options), _MOST_READINGS)
    splits: list[dict[str, int]] = []
    for choice in itertools.chain(together, apart):
        outermost = {n: d for n, d in choice.items() if not any(is_inside(n, other) for other in choice)}
        if {lead: dim, **outermost} not in splits:
            splits.append({lead: dim, **outermost})

    tried: list[Reading] = []
    for split in splits[:_MOST_READINGS]:
        reading = _held_against(probe.read(lead, split), [each for each in tried if not each.problem])
        if reading.agrees:
            return reading
        tried.append(reading)
    if len(together) > _MOST_READINGS:
        return replace(tried[0], problem="the other inputs can be split in too many ways to try")
    usable = [each for each in tried if not each.problem and (each is tried[0] or _is_credible(each))]
    return min(usable, key=lambda each: (len(each.wrong), each.mixing_layers), default=tried[0])


def _options(items: Mapping[str, Any], lead: str, lead_dim: int) -> dict[str, list[int | None]]:
    """For each input whose lengths allow a split: its dimensions, likeliest first. None leaves it whole."""
    samples, found = shape_of(items[lead])[lead_dim], {}
    for name, item in items.items():
        shape = shape_of(item)
        if name == lead or is_inside(name, lead) or is_inside(lead, name) or not shape:
            continue
        exact = sorted(
            (d for d, length in enumerate(shape) if length == samples), key=lambda d: d != lead_dim
        )
        dims: list[int | None] = [*exact, None]
        if not isinstance(item, ARRAYS):
            # A pair of states may be as long as the batch, which then lies in each of them.
            holds_batch = all(isinstance(each, ARRAYS) and samples in shape_of(each) for each in item)
            dims = dims[::-1] if holds_batch and isinstance(items[lead], ARRAYS) else dims
        elif shape[0] > samples and shape[0] % samples == 0:
            dims.append(0)
        if len(dims) > 1:
            found[name] = dims
    return found


def _choices(
    groups: Sequence[Sequence[str]], options: Mapping[str, Sequence[int | None]]
) -> Iterator[dict[str, int]]:
    """The inputs to split, starting with the fewest groups that depart from their likeliest option."""
    for departing in range(len(groups) + 1):
        for chosen in itertools.combinations(groups, departing):
            for ranks in itertools.product(*(range(1, len(options[group[0]])) for group in chosen)):
                rank_of = {name: rank for group, rank in zip(chosen, ranks) for name in group}
                dims = {name: own[rank_of.get(name, 0)] for name, own in options.items()}
                yield {name: dim for name, dim in dims.items() if dim is not None}


def _held_against(reading: Reading, earlier: Sequence[Reading]) -> Reading:
    """Reject a reading that, for no good reason, leaves whole an input that an earlier one could split.

    That would hide any mixing of the input's rows. A good reason is a per-sample output that reads all of the
    input, as of a lookup table.
    """
    for fuller in earlier:
        if reading.problem or not reading.inputs.items() < fuller.inputs.items():
            continue
        if fuller.per_sample.keys() - reading.per_sample.keys():
            return replace(reading, problem="an input that holds samples is left whole")
        if reading.agrees and not fuller.wrong & reading.per_sample.keys():
            name = min(fuller.inputs.keys() - reading.inputs.keys())
            raise Unclear(
                f"The results differ if the input `{name}` is split too, and agree if it is left whole. "
                "No output shows whether it is shared or holds samples."
            )
    return reading


def _is_credible(reading: Reading) -> bool:
    """Whether the split may be right. Broadcasting lets wrong ones run, but their outputs do not join."""
    return bool(reading.per_sample) or all(reading.outputs[name].is_scalar for name in reading.wrong)
