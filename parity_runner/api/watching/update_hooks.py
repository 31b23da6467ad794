"""Finding the loop's optimizers, and the moments just before and after each one's own work."""

import contextlib
import inspect
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...worker.base import compat


class UpdateHooks(contextlib.ExitStack):
    """Calls `before` and `after` around the step of each wanted optimizer, inside the user's own hooks.

    If `step` has a closure, `before` is called after each call of that, with the count of calls so far.
    """

    def __init__(
        self,
        is_wanted: Callable[[Any], bool],
        before: Callable[[Any, int], None],
        after: Callable[[Any], None],
    ) -> None:
        super().__init__()
        self._is_wanted, self._before, self._after = is_wanted, before, after
        self._hooked: weakref.WeakSet[Any] = weakref.WeakSet()
        # The frame of the outermost running `step`, since `super().step()` runs the hooks again. A depth
        # counter would not do: a step that raises never runs its post hook.
        self._frame: FrameType | None = None
        self.callback(register_optimizer_step_pre_hook(self._discover).remove)
        self.callback(setattr, self, "_frame", None)

    def _discover(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer not in self._hooked and self._is_wanted(optimizer):
            self._hooked.add(optimizer)
            self.callback(optimizer.register_step_pre_hook(self._start).remove)
            self.callback(compat.register_first_step_post_hook(optimizer, self._end).remove)

    def _start(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not self._is_wanted(optimizer):
            return None
        step = _frame_of_step()
        if any(frame is self._frame for frame, _ in traceback.walk_stack(step)):
            return None
        self._frame, calls = step, 0
        closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)

        def followed_closure() -> Any:
            nonlocal calls
            loss, calls = closure(), calls + 1
            self._before(optimizer, calls)
            return loss

        if not callable(closure):
            return self._before(optimizer, 0)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": followed_closure}
        return (args[0], followed_closure, *args[2:]), kwargs

    def _end(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and _frame_of_step() is self._frame:
            self._frame = None
            self._after(optimizer)


def _frame_of_step() -> FrameType:
    """The frame of the `step` that called the hook that calls this."""
    frame = inspect.currentframe()
    assert frame and frame.f_back and frame.f_back.f_back
    return frame.f_back.f_back
