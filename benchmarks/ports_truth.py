"""What plain float64 says of a port: whether a slip matters, and which tensors are the same."""

import copy
import functools
import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
import ports_originals
import torch
from ports_models import Plan, Port

CLEARLY = 10  # times the healthy port's own round-off
_NEAR = 3e-6  # transformers computes norms and rotary tables in float32, even for a float64 model


@functools.cache
def original(name, seed):
    return ports_originals.build(name, seed)


def port_of(name, seed, slips=(), dtype=torch.float32, folds=False):
    return Port(name, Plan(original(name, seed).state_dict(), slips, folds)).to(dtype)


def batch_of(name, seed, dtype=torch.float32):
    batch = ports_originals.batch_for(name, seed)
    return {key: each.to(dtype) if each.is_floating_point() else each for key, each in batch.items()}


def _results(name, seed, slips, dtype):
    """The outputs without padding, and the weights' gradients, each as one vector."""
    port, batch = port_of(name, seed, slips, dtype), batch_of(name, seed, dtype)
    valid = batch["attention_mask"].bool() if "attention_mask" in batch else ...
    flat = torch.cat([(x[valid] if x.dim() == 3 else x).flatten() for x in port(**batch).values()])
    flat.backward(torch.randn(flat.shape, generator=torch.Generator().manual_seed(0)).to(dtype))
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in port.parameters()]
    return flat.detach().double(), torch.cat([each.flatten() for each in gradients]).double()


@functools.cache
def _healthy(name, seed, dtype):
    return _results(name, seed, (), dtype)


def effect(name, seed, slips, dtype, on_gradients):
    """How far the slips move the results in float64, as a multiple of what `dtype` moves them."""
    sides = _healthy(name, seed, torch.float64), _healthy(name, seed, dtype)
    exact, rounded, slipped = (
        each[on_gradients] for each in (*sides, _results(name, seed, slips, torch.float64))
    )
    return float((slipped - exact).norm() / (rounded - exact).norm())


def _leaves(value):
    named = value.items() if isinstance(value, Mapping) else ()
    items = [each for _, each in named] or (value if isinstance(value, list | tuple) else [value])
    return [(str(name), x) for name, x in (*enumerate(items), *named) if torch.is_tensor(x)]


def tensors_of(model, batch):
    """Every tensor of a forward pass and every weight, under the labels of pairs.parquet."""
    found, calls, paths = dict(model.state_dict()), Counter(), {m: n for n, m in model.named_modules()}

    def note(module, role, value):
        calls[module, role] += 1
        call = paths[module] + (f" #{calls[module, role]}" if calls[module, role] > 1 else "")
        for name, x in _leaves(value):
            found[f"{call or '(root)'} ({role}{'' if name == '0' else f' {name}'})"] = x.clone()

    hooks = [m.register_forward_pre_hook(lambda m, args: note(m, "input", args)) for m in paths]
    hooks += [m.register_forward_hook(lambda m, args, out: note(m, "output", out)) for m in paths]
    if isinstance(model, Port):
        model.plan.seen = lambda part, label, x: found.update({f"{paths[part]} ({label})": x})
    with torch.no_grad():
        found.update(_leaves(model(**batch)))
    for hook in hooks:
        hook.remove()
    return found


@functools.cache
def originals_tensors(name, seed):
    found = tensors_of(copy.deepcopy(original(name, seed)).double(), batch_of(name, seed, torch.float64))
    # For a torch port, the table may call the original's outputs by the port's names.
    return {**found, "scores": found["0"], "states": found["0"], "summary": found.get("1")}


def dump_of(name, seed, slips, dtype, is_coarse=False, is_alone=False):
    """What an engine would write, by what each array is."""
    port, batches, arrays = port_of(name, seed, slips, dtype), [batch_of(name, seed, dtype)], {}
    if is_alone:
        lengths = batches[0]["attention_mask"].sum(1) if "attention_mask" in batches[0] else [None] * 3
        key, samples = next(iter(batches[0].items()))
        batches = [{key: samples[n : n + 1, :length]} for n, length in enumerate(lengths)]
    wanted = r"(entry|exit|stages\.\d) \(output\)" if is_coarse else r"[^(].* \((?!input).*\)"
    for number, batch in enumerate(batches):
        for label, x in tensors_of(port, batch).items():
            if re.fullmatch(wanted, label):
                arrays[f"{label} of batch {number}"] = x
    return arrays


def copies_of(name, arrays):
    """That name, and then those of the arrays with the very same values."""
    yield name
    yield from (other for other, each in arrays.items() if other != name and torch.equal(each, arrays[name]))


def share_values(a, b):
    """Whether all of one tensor's values are in the other. A layout, a fusion or a cut keeps that so."""
    a, b = (np.unique(each.detach().double().numpy()) for each in (a, b))
    few, many = sorted((a, b), key=len)
    after = np.searchsorted(many, few).clip(1, len(many) - 1)
    gaps = np.minimum(abs(many[after] - few), abs(many[after - 1] - few))
    return bool(np.mean(gaps <= _NEAR * abs(many).max()) > 0.99)
