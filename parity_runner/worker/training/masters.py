"""Finding the master copies of narrow weights, where an optimizer keeps them outside its `state`."""

from __future__ import annotations

import torch

from ..base import nest
from ..base.tensors import is_real, is_strided, is_wrapper
from .optimizer_copies import tensors_held_by
from .optimizers import weights_of
from .trainer import Trainer


def masters_outside_state(trainer: Trainer) -> dict[str, torch.Tensor]:
    """By weight, a wider tensor that rounds to it. That may be a stretch of a flat buffer."""
    narrow = {name: w.detach() for name, (w,) in trainer.updated.items() if _is_plain(w, sizes=(2,))}
    if not narrow:
        return {}
    optimizer = trainer.optimizer
    known = {id(tensor) for state in optimizer.state.values() for _, tensor in nest.tensors_in(state)}
    held = [t.detach() for t in tensors_held_by(optimizer) if id(t) not in known and _is_plain(t, (4, 8))]
    for weights in [weights_of(optimizer), *(group["params"] for group in optimizer.param_groups)]:
        sizes = [weight.numel() for weight in weights]
        held += [piece for flat in held if flat.shape == (sum(sizes),) for piece in flat.split(sizes)]
    return {
        name: tensor.reshape(weight.shape)
        for name, weight in narrow.items()
        for tensor in held
        if rounds_to(tensor, weight)
    }


def _is_plain(tensor: torch.Tensor, sizes: tuple[int, ...]) -> bool:
    return (
        is_strided(tensor) and not is_wrapper(tensor) and is_real(tensor) and tensor.element_size() in sizes
    )


def rounds_to(tensor: torch.Tensor, weight: torch.Tensor) -> bool:
    if tensor.numel() != weight.numel():
        return False
    ours, theirs = tensor.reshape(-1), weight.reshape(-1)
    # A few elements rule out the many other weights of that size.
    return all(torch.equal(ours[:end].to(theirs), theirs[:end]) for end in (16, None))
