"""What to make of an exception in a pass: the model's failure, a full memory, or a fault of our own."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any, Callable, Iterator, Sequence

from ..base import devices
from ..base.frames import describe_error, is_our_failure
from ..observe.calls import Call
from ..observe.observer import Listener
from ..protocol.codec import decoded
from ..protocol.errors import NotRecorded, PassTooLong, SetupError
from ..protocol.records import Failure
from . import placement
from .step import Stepper


def failure_of(stepper: Stepper, action: Callable[[], Any]) -> Failure | None:
    """Run `action`, and say where and how the model raised, if it did."""
    try:
        action()
    except SetupError:
        raise
    except PassTooLong:
        pass
    except Exception as error:
        position, device = dict(stepper.journal.position), devices.of(stepper.placed.device)
        if device.ran_out_of_memory(error):
            raise SetupError(f"Out of memory; try a smaller batch_size. {str(error)[:300]}") from None
        if is_our_failure(error) and not device.is_broken:
            raise
        if not position.get("op_error"):  # the last op finished, and what came after it raised
            position["op"] = None
        return decoded(Failure, {**position, "cause": "raised", "error": describe_error(error)})
    return None


def try_observed_step(
    stepper: Stepper, listener: Listener | None = None, units: Sequence[str] = ()
) -> tuple[list[Call], Failure | None]:
    """Run one observed step. Returns the calls that it made, and its failure if the model raised."""
    observer = stepper.observer(listener or Listener(), units)
    return observer.calls, failure_of(stepper, lambda: stepper.run_step(observer))


def leave_inputs_on_cpu(stepper: Stepper, failure: Failure | None) -> bool:
    """Where a forward pass asked for it, leave integer inputs on the CPU. Returns whether that helped."""
    placed = stepper.placed
    if not failure or failure.phase != "forward" or placed.device.type == "cpu":
        return False
    if placed.inputs_on_cpu:  # they have been found, and this is another failure
        return False
    for names in placement.inputs_to_try_on_cpu(failure.error.rpartition("Error: ")[2], placed.batch):
        placed.inputs_on_cpu = names
        stepper.journal.begin("trying inputs on the CPU")
        remaining = failure_of(stepper, lambda: stepper.run_step(None))
        if remaining is None or remaining.phase == "backward":
            labels = ", ".join(f"`{placement.input_label(name)}`" for name in sorted(names))
            placed.note(f"The model asked for {labels} on the CPU, so that input was left there.")
            return True
    placed.inputs_on_cpu = set()
    return False


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """Swallow an experiment's error: a module may refuse to run alone or on other data."""
    try:
        yield
    except SetupError:
        raise
    except PassTooLong:
        pass
    except Exception as error:
        if isinstance(error, NotRecorded):
            return
        if os.environ.get("PARITY_RUNNER_DEBUG"):
            raise
        if is_our_failure(error):
            warnings.warn(
                f"parity_runner itself failed in an experiment; please report this. {error!r}", stacklevel=1
            )
