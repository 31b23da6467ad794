"""Whether a language model's two sides would choose the same tokens."""

from __future__ import annotations

from typing import Mapping

import torch

from ..base import nest
from ..base.recording import Recording
from ..base.tensors import is_inexact
from ..protocol.keys import ROOT, Key
from ..protocol.messages import TopTokens
from ..step.placed_model import PlacedModel


def top_tokens(placed: PlacedModel, plain: Recording, ours: Mapping[Key, torch.Tensor]) -> TopTokens | None:
    """How many top tokens differ. None unless an output has the shape (batch, tokens, vocabulary)."""
    tables = [m for m in placed.model.modules() if isinstance(m, torch.nn.Embedding)]
    given = nest.tensors_in(nest.packed(*placed.batch[:2]))
    integers = {name.rpartition(".")[2]: tensor for name, tensor in given if not is_inexact(tensor)}
    for key in (Key(ROOT, 0, "output", name) for name in ("logits", "0", "1")):
        theirs = plain.get(key)
        if theirs is None or key not in ours or theirs.dim() != 3 or theirs.shape != ours[key].shape:
            continue
        places, vocabularies = theirs.shape[:2], {table.num_embeddings for table in tables}
        if key.name != "logits":  # it could be a hidden state
            vocabularies -= {table.embedding_dim for table in tables}
        if theirs.size(2) in vocabularies and any(tensor.shape == places for tensor in integers.values()):
            mask = integers.get("decoder_" * ("decoder_input_ids" in integers) + "attention_mask")
            counted = torch.ones(places) > 0 if mask is None or mask.shape != places else mask != 0
            candidate, reference = _top(theirs), _top(ours[key])
            changed, counted = candidate != reference, counted & (reference >= 0)
            return (
                TopTokens(int((changed & counted).sum()), int(counted.sum())) if bool(counted.any()) else None
            )
    return None


def _top(scores: torch.Tensor) -> torch.Tensor:
    """The best token at each position, or -1 where there are NaNs."""
    scores = scores.cpu().double()
    return scores.argmax(2).masked_fill((scores != scores).sum(2) > 0, -1)
