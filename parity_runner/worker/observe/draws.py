"""Ops that draw random numbers. The reference takes the candidate's draws, and computes the rest itself."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ..base import compat, devices
from ..base.tensors import is_real, is_strided, on_cpu, overwrite
from ..protocol.keys import SIZE_OF

# Called as share(name, draw). It records the draw, or overwrites it with the other side's.
Sharer = Callable[[str, torch.Tensor], None]


def may_draw(op: Any) -> bool:
    return compat.op_has_tag(op, "nondeterministic_seeded")


def is_fused(op: Any) -> bool:
    """Attention and RNN kernels draw only if they are given a dropout rate."""
    return any("dropout" in name for name in compat.op_argument_names(op))


def distribution_of(op: Any, args: Sequence[Any], kwargs: Any) -> dict[str, float]:
    """Its numbers, and the size of each tensor that it reads. Taking another side's draw hides those."""
    given = {**compat.op_defaults(op), **compat.op_arguments(op, args, kwargs)}
    found = {name: value for name, value in given.items() if type(value) is float}
    if compat.op_family(op) == "native_dropout":
        return {"p": 1 - found["p"]}  # as `bernoulli_` has it
    if _only_draws(op) and not compat.op_family(op).endswith("_like"):
        written = {compat.op_argument_names(op)[position] for position in compat.op_writes(op)}
        for name, value in given.items():
            if is_real(value) and name not in written:
                found[SIZE_OF + name] = float(on_cpu(value).double().norm())
    return found


def run_sharing_draws(
    run: Callable[[], Any], op: Any, args: Sequence[Any], kwargs: Any, share: Sharer, device: devices.Device
) -> tuple[Any, bool]:
    """The op's result, and whether it drew numbers that it keeps to itself."""
    family, given = compat.op_family(op), compat.op_arguments(op, args, kwargs)
    if family == "native_dropout":
        return _dropout(run, given, share), False
    if family == "rrelu_with_noise":
        return _rrelu(run, given, share), False
    if _only_draws(op):
        result = run()
        if is_strided(result):
            share(family, result)
        return result, False
    before = device.random_state()
    result = run()
    return result, device.random_state() != before


def _only_draws(op: Any) -> bool:
    """A fused kernel, and anyone else's op, may also compute something, and its result would hide that."""
    return op.namespace == "aten" and not is_fused(op) and compat.op_gives_one_tensor(op)


def _dropout(run: Callable[[], Any], given: dict[str, Any], share: Sharer) -> Any:
    """Accelerators draw the mask inside one kernel, where the CPU calls `bernoulli_`."""
    output, mask = result = run()
    if given["train"] is not False and 0 < given["p"] < 1 and _took_another(share, "bernoulli", mask):
        overwrite(output, given["input"] * mask / (1 - given["p"]))
    return result


def _rrelu(run: Callable[[], Any], given: dict[str, Any], share: Sharer) -> Any:
    """It leaves the slopes that it drew in `noise`, for its backward pass."""
    if not given.get("training"):
        return run()
    operand, slopes = given["self"].clone(), given["noise"]
    output = run()
    if _took_another(share, "rrelu", slopes):
        overwrite(slopes, slopes.masked_fill(operand > 0, 1))  # the other side's fault, if it is not 1
        overwrite(output, operand * slopes)
    return output


def _took_another(share: Sharer, name: str, draw: torch.Tensor) -> bool:
    own = on_cpu(draw).clone()
    share(name, draw)
    return not torch.equal(own, on_cpu(draw))
