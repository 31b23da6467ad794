"""Whether a slip changed a model's function, by plain torch in float64. It uses nothing of parity_runner."""

import copy
import math
import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

# A change is the norm of a tensor's difference, over that of float32's own error in the original's tensor.
SHOWS = 20.0  # from here on, float32 shows it
SAME = 1e-5  # float64's own round-off is 2e-9
_UNIT = 2.0**-24
_OTHER_SEEDS = range(1, 65)

Results = dict[str, torch.Tensor]


class Broken(Exception):
    """The model raises, or gives a NaN or an infinity."""


def called(model: nn.Module, inputs: Any, seed: int = 0) -> Any:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def results_of(model: nn.Module, inputs: Any, dtype: torch.dtype) -> Results:
    """Of a copy: its outputs, the gradients of their random projection, and the buffers that it wrote."""
    try:
        model = nn.Module.to(copy.deepcopy(model), dtype)  # diffusers' own `to` warns
    except Exception as error:  # a slip in `__getattr__` can do that
        raise Broken from error
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    inputs = tree_map_only(
        torch.Tensor, lambda t: t.detach().to(dtype).requires_grad_() if t.is_floating_point() else t, inputs
    )
    leaves = {f"input {n}": t for n, t in enumerate(tree_leaves(inputs))} | dict(model.named_parameters())
    try:
        returned = called(model, tree_map_only(torch.Tensor, torch.clone, inputs))
        outputs = [t for t in tree_leaves(returned) if isinstance(t, torch.Tensor)]
        terms = [(t * _projection(t, n)).sum() for n, t in enumerate(outputs) if t.requires_grad]
        if terms:
            sum(terms).backward()
    except Exception as error:
        raise Broken(repr(error)) from error
    found = {f"output {n}": t for n, t in enumerate(outputs)}
    found |= {f"gradient of {name}": t.grad for name, t in leaves.items() if t.grad is not None}
    found |= {
        f"buffer {name}": t for name, t in model.named_buffers() if not t.equal(before.get(name, t + 1))
    }
    if not all(t.isfinite().all() for t in found.values()):
        raise Broken("not finite")
    return {name: t.detach().double() for name, t in found.items()}


def _projection(output: torch.Tensor, seed: int) -> torch.Tensor:
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def vary_constants(model: nn.Module) -> nn.Module:
    """In place, and alike for any two copies: zeros, ones and layer scales get values that hide nothing."""
    generator = torch.Generator().manual_seed(1)
    for tensor in weights_of(model).values():
        first = tensor.flatten()[0].item()
        spread = torch.rand(tensor.shape, generator=generator)
        if (tensor == first).all():
            tensor.copy_((spread - 0.5) * 0.4 if first == 0 else (spread + 0.5) * max(first, 0.3, key=abs))
    return model


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and running statistics, to write into. A tied one comes once."""
    statistics = [(name, t) for name, t in model.named_buffers() if ".running_" in name]
    return {name: t.detach() for name, t in [*model.named_parameters(), *statistics] if t.numel()}


class Judge:
    """A fresh model is judged as it is and with its constants varied. The larger change counts."""

    def __init__(self, original: nn.Module, inputs: Any, is_fresh: bool) -> None:
        self._inputs, self._is_fresh = inputs, is_fresh
        self._originals = [
            (results_of(model, inputs, torch.float64), results_of(model, inputs, torch.float32))
            for model in self._versions(original)
        ]

    def _versions(self, model: nn.Module) -> list[nn.Module]:
        return [model, vary_constants(copy.deepcopy(model))] if self._is_fresh else [model]

    def change(self, slipped: nn.Module, altered: Collection[str]) -> tuple[float, str]:
        """With its tensor. An `altered` weight is another variable, so its gradient is left out."""
        changes, left_out = [(0.0, "")], {f"gradient of {name}" for name in altered}
        for model, (exact, rounded) in zip(self._versions(slipped), self._originals, strict=True):
            results_of(model, self._inputs, torch.float32)  # it must not break there either
            found = results_of(model, self._inputs, torch.float64)
            for name in (exact.keys() | found.keys()) - left_out:
                changes.append((_change(found.get(name), exact.get(name), rounded.get(name)), name))
        return max(changes)


def _change(found: torch.Tensor | None, exact: torch.Tensor | None, rounded: torch.Tensor | None) -> float:
    if exact is None or rounded is None:
        return math.inf if found is not None and found.any() else 1.0
    if found is not None and found.shape != exact.shape:
        return math.inf
    noise = max((rounded - exact).norm().item(), _UNIT * exact.norm().item(), torch.finfo().tiny)
    if found is None:  # no gradient is not quite the same as one of zeros
        return max(exact.norm().item() / noise, 1.0)
    return (found - exact).norm().item() / noise


def differs_under_other_draws(original: nn.Module, slipped: nn.Module, inputs: Any) -> bool:
    """Another rate for dropping whole samples seldom changes which of a small batch's are dropped."""
    models = [copy.deepcopy(model) for model in (original, slipped)]
    for seed in _OTHER_SEEDS:
        with torch.no_grad():
            ours, theirs = (tree_leaves(called(model, copy.deepcopy(inputs), seed))[0] for model in models)
        if (ours - theirs).norm() > 1e-3 * ours.norm():
            return True
        if torch.get_rng_state().equal(torch.manual_seed(seed).get_state()):
            break  # it draws nothing
    return False


def truth_of(change: float) -> str:
    return "changed" if change >= SHOWS else "same" if change <= SAME else "faint"
