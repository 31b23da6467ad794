"""Training loops as people write them for a GPU, under `watch`: as they are, and with a wrong gradient."""

import contextlib
import warnings
from dataclasses import dataclass, field
from typing import Any

import gpu_models
import torch
import torchvision
from torch import nn

from parity_runner import Report, watch

MODELS = ("resnet18", "llama", "encoder", "lstm")


@dataclass(frozen=True)
class Loop:
    autocast: torch.dtype | None = None
    adamw: dict[str, bool] = field(default_factory=dict)
    matmul_precision: str = "highest"


LOOPS = {
    "float32": Loop(),
    "TF32": Loop(matmul_precision="high"),
    "bfloat16 autocast, fused": Loop(torch.bfloat16, {"fused": True}),
    "float16 autocast, scaler": Loop(torch.float16),
    "float16 autocast, scaler, fused": Loop(torch.float16, {"fused": True}),
}


class TooSteep(torch.autograd.Function):
    """Its gradient is 10% too large, except in float64."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad if grad.dtype == torch.float64 else grad * 1.1


class Head(nn.Module):
    def __init__(self, is_faulty: bool) -> None:
        super().__init__()
        self.is_faulty = is_faulty

    def forward(self, output: Any) -> torch.Tensor:
        scores = output if torch.is_tensor(output) else output[0]
        return (TooSteep.apply(scores) if self.is_faulty else scores).flatten(0, -2)


def _model_and_batch(name: str) -> tuple[nn.Module, torch.Tensor]:
    if name == "resnet18":
        return torchvision.models.resnet18(), torch.randn(8, 3, 64, 64)
    build, inputs = gpu_models.MODELS[name]
    return build(), inputs()[0]


def watched(name: str, loop: Loop, is_faulty: bool, device: str) -> Report:
    """Of the third step, when the optimizer has a state."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    body, batch = _model_and_batch(name)
    model, batch = nn.Sequential(body, Head(is_faulty)).to(device), batch.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **loop.adamw)
    kind = torch.device(device).type
    scaler = torch.amp.GradScaler(kind, init_scale=256, enabled=loop.autocast == torch.float16)
    with contextlib.ExitStack() as stack:
        torch.set_float32_matmul_precision(loop.matmul_precision)
        stack.callback(torch.set_float32_matmul_precision, "highest")
        watcher = stack.enter_context(watch(model, at_steps=[3]))
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(kind, loop.autocast, enabled=loop.autocast is not None):
                scores = model(batch)
                loss = nn.functional.cross_entropy(scores, torch.randint(8, (len(scores),), device=device))
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    return watcher.reports[0]
