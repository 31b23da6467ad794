"""One call cut out of a trace: its error's pattern, and what a script needs to make it again."""

from __future__ import annotations

from typing import Any

import torch

from ..algebra.decomposition import Decomposition
from ..algebra.stored import take_choice
from ..base import nest
from ..base.parts import has_part, part_of
from ..base.recording import Recording
from ..base.statistics import measure, measure_exact
from ..base.tensors import dense, dtype_name, on_cpu
from ..observe.calls import Slot
from ..observe.observer import Listener
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall, seed_of
from ..protocol.formats import FORMATS, STATISTICS
from ..protocol.keys import CallId, Key, Phase, is_inside
from ..protocol.measurements import Measurement, Place
from ..protocol.messages import CallScript, Check, DescribePattern, SaveCall, ScriptInput
from ..protocol.patterns import Pattern
from ..step.workload import joined, state_of
from .pattern import describe_pattern
from .places import axis_nouns
from .reproducer_data import NotWritable, ReproducerData, Written

_MOST_WEIGHTS = 1 << 28  # 2 GB in float64. A script with more is of no use in a bug report.


def pattern_of(scope: SingleCall, request: DescribePattern) -> Pattern | None:
    key = request.key
    is_batched = not {key.role, key.differentiated.role} & {"param_grad", "buffer", "parameter"}
    found: list[Pattern | None] = []

    def describe(pair: Pair) -> None:
        if pair.key == key and pair.recorded is not None and not pair.problem:
            actual, expected = (on_cpu(side).double().numpy() for side in (pair.recorded, pair.computed))
            nouns = axis_nouns(expected.shape, scope.stepper.placed.model if is_batched else None)
            form = FORMATS.get(dtype_name(pair.recorded))
            if form is None:  # integers have no round-off
                found.append(describe_pattern(actual, expected, 0.0, nouns, is_plain=True))
            else:
                found.append(
                    describe_pattern(
                        actual, expected, request.threshold, nouns, request.is_plain, form.floor, request.part
                    )
                )

    scope.run(Replayer(scope.recording, describe), request.backward)
    return found[0] if found else None


class _Outside(Listener):
    """Keeps what can be seen from outside one call, run unanchored: outputs and gradients."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.tensors: dict[Key, torch.Tensor] = {}
        self.draws = False

    def watches(self, call: CallId) -> bool:
        return False

    def value(self, key: Key, tensor: torch.Tensor, owner: Any, call: Any, seen_as: Key | None) -> None:
        if key.role in ("output", "buffer") and not key.overwritten_input:
            self.tensors[key] = dense(tensor).clone()

    def gradient(self, site: Any, shares: Any, total: torch.Tensor) -> None:
        if site.keys[0].role != "output":
            self.tensors[site.total_keys()[0]] = dense(total).clone()

    def draw(self, key: Key, tensor: torch.Tensor, owner: Any) -> None:
        self.draws = True

    def decomposition(self, key: Key, op: Decomposition, owner: Any, phase: Phase) -> None:
        take_choice(self._recording, key, op)


def _recorded(scope: SingleCall, key: Key, expected: torch.Tensor) -> torch.Tensor | None:
    """The candidate's value of a result, which for an input's gradient is the sum of the call's shares."""
    recording, call = scope.recording, scope.call_id
    if key.differentiated.role != "input":
        found = recording.get(key)
        return torch.zeros_like(expected) if found is None and key.role == "grad_output" else found
    offset = recording.entries.get(key, {}).get("offset")
    total = next((e for e in recording.entries.values() if e["offset"] == offset and "shares" in e), {})
    shares = [Key(*share) for share in total.get("shares", ())]
    inside = [recording[s].double() for s in shares if s.call == call or is_inside(s.module, call.module)]
    if total.get("hooked_by"):
        return recording[key]
    return sum(inside[1:], inside[0]) if inside else torch.zeros_like(expected)


