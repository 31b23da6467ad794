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
    """None unless an output has a score for each word of the vocabulary, at each of the batch's tokens."""
    vocabularies = {m.num_embeddings for m in placed.model.modules() if isinstance(m, torch.nn.Embedding)}
    given = nest.tensors_in(nest.packed(*placed.batch[:2]))
    integers = {name.rpartition(".")[2]: tensor for name, tensor in given if not is_inexact(tensor)}
    for key in (Key(ROOT, 0, "output", name) for name in ("logits", "0", "1")):
        theirs = plain.get(key)
        if theirs is None or key not in ours or theirs.dim() != 3 or theirs.shape != ours[key].shape:
            continue
        places = theirs.shape[:2]
        if theirs.size(2) in vocabularies and any(tensor.shape == places for tensor in integers.values()):
            mask = integers.get("decoder_" * ("decoder_input_ids" in integers) + "attention_mask")
            counted = torch.ones(places) > 0 if mask is None or mask.shape != places else mask != 0
            changed = theirs.double().argmax(2) != ours[key].cpu().argmax(2)
            return TopTokens(int((changed & counted).sum()), int(counted.sum()))
    return None
