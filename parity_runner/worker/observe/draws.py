"""Ops that draw random numbers. The reference takes the candidate's draws, and computes the rest itself."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ..base import compat, devices
from ..base.tensors import is_real, is_strided, on_cpu, overwrite

# Called as share(name, draw). It records the draw, or overwrites it with the other side's.
Sharer = Callable[[str, torch.Tensor], None]

_NUMBERS = {float: torch.float64, int: torch.int64, bool: torch.int64} if compat.CAN_WATCH_OPS else {}
_LEFT_OUT = {"randint": {"low": 0}, "randint_like": {"low": 0}, "random": {"from": 0}}  # by some overloads
_FIRST_OPERAND = {
    "bernoulli": "p",
    "multinomial": "probabilities",
    "poisson": "rate",
    "_standard_gamma": "concentration",
    "_sample_dirichlet": "concentration",
}


def may_draw(op: Any) -> bool:
    return compat.op_has_tag(op, "nondeterministic_seeded")


def is_fused(op: Any) -> bool:
    """Whether the op has dropout built in, as attention and RNN kernels do. It draws only given a rate."""
    return any("dropout" in name for name in compat.op_argument_names(op))


def operands_of(op: Any, args: Sequence[Any], kwargs: Any) -> dict[str, torch.Tensor]:
    """The parameters of a random op, such as `p`. Sharing the draw would hide a difference in them."""
    family = compat.op_family(op)
    given = {**_LEFT_OUT.get(family, {}), **compat.op_defaults(op), **compat.op_arguments(op, args, kwargs)}
    first = given.pop("self", None)  # which otherwise only gives the shape
    if family == "native_dropout":
        given = {"p": 1 - given["p"]}  # as `bernoulli_` has it
    elif family == "rrelu_with_noise":
        given = {name: given[name] for name in ("lower", "upper")}
    elif family in _FIRST_OPERAND and _FIRST_OPERAND[family] not in given:
        given[_FIRST_OPERAND[family]] = _as_shares(first) if family == "multinomial" else first
    return {
        name: value if is_real(value) else torch.tensor(value, dtype=_NUMBERS[type(value)], device="cpu")
        for name, value in given.items()
        if (is_real(value) or type(value) in _NUMBERS) and name not in ("out", "pin_memory")
    }


def _as_shares(weights: torch.Tensor) -> torch.Tensor:
    values = on_cpu(weights).double()
    return (values / values.sum(-1, True)).to(weights.dtype)


def run_sharing_draws(
    run: Callable[[], Any], op: Any, args: Sequence[Any], kwargs: Any, share: Sharer, device: devices.Device
) -> tuple[Any, bool]:
    """The op's result, and whether it drew random numbers that could not be shared."""
    family, given = compat.op_family(op), compat.op_arguments(op, args, kwargs)
    if family == "native_dropout":
        return _dropout(run, given, share), False
    if family == "rrelu_with_noise":
        return _rrelu(run, given, share), False
    if only_draws(op):
        result = run()
        if is_strided(result):
            share(family, result)
        return result, False
    return device.run_noting_draws(run)


def only_draws(op: Any) -> bool:
    """Whether a random op's result is just its draw. A fused or third-party op may also compute."""
    return op.namespace == "aten" and not is_fused(op) and compat.op_gives_one_tensor(op)


def _dropout(run: Callable[[], Any], given: dict[str, Any], share: Sharer) -> Any:
    """Accelerators draw the mask inside one kernel, where the CPU calls `bernoulli_`."""
    output, mask = result = run()
    if given["train"] is not False and 0 < given["p"] < 1 and _took_another(share, "bernoulli", mask):
        overwrite(output, given["input"] * mask / (1 - given["p"]))
    return result


def _rrelu(run: Callable[[], Any], given: dict[str, Any], share: Sharer) -> Any:
    """RReLU leaves the slopes that it drew in `noise`, for its backward pass."""
    if not given.get("training"):
        return run()
    operand, slopes = given["self"].clone(), given["noise"]
    output = run()
    if _took_another(share, "rrelu", slopes):
        overwrite(slopes, slopes.masked_fill(operand > 0, 1))  # so a wrong slope there shows as a fault
        overwrite(output, operand * slopes)
    return output


def _took_another(share: Sharer, name: str, draw: torch.Tensor) -> bool:
    own = on_cpu(draw).clone()
    share(name, draw)
    return not torch.equal(own, on_cpu(draw))
