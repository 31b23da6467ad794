"""Seeds every generator that a constructor or an inputs() might draw from."""

from __future__ import annotations

import random

import numpy as np
import torch


def seed_of_step(seed: int, step: int) -> int:
    """A long stride, so that jobs with neighbouring seeds share no batch."""
    return (seed + 1_000_003 * (step - 1)) % 2**32


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        torch.manual_seed(seed)
    except RuntimeError:  # a kernel has broken the GPU, and a reference on the CPU must still run
        torch.default_generator.manual_seed(seed)
