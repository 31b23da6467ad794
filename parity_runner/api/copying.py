"""A copy of the caller's model that shares no weight with it, or the reason why there is none."""

import copy
from typing import Any

import torch

from ..worker.base import compat, nest
from ..worker.models.closure import Reach
from ..worker.models.functions import adopt_closures, functions_in
from ..worker.protocol.errors import SetupError

Memo = dict[int, Any]  # as `copy.deepcopy` keeps it: each copy, by the id of its original


def model_copy(model: torch.nn.Module) -> torch.nn.Module:
    """A deep copy on the CPU. Functions that its modules hold still close over the original modules."""
    return _copied(model, {}).cpu()


def copies_with_closures(model: torch.nn.Module, loss: Any) -> tuple[torch.nn.Module, Any]:
    """Copy the model and the loss, and make the closures in both refer to the copies.

    deepcopy shares functions, so `lambda x: self.fc(x)` in a copy would still use the original's weights.
    """
    memo: Memo = {}
    duplicate = _copied(model, memo)
    for module, name, function in functions_in(duplicate):
        vars(module)[name] = _on_copies(function, memo)
    loss = _on_copies(loss, memo)
    adopt_closures(duplicate)
    return duplicate.cpu(), loss


def _on_copies(function: Any, memo: Memo) -> Any:
    """The function, rebound to copies of the modules and trained tensors that it closes over."""
    reach, copies = Reach(function), set(map(id, memo.values()))
    for name, each in reach.found:
        if id(each) in memo or id(each) in copies:
            continue
        if isinstance(each, torch.nn.Module):
            _copied(each, memo, name)
        elif each.requires_grad:
            memo[id(each)] = (
                each.detach().clone().requires_grad_() if each.grad_fn else copy.deepcopy(each, memo)
            )
    return reach.rebound(memo)


def _copied(model: torch.nn.Module, memo: Memo, name: str = "") -> torch.nn.Module:
    # deepcopy refuses tensors that are in a graph, as weight_norm and cached activations leave behind.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    in_graph = [t for _, t in nest.tensors_in(attributes) if t.grad_fn and id(t) not in memo]
    memo |= {id(t): t.detach().clone() for t in in_graph}
    memo |= {id(value): value for value in attributes if compat.is_op(value)}
    # torch.func.functional_call puts tensors that are in a graph in the parameters' places.
    memo |= {id(p): torch.nn.Parameter(memo[id(p)]) for p in model.parameters() if p.grad_fn}
    # A model on the meta device may serve `functional_call`. NaNs show if its own weights are read after all.
    memo |= {id(t): _unusable_like(t) for t in (*model.parameters(), *model.buffers()) if t.is_meta}
    prepared = dict(memo)
    try:
        duplicate = copy.deepcopy(model, memo)
    except Exception as error:
        raise SetupError(_why_not(model, name, prepared, error)) from None
    for original, copied in zip(model.parameters(), duplicate.parameters(), strict=True):
        if copied.grad_fn:  # a scripted module's copy is a clone, whose gradient would go to the original
            copied.detach_().requires_grad_()
        # deepcopy drops a parameter's attributes, such as a flag that the forward pass reads.
        vars(copied).update({k: v for k, v in vars(original).items() if type(v) in nest.PLAIN} | vars(copied))
        if not compat.hooks_of(copied) and not compat.accumulation_hooks_of(copied):
            compat.copy_gradient_hooks(original, copied)
    for original_module, copied_module in zip(model.modules(), duplicate.modules(), strict=True):
        compat.copy_compilation(original_module, copied_module)
        for hook, state in compat.communication_hooks_of(original_module):
            copied_module.register_comm_hook(state, hook)  # type: ignore[operator]
    return duplicate


def _unusable_like(tensor: torch.Tensor) -> torch.Tensor:
    values = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")
    return torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values


def _why_not(model: torch.nn.Module, name: str, memo: Memo, error: Exception) -> str:
    """A message that names the innermost attribute on which deepcopy fails."""
    path, value, enclosing = name, model, {id(model): model}
    while step := next(((n, each) for n, each in _parts_of(value) if _refuses(each, memo | enclosing)), None):
        path, value = path + step[0], step[1]
        enclosing[id(value)] = value
    reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    culprit = f"its attribute `{path.lstrip('.')}`, a {type(value).__name__}" if path else "its class"
    return (
        f"Each side needs a copy of the model, and copy.deepcopy fails on {culprit} ({reason}). "
        "If the forward pass does not need that, set it to None for the comparison. Or else give its "
        "holder a `__deepcopy__` that shares it, or use a model file, which each side builds for itself."
    )


def _parts_of(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    parts = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        for registry in ("_modules", "_parameters", "_buffers"):
            parts |= dict(parts.pop(registry).items())
    elif hasattr(value, "__self__"):
        parts = {"__self__": value.__self__}
    return [(f".{name}", item) for name, item in parts.items()]


def _refuses(value: Any, memo: Memo) -> bool:
    try:
        copy.deepcopy(value, memo)
    except Exception:
        return True
    return False
