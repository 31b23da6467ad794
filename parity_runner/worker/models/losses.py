"""Losses made of few and ordinary ops, since a young backend has few kernels.

In a step, outputs of 16 bits reach them in float32: see `step/loss.py`.
"""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any, Mapping

import torch
from torch.nn import functional


def classification_loss(output: Any, labels: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, summed over the heads: an auxiliary head that is left out gets no gradient."""
    heads = [head for head in output if head is not None] if isinstance(output, (tuple, list)) else [output]
    losses = [functional.cross_entropy(head.flatten(1) if head.dim() > 2 else head, labels) for head in heads]
    return reduce(operator.add, losses)


def logits_loss(output: Any, labels: torch.Tensor) -> torch.Tensor:
    """Cross-entropy of a Hugging Face output, whose own loss would cast float64 logits to float32."""
    logits = output["logits"] if isinstance(output, Mapping) else output[0]
    return functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))


def detection_loss(output: Mapping[str, torch.Tensor], _targets: None) -> torch.Tensor:
    return reduce(operator.add, output.values())


BUILT_IN = (classification_loss, logits_loss, detection_loss)
