"""Library functions that choose their algorithm by the device. The reference takes the candidate's."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from typing import Any, ContextManager

import torch

from ..base import compat
from ..base.patching import wrapping
from .calls import Call
from .observer import Observer

# Both are right, but they order equal scores differently, and the second rounds the boxes.
_NMS_PATHS = ("_batched_nms_vanilla", "_batched_nms_coordinate_trick")


def shared_paths(observer: Observer) -> ContextManager[None]:
    boxes = sys.modules.get("torchvision.ops.boxes")
    paths = [getattr(boxes, name) for name in _NMS_PATHS if hasattr(boxes, name)]
    counts: Counter[Call] = Counter()

    def follow(own: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        call, other = observer.current, None
        if call is not None:
            counts[call] += 1
            key = call.key("picks", f"batched_nms#{counts[call]}")
            with compat.unobserved():
                other = observer.listener.picks(key, torch.tensor([own]), call)
        return paths[own if other is None else int(other)](*args, **kwargs)

    return wrapping(boxes, {name: functools.partial(follow, own) for own, name in enumerate(_NMS_PATHS)})
