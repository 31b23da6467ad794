"""What the usual end-to-end checks say of a healthy net, and of the same net with one fault at a time."""

import copy
import logging
from typing import Any

import planted
import torch
from torch._dynamo.utils import same


def _results(
    model: torch.nn.Module, batch: torch.Tensor, dtype: torch.dtype, fault: Any = None
) -> list[torch.Tensor]:
    model = copy.deepcopy(model).to(dtype)
    if fault:
        planted.plant(model, planted.Fault(**fault))
    output = model(batch.to(dtype))
    planted.loss(output).backward()
    logits = output[0] if isinstance(output, tuple) else output
    return [logits.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def _is_close(actual: list[torch.Tensor], exact: list[torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(actual, [tensor.to(actual[0].dtype) for tensor in exact])
    except AssertionError:
        return False
    return True


def score(
    name: str, shape: list[int], dtype_name: str, faults: list[Any], threads: int | None
) -> dict[str, Any]:
    """True is an alarm. `same` wants a trusted run in the same dtype, and gets the net in channels_last."""
    logging.disable()
    torch.set_num_threads(threads or torch.get_num_threads())
    torch.manual_seed(0)
    dtype = getattr(torch, dtype_name)
    model = planted.build(name, shape).to(dtype)
    for module in model.modules():  # these checks cannot share random draws
        if isinstance(getattr(module, "p", None), float):
            module.p = 0.0  # type: ignore[assignment]
    batch = planted.inputs()[0].to(dtype)
    exact = _results(model, batch, torch.float64)
    trusted = _results(model, batch.contiguous(memory_format=torch.channels_last), dtype)

    def alarms(fault: Any) -> dict[str, bool]:
        actual = _results(model, batch, dtype, fault)
        return {"assert_close": not _is_close(actual, exact), "same": not same(trusted, actual, exact)}

    healthy = alarms(None)
    # An alarm at a fault means nothing from a check that also fails the healthy net.
    faulty = [alarms(fault) for fault in faults] if not all(healthy.values()) else []
    return {
        check: {"healthy": alarm, "faults": [each[check] for each in faulty]}
        for check, alarm in healthy.items()
    }
