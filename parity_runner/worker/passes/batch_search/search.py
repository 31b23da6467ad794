"""Which dimension of which input is the batch.

Any dimension along which a model treats its values apart behaves like one, such as the tokens of an MLP.
Splitting that one would hide a model's mixing of samples. So dimension 0 of the first input is taken for
the batch, unless there is evidence against it. The *lead* is the input whose split the others follow.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch

from ...base.micro_batches import ARRAYS, shape_of, too_few_samples
from ...base.tensors import is_inexact
from ...protocol.batch_layout import ALONG, MEAN, SHARED, SUM, BatchLayout
from ...protocol.errors import SetupError
from ...protocol.keys import is_inside
from ...step.step import Stepper
from .probe import Probe, Reading, first_line
from .splits import Unclear, best_reading

_MOST_LEADS = 8


def find_batch(stepper: Stepper, count: int, batch_size: int | None, key: str) -> BatchLayout:
    """`count` is the number of parts, and `batch_size` the number of samples, where the job knows it."""
    for way in stepper.ways_to_follow(None):
        try:
            probe = Probe(way, count)
            break
        except SetupError:
            raise
        except Exception as error:
            failure = first_line(error)
    else:
        return BatchLayout(problem=f"On the whole batch, the model raises {failure}.", model_raises=True)
    is_time_major = any(getattr(m, "batch_first", None) is False for m in stepper.placed.model.modules())
    job = stepper.placed.job
    if job.data.source == "tensors" and not job.batch_size:
        batch_size = None  # it is then only the longest first dimension in a file
    try:
        reading = _Search(probe, batch_size, is_time_major).run()
    except Unclear as unclear:
        return BatchLayout(problem=str(unclear))
    samples = shape_of(probe.items[reading.lead])[reading.inputs[reading.lead]]
    if samples < count and (samples < 2 or not reading.problem):
        raise SetupError(too_few_samples(key, count, samples))
    if reading.problem:
        return BatchLayout(problem=f"Split along {_axis(reading)}, {reading.problem}.")
    outputs = {name: each.join for name, each in reading.outputs.items()}
    return BatchLayout(reading.lead, reading.inputs, outputs, list(_notes(reading, probe.items, key)))


class _Search:
    def __init__(self, probe: Probe, batch_size: int | None, is_time_major: bool) -> None:
        """`is_time_major` says that a layer is set to take its batch in dimension 1."""
        self._probe, self._items = probe, probe.items
        self._is_time_major = is_time_major
        is_to_be_seen = any(batch_size in shape_of(item) for item in self._items.values())
        self._batch_size = batch_size if is_to_be_seen else None

    def run(self) -> Reading:
        best: Reading | None = None
        leads = self._leads()
        for lead in leads[:_MOST_LEADS]:
            if best and not best.problem and lead in best.inputs:
                best = self._with_lead_whole(best, lead)
            else:
                reading = self._best_of(lead)
                best = reading if best is None else self._better_input(best, reading)
            if best.agrees and _leads_outputs(best) and isinstance(self._items[best.lead], ARRAYS):
                break
        if best is None:
            raise Unclear("No input has a dimension to split.")
        return best

    def _with_lead_whole(self, best: Reading, other: str) -> Reading:
        """Try leaving the lead unsplit: it may be a table that happens to have the batch's length."""
        if not best.agrees and best.per_sample:
            with contextlib.suppress(Unclear):
                reading = self._read(other, best.inputs[other])
                if reading.agrees and reading.covers(best) and _leads_outputs(reading):
                    return reading
        return best

    def _leads(self) -> list[str]:
        """The inputs to try as the lead, with tuples last. Of a list's items, only the first is tried."""
        items = self._items
        names = [name for name in items if self._dims_of(name)]
        tuples = [name for name in names if type(items[name]) is tuple]
        lists = [name for name in names if type(items[name]) is list]
        later = [
            n for n in names for each in lists if is_inside(n, each) and not is_inside(f"{n}.", f"{each}.0")
        ]
        return [name for name in names if name not in tuples and name not in later] + tuples

    def _dims_of(self, name: str) -> list[int]:
        item = self._items[name]
        shape = shape_of(item)
        if self._batch_size:
            return [dim for dim, length in enumerate(shape) if length == self._batch_size][:2]
        if not isinstance(item, ARRAYS):
            return [0] if shape and shape[0] > 1 else []
        # The last dimension of floats holds features, and nearly every mixing of samples keeps those apart.
        is_float = is_inexact(item) if isinstance(item, torch.Tensor) else item.dtype.kind in "fc"
        has_second = len(shape) > 1 + is_float and (shape[0] > 1 or self._is_time_major)
        return [0, 1] if has_second else [0] if shape else []

    def _read(self, lead: str, dim: int) -> Reading:
        samples = shape_of(self._items[lead])[dim]
        if samples < 2:
            return Reading(lead, {lead: dim}, problem=f"there are too few samples: {samples}")
        return best_reading(self._probe, lead, dim)

    def _best_of(self, lead: str) -> Reading:
        dim, *others = self._dims_of(lead)
        first = self._read(lead, dim)
        # Queries are independent along time too, if their keys are left whole.
        keys = self._left_whole_beside(first) if self._is_time_major else set()
        if not others or (first.agrees and first.per_sample and not keys):
            return first
        second = self._read(lead, others[0])
        if not second.problem and any(second.inputs.get(name) == 1 for name in keys):
            return second
        if self._is_time_major and shape_of(self._items[lead])[others[0]] == 1 and not first.agrees:
            return second
        if second.problem or not second.covers(first):
            return first
        if first.problem:
            return second if second.agrees or self._is_time_major else first
        is_pooled = bool(second.per_sample) and not first.per_sample  # as time is, and no batch
        if second.agrees and is_pooled:
            return second
        if first.agrees:
            return first
        is_time = self._is_time_major or first.carries_state or is_pooled
        if not second.agrees:
            is_nearer = (second.mixing_layers, len(second.wrong)) < (first.mixing_layers, len(first.wrong))
            return second if is_time and is_nearer else first
        if not (first.mixing_layers or first.wrong & first.per_sample.keys()):
            return first  # only a total is off, which another dimension may give back by luck
        if is_time:
            return second
        raise _unclear(first, second)

    def _left_whole_beside(self, reading: Reading) -> set[str]:
        """The inputs that are not split, though they have the lead's rank and its length in dimension 1."""
        own = shape_of(self._items[reading.lead])
        shapes = {name: shape_of(item) for name, item in self._items.items() if name not in reading.inputs}
        return {
            n for n, each in shapes.items() if len(each) == len(own) > 2 and each[1] == own[1] and each[0] > 1
        }

    def _better_input(self, first: Reading, second: Reading) -> Reading:
        """Choose between splits of an earlier and a later input, which may be only a table of rows."""
        if second.problem or not second.covers(first):
            return first
        is_of_a_list = is_inside(second.lead, first.lead) or is_inside(first.lead, second.lead)
        if first.problem:
            is_table = second.per_sample and not _leads_outputs(second)
            return first if is_table or (is_of_a_list and not second.agrees) else second
        if _leads_outputs(second) and not _leads_outputs(first):
            return second
        if not is_of_a_list or first.agrees == second.agrees:
            return first
        right, wrong = (first, second) if first.agrees else (second, first)
        # A list of tensors may hold samples, or views of one batch that a layer mixes.
        if is_inside(wrong.lead, right.lead) and (_leads_outputs(wrong) or not _leads_outputs(right)):
            raise _unclear(wrong, right)
        return right


