"""Small models of transformers' own classes, and prompts of several lengths."""

import pytest
import torch

from parity_runner import compare

transformers = pytest.importorskip("transformers")

_TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_BART = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
_ENCODER_DECODERS = {
    "t5": {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "bart": {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in _BART.items()},
}


def tiny(kind="llama", **changes):
    torch.manual_seed(0)
    if kind in _ENCODER_DECODERS:
        sizes = {**_TOKENS, "d_model": 32, "decoder_start_token_id": 0, **_ENCODER_DECODERS[kind]}
        return transformers.AutoModelForSeq2SeqLM.from_config(
            transformers.AutoConfig.for_model(kind, **sizes)
        )
    config = transformers.AutoConfig.for_model(
        kind, **{**_TOKENS, **_DECODER, "initializer_range": 0.1, **changes}
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def prompts(on_the_left=True):
    """They have 9, 4 and 7 tokens."""
    mask = (torch.arange(9) >= torch.tensor([[0], [5], [2]])).long()
    mask = mask if on_the_left else mask.flip(1)
    tokens = torch.randint(3, 96, (3, 9), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens * mask, "attention_mask": mask}


def generated(model, args=None, batch=None, tokens=6, **keys):
    batch = prompts(not model.config.is_encoder_decoder) if batch is None else batch
    report = compare(model, batch, generate={"tokens": tokens, "args": args or {}}, **keys)
    report.row = report.runs.iloc[0]
    return report


def with_methods(module, **methods):
    module.__class__ = type(type(module).__name__, (type(module),), methods)


def changing_output(model, name, change):
    """`change` gets the output of that layer, and returns another."""
    layer = model.get_submodule(name)
    forward = type(layer).forward
    with_methods(layer, forward=lambda self, x: change(forward(self, x)))
    return model


def storing_keys(model, stored):
    """The second layer's cache keeps its keys as `stored` gives them."""
    attention = model.model.layers[1].self_attn
    forward = type(attention).forward

    def storing(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        for cache in (each for each in kwargs.values() if hasattr(each, "layers")):
            cache.layers[1].keys = stored(cache.layers[1].keys)
        return output

    with_methods(attention, forward=storing)
    return model
