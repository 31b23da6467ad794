"""Running a model on one rank's share of the batch, with the loss of the whole batch."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..base import compat, nest
from ..base.micro_batches import arguments_of_part, joined_outputs, sizes_in
from ..protocol.batch_layout import BatchLayout
from .collectives import from_each_rank


def on_own_share(
    model: Callable[..., Any], arguments: dict[Any, Any], layout: BatchLayout, device: Any
) -> Any:
    """The whole batch's output, in which only this rank's share has a gradient."""
    rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
    sizes = sizes_in(arguments, layout, count, "ranks")
    args, kwargs = nest.unpacked(arguments_of_part(arguments, layout, sizes, rank)[0])
    own = model(*args, **kwargs)
    with compat.unobserved():
        outputs = from_each_rank(nest.mapped(own, lambda name, t: t.detach().cpu()))
        outputs = nest.mapped(outputs, lambda name, tensor: tensor.to(device))
    outputs[rank] = own
    return joined_outputs(outputs, layout, sizes)
