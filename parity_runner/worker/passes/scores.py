"""Finding the output that scores a vocabulary, and comparing two runs' log-probs in it."""

from __future__ import annotations

import math
from typing import Iterator, Mapping, NamedTuple, Sequence

import torch

from ..base import nest
from ..base.tensors import is_inexact, is_real, on_cpu
from ..protocol.keys import Key
from ..protocol.tokens import Continuation, TokenRow
from ..step.placed_model import PlacedModel
from ..step.scoring import LOGITS, MASK

_AT_A_TIME = 1 << 19  # scores: few enough to stay in the cache


class Scores(NamedTuple):
    """Where a step's outputs score a vocabulary. The lists have an entry for each position that counts."""

    key: Key
    rows: list[int]  # of the output, with all its dimensions but the last made one
    prompts: list[int]
    positions: list[int]
    chosen: list[int] | None = None  # the generated tokens

    def of(self, output: torch.Tensor) -> Iterator[torch.Tensor]:
        """The scores in float64, a few positions at a time."""
        flat = output.reshape(-1, output.size(-1))
        for rows in torch.tensor(self.rows).split(max(1, _AT_A_TIME // flat.size(1))):
            yield flat[rows].double()


def find_scores(
    placed: PlacedModel, outputs: Mapping[Key, torch.Tensor], generated: Sequence[Continuation]
) -> Scores | None:
    """An output counts if it is as wide as a table of embeddings, and has a row for each token or sample."""
    floats = [key for key, tensor in outputs.items() if key.role == "output" and is_real(tensor)]
    if generated:
        return _of_generated(floats[0], generated)
    tables = [m for m in placed.model.modules() if isinstance(m, torch.nn.Embedding)]
    given = nest.tensors_in(nest.packed(*placed.batch[:2]))
    integers = {name.rpartition(".")[2]: t for name, t in given if not is_inexact(t) and t.numel()}
    mask = integers.get("decoder_" * ("decoder_input_ids" in integers) + MASK)
    for key in sorted(floats, key=lambda key: key.name != LOGITS):
        shape, vocabularies = outputs[key].shape, {table.num_embeddings for table in tables}
        if key.name != LOGITS:  # it could be a hidden state
            vocabularies -= {table.embedding_dim for table in tables}
        if len(shape) not in (2, 3) or shape[-1] not in vocabularies:
            continue
        places = shape[:-1]
        # A table of two token types is no vocabulary, though a classifier may have two labels.
        for tokens in (each for each in integers.values() if 1 < int(each.max()) < shape[-1]):
            if tokens.shape == places:
                is_masked = mask is not None and mask.shape == places
                return _of_counted(key, mask != 0 if mask is not None and is_masked else tokens == tokens)
            if tokens.dim() == 2 and len(tokens) == places[0] == places.numel():  # the last token's alone
                return _of_counted(key, tokens[:, -1:] == tokens[:, -1:])
    return None


def _of_generated(key: Key, generated: Sequence[Continuation]) -> Scores:
    prompts = [each.prompt + 1 for each in generated for _ in each.tokens]
    positions = [place for each in generated for place in range(1, len(each.tokens) + 1)]
    chosen = [token for each in generated for token in each.tokens]
    return Scores(key, list(range(len(chosen))), prompts, positions, chosen)


def _of_counted(key: Key, counted: torch.Tensor) -> Scores | None:
    counted = counted.long().view(-1, counted.size(-1))
    rows = counted.view(-1).nonzero().view(-1)
    prompts = [row // counted.size(1) + 1 for row in rows.tolist()]
    return Scores(key, rows.tolist(), prompts, counted.cumsum(1).view(-1)[rows].tolist()) if prompts else None


def kl_divergence(log_probs: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """For each row, as the sum of p(q/p - 1 - log(q/p)). The usual terms would cancel to their round-off."""
    gaps, chances = (log_probs - true).masked_fill(true == -math.inf, 0), true.exp()
    excess = torch.where(
        (gaps < 1) & (chances > 0), chances * torch.expm1(gaps.clamp(max=1)), log_probs.exp() - chances
    )
    return (excess - chances * gaps).sum(1)


def token_rows(
    scores: Scores, theirs: torch.Tensor, ours: torch.Tensor, rounded: torch.Tensor | None
) -> list[TokenRow]:
    """`rounded` is our output with round-off added. Positions where ours has NaNs are left out."""
    runs = [scores.of(on_cpu(output)) for output in (ours, theirs, rounded) if output is not None]
    rows: list[TokenRow] = []
    for parts in zip(*runs):
        true, candidate, *others = (part.log_softmax(1) for part in parts)
        span = slice(len(rows), len(rows) + len(true))
        chosen = torch.tensor(scores.chosen[span]) if scores.chosen else candidate.argmax(1)
        columns = [scores.prompts[span], scores.positions[span], chosen.tolist()]
        columns += [_at(chosen, each).tolist() for each in (candidate, true)]
        for other in (candidate, *others):
            gaps = _at(chosen, other) - _at(chosen, true)
            columns += [_largest_for_nan(each).tolist() for each in (kl_divergence(other, true), gaps.abs())]
            columns.append([bool(each) for each in (other.argmax(1) == true.argmax(1)).tolist()])
        rows += [TokenRow(*cells) for cells in zip(*columns)]  # type: ignore[arg-type]
    return [row for row in rows if not math.isnan(row.reference_log_prob)]


def _at(tokens: torch.Tensor, log_probs: torch.Tensor) -> torch.Tensor:
    return log_probs.gather(1, tokens.view(-1, 1)).view(-1)


def _largest_for_nan(values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values != values, math.inf)
