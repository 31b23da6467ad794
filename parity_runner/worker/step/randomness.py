"""Making two sides agree where the candidate's random draws cannot be replayed op by op."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from typing import Any, Callable, Iterator, Sequence, Tuple
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional

from ..base import compat
from ..base.tensors import overwrite

Rate = Tuple[torch.nn.Module, str, float]  # a module, its attribute and the value

_RATE = re.compile(r"drop|stochastic_depth")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_SAMPLERS: dict[str, Callable[[np.random.RandomState, int], Any]] = {
    "rand": lambda generator, count: generator.randint(0, 256, count) / 256,
    "randn": lambda generator, count: np.round(generator.standard_normal(count) * 32) / 32,
    "randperm": lambda generator, count: generator.permutation(count),
}


def switch_dropout_off(model: torch.nn.Module, only_fused: bool) -> list[Rate]:
    """Zero the dropout rates, and list them. Fused kernels draw where no op handler can see."""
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
    """For a rate that no module holds under a name that we know. `on_use` is told the function's name."""

    def switched_off(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        # The rate is the only float that these functions take by position.
        if kwargs.pop("dropout_p", 0) or any(isinstance(arg, float) and arg for arg in args):
            on_use(name)
        return original(*(0.0 if isinstance(arg, float) else arg for arg in args), **kwargs)

    places: list[tuple[Any, str]] = [(functional, "scaled_dot_product_attention")]
    places += [(owner, name) for owner in (torch, getattr(torch, "_VF", None)) for name in _RNNS]
    with contextlib.ExitStack() as undo:
        for owner, name in (place for place in places if hasattr(*place)):
            undo.enter_context(
                patch.object(owner, name, functools.partial(switched_off, name, getattr(owner, name)))
            )
        yield


def dropout_functions() -> list[str]:
    return [name for name in _DROPOUTS if hasattr(functional, name)]


def rate_of(args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    """`args` are those of one of the dropout functions, after its input."""
    return args[0] if args else kwargs.get("p", 0.5)


def is_active(dropout: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return args[1] if len(args) > 1 else kwargs.get("training", "alpha" not in dropout.__name__)


def _switched_off(rates_are_off: bool, dropout: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An idle dropout returns its very input, and an active one a new tensor. A later write shows which."""

    def without(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not is_active(dropout, args, kwargs) or not (rate_of(args, kwargs) or rates_are_off):
            return dropout(input, *args, **kwargs)
        return input if (args[2] if len(args) > 2 else kwargs.get("inplace")) else input.clone()

    return without


@contextlib.contextmanager
def portable_draws(seed: int, samplers_too: bool, rates_are_off: bool) -> Iterator[None]:
    """Switch functional dropout off, and have numpy draw for `torch.rand` and its like.

    The values lie on a grid that every dtype holds exactly. With `rates_are_off`, a rate of 0 may be ours.
    """
    counts: Counter[tuple[str, int]] = Counter()

    def sample(original: Callable[..., torch.Tensor], family: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        with compat.unobserved():
            result = original(*args, **kwargs)
        counts[family, result.numel()] += 1
        generator = np.random.RandomState(
            [seed % 2**32, result.numel() % 2**32, counts[family, result.numel()]]
        )
        with compat.unobserved():
            overwrite(
                result, torch.from_numpy(_SAMPLERS[family](generator, result.numel())).view(result.shape)
            )
        return result

    with contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, make(getattr(owner, name)))

        for name in _DROPOUTS:
            replace(functional, name, functools.partial(_switched_off, rates_are_off))
        for name in ("rand", "rand_like", "randn", "randn_like", "randperm") if samplers_too else ():
            family = name.replace("_like", "")
            replace(
                torch,
                name,
                functools.partial(lambda f, original: functools.partial(sample, original, f), family),
            )
        yield
