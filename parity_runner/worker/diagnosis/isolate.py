"""One call cut out of a trace: its error's pattern, and what a script needs to make it again."""

from __future__ import annotations

from typing import Any

import torch

from ..base import nest
from ..base.statistics import measure
from ..base.tensors import dense, dtype_name, on_cpu
from ..observe.calls import Slot
from ..observe.observer import Listener
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol.formats import STATISTICS
from ..protocol.keys import CallId, Key, is_inside
from ..step.step import seed_of
from ..step.workload import state_of
from .pattern import describe_pattern
from .reproducer_data import NotWritable, ReproducerData, Written


def pattern_of(scope: SingleCall, key: Key, backward: bool, threshold: float) -> str | None:
    found: list[str] = []

    def describe(pair: Pair) -> None:
        if pair.key == key and pair.recorded is not None and not pair.problem:
            actual, expected = (on_cpu(side).double().numpy() for side in (pair.recorded, pair.computed))
            found.append(
                describe_pattern(
                    actual, expected, threshold, key.role not in ("param_grad", "buffer", "parameter")
                )
            )

    scope.run(Replayer(scope.recording, describe), backward)
    return found[0] if found else None


class _Outside(Listener):
    """Keeps what can be seen from outside one call, run unanchored: outputs and gradients."""

    def __init__(self) -> None:
        self.tensors: dict[Key, torch.Tensor] = {}
        self.draws = False

    def watches(self, call: CallId) -> bool:
        return False

    def value(self, key: Key, tensor: torch.Tensor, owner: Any, call: Any, seen_as: Key | None) -> None:
        if key.role in ("output", "buffer") and not key.name.startswith("input."):
            self.tensors[key] = dense(tensor).clone()

    def gradient(self, site: Any, shares: Any, total: torch.Tensor) -> None:
        if site.keys[0].role != "output":
            self.tensors[site.total_keys()[0]] = dense(total).clone()

    def draw(self, key: Key, tensor: torch.Tensor, owner: Any) -> None:
        self.draws = True


def _recorded(scope: SingleCall, key: Key, expected: torch.Tensor) -> torch.Tensor | None:
    """The candidate's value of a result, which for an input's gradient is the sum of the call's shares."""
    recording, call = scope.recording, scope.call_id
    if not key.name.startswith("input."):
        found = recording.get(key)
        return torch.zeros_like(expected) if found is None and key.role == "grad_output" else found
    offset = recording.entries.get(key, {}).get("offset")
    total = next((e for e in recording.entries.values() if e["offset"] == offset and "shares" in e), {})
    shares = [Key(*share) for share in total.get("shares", ())]
    inside = [recording[s].double() for s in shares if s.call == call or is_inside(s.module, call.module)]
    if total.get("hooked_by"):
        return recording[key]
    return sum(inside[1:], inside[0]) if inside else torch.zeros_like(expected)


def _worst_result(scope: SingleCall, results: dict[Key, torch.Tensor], phase: str, dtype: str) -> Any:
    ranked = []
    for key, expected in results.items():
        if (key.role == "grad_output") == (phase == "backward") and expected.is_floating_point():
            actual = _recorded(scope, key, expected)
            error = measure(
                expected * 2 if actual is None or actual.shape != expected.shape else actual, expected, dtype
            )
            size = float("inf") if error.get("non_finite") else max(error[name] for name in STATISTICS)
            ranked.append((size if error["signal"] > 0.5 else 0.0, key, error))
    return max(ranked, key=lambda found: found[0])[1:] if ranked else None


def _arguments(scope: SingleCall, specimen: ReproducerData, phase: str, dtype: str) -> dict[str, Any]:
    call, recording = scope.call, scope.recording
    inputs, seeds = {}, {}

    def dtype_of(values: torch.Tensor) -> str:
        return dtype if dtype == "float64" and values.is_floating_point() else dtype_name(values)

    def named(name: str, slot: Slot) -> Written:
        key = call.key("input", slot.name)
        entry = recording.entries[key]
        source = specimen.tensor(
            f"input.{slot.name}", recording[key], entry["stride"], dtype_of(recording[key])
        )
        if entry.get("device") == "cpu" != recording.facts.get("device"):
            source += ".cpu()"
        inputs[slot.name] = {"source": source, "requires_grad": entry["requires_grad"]}
        return Written(f'inputs["{slot.name}"]')

    arguments = specimen.call(*nest.unpacked(nest.mapped(call.arguments, named, Slot)))
    for key in recording.entries:
        seed = (
            seed_of(call, key.name, recording)
            if key[:3] == (*call.id, "output") and phase == "backward"
            else None
        )
        if seed is not None:
            seeds[key.name] = specimen.tensor(f"gradient.{key.name}", seed, None, dtype_of(seed))
    return {"inputs": inputs, "arguments": arguments, "seeds": seeds}


def module_specimen(
    scope: SingleCall, phase: str, dtype: str, floor: float | None, path: str
) -> dict[str, Any] | None:
    """Save the call's inputs and weights, and the expected value of its worst result.

    `floor` is the least error that the script should allow. With none, the call only has to finish.
    """
    specimen, call = ReproducerData(), scope.call
    try:
        found = {
            "kind": "module",
            "grad_enabled": call.grad_enabled,
            **_arguments(scope, specimen, phase, dtype),
        }
    except NotWritable:
        return None
    if floor is not None:
        outside = _Outside()
        scope.run(outside, phase == "backward")
        worst = _worst_result(scope, outside.tensors, phase, dtype)
        if worst is None or outside.draws:  # a script could not repeat the draws
            return None
        key, error = worst
        specimen.add("expected", outside.tensors[key])
        floors = {name: floor * (4 if name in ("peak", "bulk") else 1) for name in STATISTICS}
        found["allowed"] = {name: max(least, error[name] / 4) for name, least in floors.items()}
        found["scales"] = error["scales"]
        found["result"] = [key.role, key.name.replace(f"parameter.{call.id.module}.", "parameter.")]
    scope.stepper.placed.reset(call.module)
    for name, tensor in state_of(call.module).items():
        specimen.add(f"state.{name}", tensor)
    specimen.save(path)
    return found
