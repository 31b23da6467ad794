"""A batch of prompts from a text file."""

from __future__ import annotations

from typing import Any

import torch

from ..protocol.error_hints import as_setup_error
from ..protocol.errors import SetupError
from .data import rows_for
from .source import JobAtStep
from .tensor_files import existing_path


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def pads_on_the_left(model: Any, job: JobAtStep) -> bool:
    """A decoder's generate() goes on from the last position of each row."""
    return job.generate.tokens is not None and not is_encoder_decoder(model)


def tokenized_prompts(tokenizer: Any, model: Any, job: JobAtStep) -> dict[str, torch.Tensor]:
    """One prompt on each line: all of them, or `batch_size` of them. They are padded, and never cut."""
    path, size = existing_path(job.data.path, "data.path"), job.batch_size
    with as_setup_error(f"Cannot read {path} as UTF-8 text"):
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    prompts = [line for line in lines if line.strip()]
    if len(prompts) < (size or 1):
        raise SetupError(f"The batch needs {size or 1} or more prompts, and {path} has {len(prompts)}.")
    with as_setup_error(f"The tokenizer fails on the prompts in {path}"):
        if getattr(tokenizer, "pad_token", "") is None:  # as in most decoders; the mask hides it anyway
            tokenizer.pad_token = tokenizer.eos_token
        if pads_on_the_left(model, job):
            tokenizer.padding_side = "left"
        chosen = [prompts[row] for row in rows_for(job, len(prompts))]
        inputs = dict(tokenizer(chosen, padding=True, return_tensors="pt"))
    length, longest = inputs["input_ids"].size(1), getattr(tokenizer, "model_max_length", None)
    if longest and length > longest:
        raise SetupError(f"A prompt in {path} has {length} tokens, and the model takes at most {longest}.")
    return inputs
