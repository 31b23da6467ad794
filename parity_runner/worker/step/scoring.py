"""The reference's side of generation: one plain pass for each prompt, with no padding and no cache."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import torch

from ..base import nest
from ..models.functions import argument_names, names_by_position
from ..models.text import is_encoder_decoder
from ..protocol.errors import SetupError
from ..protocol.tokens import Continuation

LOGITS, MASK, TOKENS = "logits", "attention_mask", "input_ids"
_DECODERS = "decoder_input_ids"
_NOT_OF_THE_PROMPT = ("labels", "use_cache", "decoder_attention_mask")


def prompts_in(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The batch as keywords. It always has a mask with its tokens, so that generate() does not guess one."""
    named = {**dict(zip(names_by_position(argument_names(model)), args)), **kwargs}
    if "0" in named:  # its forward takes any arguments
        named[getattr(model, "main_input_name", TOKENS)] = named.pop("0")
    prompts = {name: each for name, each in named.items() if name not in _NOT_OF_THE_PROMPT}
    if TOKENS in prompts and prompts.get(MASK) is None:
        prompts[MASK] = torch.ones_like(prompts[TOKENS])
    if TOKENS not in prompts and not is_encoder_decoder(model):
        raise SetupError(f"generate.tokens needs prompts as {TOKENS}, and the batch has {sorted(prompts)}.")
    if TOKENS in prompts and (prompts[TOKENS].dim() != 2 or prompts[TOKENS].shape != prompts[MASK].shape):
        raise SetupError(f"generate.tokens needs {TOKENS} and {MASK} of one shape, (prompts, tokens).")
    if TOKENS in prompts and not (prompts[MASK].numel() and bool((prompts[MASK] != 0).any(1).all())):
        raise SetupError("generate.tokens needs at least one token in each prompt.")
    return prompts


def rows_in(prompts: Mapping[str, Any]) -> int:
    return len(prompts[TOKENS] if TOKENS in prompts else nest.tensors_in(prompts)[0][1])


class Scoring:
    """Stands for the model. It returns the scores for all generated tokens, one prompt after another."""

    def __init__(
        self,
        model: Any,
        call: Callable[..., Any],
        generated: Sequence[Continuation],
        announce: Callable[[Continuation], None] = lambda continuation: None,
    ) -> None:
        """`announce` is called before each pass."""
        self._model, self._call, self._generated, self._announce = model, call, generated, announce
        self._taken = set(argument_names(model))
        if "**" in self._taken:  # a wrapper, such as an adapter's, hands on what the model inside takes
            inner = (each for each in model.modules() if hasattr(each, "generate"))
            self._taken.update(["use_cache"], *map(argument_names, inner))

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        prompts, scores = prompts_in(self._model, args, kwargs), []
        for each in self._generated:
            self._announce(each)
            output = self._call(**self._arguments(prompts, each))
            logits = output[LOGITS] if isinstance(output, Mapping) else nest.tensors_in(output)[0][1]
            scores.append(logits[0, -len(each.tokens) :])
        return {LOGITS: torch.cat(scores)}

    def _arguments(self, prompts: Mapping[str, Any], generated: Continuation) -> dict[str, Any]:
        own = _alone(prompts, generated.prompt)
        fed = torch.tensor([[*generated.start, *generated.tokens[:-1]]], dtype=torch.int64)
        fed = fed.to(nest.tensors_in(own)[0][1].device)
        if is_encoder_decoder(self._model):
            own[_DECODERS] = fed
        else:
            shape = own[TOKENS].shape
            own = {n: _longer(n, t, fed) if _is_by_token(t, shape) else t for n, t in own.items()}
        options = {"use_cache": False, "logits_to_keep": len(generated.tokens)}
        return {**own, **{name: each for name, each in options.items() if name in self._taken}}


def _is_by_token(value: Any, shape: torch.Size) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == shape


def _alone(prompts: Mapping[str, Any], row: int) -> dict[str, Any]:
    """One prompt, without its padding."""
    rows = rows_in(prompts)
    own = nest.mapped(dict(prompts), lambda name, t: t[row : row + 1] if t.dim() and len(t) == rows else t)
    if TOKENS not in own:
        return own
    shape, kept = own[TOKENS].shape, own[MASK][0] != 0
    return {name: each[:, kept] if _is_by_token(each, shape) else each for name, each in own.items()}


def _longer(name: str, values: torch.Tensor, fed: torch.Tensor) -> torch.Tensor:
    """An input with a value for each token, continued as generate() continues it."""
    more = values[:, -1:].expand_as(fed)
    if name == "position_ids":
        more = more + torch.ones_like(fed).cumsum(1)
    return torch.cat([values, (fed if name == TOKENS else more).to(values.dtype)], 1)
