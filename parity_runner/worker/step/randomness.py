"""Making two sides agree where the candidate's random draws cannot be replayed op by op."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from typing import Any, Callable, Iterator, Sequence, Tuple

import numpy as np
import torch
from torch.nn import functional

from ..base import compat
from ..base.patching import wrapping
from ..base.tensors import overwrite

Rate = Tuple[torch.nn.Module, str, float]  # a module, its attribute and the value

_RATE = re.compile(r"drop|stochastic_depth")
ATTENTION = "scaled_dot_product_attention"
DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_SAMPLERS: dict[str, Callable[[np.random.RandomState, int], Any]] = {
    "rand": lambda generator, count: generator.randint(0, 256, count) / 256,
    "randn": lambda generator, count: np.round(generator.standard_normal(count) * 32) / 32,
    "randperm": lambda generator, count: generator.permutation(count),
}


def switch_dropout_off(model: torch.nn.Module, only_fused: bool) -> list[Rate]:
    """Zero the dropout rates, and list them. `only_fused` limits that to attention and RNN layers."""
    rates = []
    for module in model.modules():
        kind = type(module).__name__.lower()
        if only_fused and not (isinstance(module, torch.nn.RNNBase) or "attention" in kind):
            continue
        for name, value in list(vars(module).items()):
            is_rate = _RATE.search(name) or (name == "p" and re.search("drop|stochastic", kind))
            if is_rate and isinstance(value, float) and 0 < value < 1:
                setattr(module, name, 0.0)
                rates.append((module, name, value))
        # Attention layers often keep their rate in a Dropout that they never call.
        for child in module.children() if only_fused else ():
            rates += switch_dropout_off(child, False) if isinstance(child, torch.nn.Dropout) else []
    return rates


@contextlib.contextmanager
def without_fused_dropout(on_use: Callable[[str], None]) -> Iterator[None]:
    """Zero the rate in calls of attention and RNN functions, where `switch_dropout_off` missed it.

    `on_use` is told the name of each function that was given a rate.
    """

    def switched_off(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        # The rate is the only float that these functions take by position.
        if kwargs.pop("dropout_p", 0) or any(isinstance(arg, float) and arg for arg in args):
            on_use(name)
        return original(*(0.0 if isinstance(arg, float) else arg for arg in args), **kwargs)

    attention = {ATTENTION: functools.partial(switched_off, ATTENTION)}
    rnns = {name: functools.partial(switched_off, name) for name in _RNNS}
    with wrapping(functional, attention), wrapping(torch, rnns), wrapping(getattr(torch, "_VF", None), rnns):
        yield


def rate_of(args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    """`args` are those of one of the dropout functions, after its input."""
    return args[0] if args else kwargs.get("p", 0.5)


def is_active(dropout: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return args[1] if len(args) > 1 else kwargs.get("training", "alpha" not in dropout.__name__)


@contextlib.contextmanager
def portable_draws(seed: int, samplers_too: bool, rates_are_off: bool) -> Iterator[None]:
    """Switch functional dropout off, and have numpy draw for `torch.rand` and its like.

    The values lie on a grid that every dtype holds exactly. `rates_are_off` says that we have zeroed the
    modules' rates, so that a dropout with a rate of 0 counts as active.
    """
    counts: Counter[tuple[str, int]] = Counter()

    def keep_all(dropout: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """An idle dropout returns its input and an active one a new tensor, which a later write can tell."""
        if not is_active(dropout, args, kwargs) or not (rate_of(args, kwargs) or rates_are_off):
            return dropout(input, *args, **kwargs)
        return input if (args[2] if len(args) > 2 else kwargs.get("inplace")) else input.clone()

    def sample(family: str, original: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if compat.makes_fake_tensors():  # as when Inductor traces its own patterns, at its first compilation
            return original(*args, **kwargs)
        with compat.unobserved():
            result = original(*args, **kwargs)
        size = result.numel()
        counts[family, size] += 1
        generator = np.random.RandomState([seed % 2**32, size % 2**32, counts[family, size]])
        with compat.unobserved():
            overwrite(result, torch.from_numpy(_SAMPLERS[family](generator, size)).view(result.shape))
        return result

    names = ("rand", "rand_like", "randn", "randn_like", "randperm") if samplers_too else ()
    samplers = {name: functools.partial(sample, name.replace("_like", "")) for name in names}
    with wrapping(functional, dict.fromkeys(DROPOUTS, keep_all)), wrapping(torch, samplers):
        yield