def _leads_outputs(reading: Reading) -> bool:
    """Whether the first per-sample output has its batch in dimension 0, or where the lead has it."""
    return next(iter(reading.per_sample.values()), None) in (0, reading.inputs[reading.lead])


def _unclear(wrong: Reading, right: Reading) -> Unclear:
    return Unclear(
        f"The results depend on a split along {_axis(wrong)}, and not on one along {_axis(right)}. "
        "Either the first is the batch and the model mixes samples, or the second is. To settle it, have "
        "a model file's inputs() take batch_size, or give the model one tensor with the batch first."
    )


def _axis(reading: Reading) -> str:
    return f"dimension {reading.inputs[reading.lead]} of the input `{reading.lead}`"


def _notes(reading: Reading, items: dict[str, Any], key: str) -> Iterator[str]:
    """Describe any unusual split or join, in case the model's behaviour is not what the user meant."""
    whole = [
        name
        for name, item in items.items()
        if isinstance(item, ARRAYS) and shape_of(item)
        if not any(is_inside(f"{name}.", split) for split in reading.inputs)
    ]
    by_way: dict[str, list[str]] = {"left whole the input": whole} if whole else {}
    for name, dim in reading.inputs.items():
        if dim:
            by_way.setdefault(f"split along dimension {dim} the input", []).append(name)
    ways = {SUM: "summed", MEAN: "averaged by samples", SHARED: "found the same in each part"}
    for name, each in reading.outputs.items():
        if each.join.how != ALONG and (each.join.how != SHARED or not each.is_scalar):
            by_way.setdefault(f"{ways[each.join.how]} the output", []).append(name or "0")
    if by_way:
        yield f"{key} {'; '.join(_listed(way, names) for way, names in by_way.items())}."
    for name, each in reading.outputs.items():
        if each.join.how != ALONG and not each.agrees and not reading.mixing_layers:
            yield f"The output `{name or 0}` is neither the sum of its parts nor their mean by samples."


def _listed(way: str, names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{way}{'s' * (len(names) > 1)} {', '.join(f'`{name}`' for name in names[:3])}{more}"
