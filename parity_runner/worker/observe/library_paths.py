"""Library functions that choose their algorithm by the device. The reference takes the candidate's."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import Counter
from typing import Any, Callable, Iterator

import torch

from ..base import compat
from ..base.patching import wrapping
from .calls import Call
from .observer import Observer

# Both are right, but they order equal scores differently, and the second rounds the boxes.
_NMS_PATHS = ("_batched_nms_vanilla", "_batched_nms_coordinate_trick")
# There, deterministic algorithms replace `roi_align` by a formula that also gives the boxes a gradient.
_ALIGNS_BY_FORMULA = ("cuda", "mps", "xpu")


@contextlib.contextmanager
def shared_paths(observer: Observer) -> Iterator[None]:
    boxes, aligning = (sys.modules.get(f"torchvision.ops.{name}") for name in ("boxes", "roi_align"))
    nms_paths = [getattr(boxes, name) for name in _NMS_PATHS if hasattr(boxes, name)]
    counts: Counter[tuple[Call, str]] = Counter()

    def shared(function: str, own: int) -> int:
        call, other = observer.current, None
        if call is not None:
            counts[call, function] += 1
            key = call.key("picks", f"{function}#{counts[call, function]}")
            with compat.unobserved():
                other = observer.listener.picks(key, torch.tensor([own]), call)
        return own if other is None else int(other)

    def nms(own: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        return nms_paths[shared("batched_nms", own)](*args, **kwargs)

    def has_kernel(original: Callable[[], bool]) -> bool:
        is_replaced = (
            observer.device.place.type in _ALIGNS_BY_FORMULA and torch.are_deterministic_algorithms_enabled()
        )
        return bool(shared("roi_align", int(original() and not is_replaced)))

    by_path = {name: functools.partial(nms, own) for own, name in enumerate(_NMS_PATHS)}
    with wrapping(boxes, by_path), wrapping(aligning, {"_has_ops": has_kernel}):
        yield