def _worst_result(
    scope: SingleCall, results: dict[Key, torch.Tensor], phase: Phase, dtype: str, part: Place | None
) -> tuple[Key, Measurement] | None:
    ranked = []
    for key, expected in results.items():
        if (key.role == "grad_output") != (phase == "backward"):
            continue
        actual = _recorded(scope, key, expected)
        actual = expected * 2 if actual is None or actual.shape != expected.shape else actual
        if part:
            if not has_part(expected, part):
                continue
            actual, expected = part_of(actual, part), part_of(expected, part)
        if not expected.is_floating_point():
            error = measure_exact(actual, expected)
            ranked.append((error.differing / max(expected.numel(), 1), key, error))
            continue
        error = measure(actual, expected, dtype)
        size = max(error.errors.values()) if error.signal > 0.5 else 0.0
        ranked.append((float("inf") if error.has_one_sided_extremes else size, key, error))
    return max(ranked, key=lambda found: found[0])[1:] if ranked else None


def _script(scope: SingleCall, data: ReproducerData, phase: Phase, dtype: str) -> CallScript:
    call, recording = scope.call, scope.recording
    inputs, seeds = {}, {}

    def dtype_of(values: torch.Tensor) -> str:
        return dtype if dtype == "float64" and values.is_floating_point() else dtype_name(values)

    def named(name: str, slot: Slot) -> Written:
        key = call.key("input", slot.name)
        entry = recording.entries[key]
        source = data.tensor(
            f"input.{slot.name}",
            recording[key],
            entry["stride"],
            dtype_of(recording[key]),
            entry.get("starts_at", 0),
        )
        if entry.get("device") == "cpu" != recording.header.device:
            source += ".cpu()"
        inputs[slot.name] = ScriptInput(source, entry["requires_grad"])
        return Written(f"inputs[{slot.name!r}]")

    arguments = data.call(*nest.unpacked(nest.mapped(call.arguments, named, Slot)))
    for key in recording.entries:
        seed = (
            seed_of(call, key.name, recording)
            if key[:3] == (*call.id, "output") and phase == "backward"
            else None
        )
        if seed is not None:
            stride = recording.entries.get(key.total_gradient, {}).get("stride")
            seeds[key.name] = data.tensor(f"gradient.{key.name}", seed, stride, dtype_of(seed))
    return CallScript(call.grad_enabled, recording.call(call.id).autocast, inputs, arguments, seeds)


def save_call(scope: SingleCall, request: SaveCall) -> CallScript | None:
    """Save the call's inputs and weights, and the expected value of its worst result."""
    data, call, floor = ReproducerData(), scope.call, request.floor
    if sum(weight.numel() for weight in call.module.parameters()) > _MOST_WEIGHTS:
        return None
    try:
        script = _script(scope, data, request.phase, request.dtype)
    except NotWritable:
        return None
    if floor is not None:
        outside = _Outside(scope.recording)
        scope.run(outside, request.phase == "backward")
        worst = _worst_result(scope, outside.tensors, request.phase, request.dtype, request.part)
        if worst is None or outside.draws:  # a script could not repeat the draws
            return None
        script.result, error = worst
        data.add("expected", outside.tensors[script.result])
        floors = {name: floor * (4 if name in ("peak", "bulk") else 1) for name in STATISTICS}
        allowed = {name: max(least, error.errors[name] / 4) for name, least in floors.items()}
        script.check = Check({} if error.exact else allowed, error.scales, request.part)
    scope.stepper.placed.reset(call.module)
    for name, tensor in _state_in(scope).items():
        data.add(f"state.{name}", tensor)
    data.save(request.data_path)
    return script


def _state_in(scope: SingleCall) -> dict[str, torch.Tensor]:
    """The call's weights and buffers, named and fused as in the candidate, which the script builds."""
    placed, module = scope.stepper.placed, scope.call.module
    path = next(name for name, each in placed.model.named_modules() if each is module)
    state = {f"{path}.{name}".lstrip("."): tensor for name, tensor in state_of(module).items()}
    prefix = f"{scope.call_id.module}.".lstrip(".")
    return {
        name[len(prefix) :]: joined(name, parts)
        for name, parts in placed.partners.shared(state).items()
        if name.startswith(prefix)
    }
