"""What to make of an exception in a pass: the model's failure, a full memory, or a fault of our own."""

from __future__ import annotations

from typing import Any, Callable

from ..base import devices
from ..base.frames import describe_error, is_our_failure
from ..protocol.errors import SetupError
from . import placement
from .step import Stepper


def failure_of(stepper: Stepper, action: Callable[[], Any]) -> dict[str, Any] | None:
    """Run `action`, and say where and how the model raised, if it did."""
    try:
        action()
    except SetupError:
        raise
    except Exception as error:
        position = dict(stepper.journal.position)
        if devices.is_out_of_memory(error, stepper.placed.device):
            raise SetupError(f"Out of memory; try a smaller batch_size. {str(error)[:300]}") from None
        if is_our_failure(error) and not devices.is_broken(stepper.placed.device):
            raise
        if not position.get("op_error"):  # the last op finished, and what came after it raised
            position["op"] = None
        return {**position, "cause": "raised", "error": describe_error(error)}
    return None


def leave_inputs_on_cpu(stepper: Stepper, failure: dict[str, Any] | None) -> bool:
    """Where a forward pass asked for it, leave integer inputs on the CPU. Returns whether that helped."""
    placed = stepper.placed
    if not failure or failure.get("phase") != "forward" or placed.device.type == "cpu":
        return False
    if placed.inputs_on_cpu:  # they have been found, and this is another failure
        return False
    for names in placement.inputs_to_try_on_cpu(failure["error"].rpartition("Error: ")[2], placed.batch):
        placed.inputs_on_cpu = names
        stepper.journal.begin("trying inputs on the CPU")
        remaining = failure_of(stepper, lambda: stepper.run_step(None))
        if remaining is None or remaining.get("phase") == "backward":
            labels = ", ".join(f"`{placement.input_label(name)}`" for name in sorted(names))
            placed.note(f"The model asked for {labels} on the CPU, so that input was left there.")
            return True
    placed.inputs_on_cpu = set()
    return False
