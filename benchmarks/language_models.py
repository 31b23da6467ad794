"""A model file: a language model from the Hub, with a slip in its decoding or with int8 weights."""

import transformers

SLIPS = ("position", "mask", "cache")
FROM_TOKEN = 4  # the first generated token that a slip spoils
_loaded = []


def _with_methods(module, **methods):
    module.__class__ = type(type(module).__name__, (type(module),), methods)


def plant(model, slip):
    """Spoil the steps of decoding from FROM_TOKEN on. A plain pass, which has no cache, stays right."""
    prepare = type(model).prepare_inputs_for_generation

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        batch = prepare(self, input_ids, **kwargs)
        cache = next(each for each in batch.values() if isinstance(each, transformers.Cache))
        self.token = self.token + 1 if cache.get_seq_length() else 1
        if slip == "position" and self.token >= FROM_TOKEN and "position_ids" in batch:
            batch["position_ids"] = batch["position_ids"] - 1
        if slip == "mask" and self.token >= FROM_TOKEN:
            batch["attention_mask"] = batch["attention_mask"].clamp(min=1)
        if slip == "cache" and self.token == FROM_TOKEN:  # one stale entry, in one layer, for one prompt
            values = getattr(cache, "self_attention_cache", cache).layers[1].values
            values[-1, :, -1] = values[-1, :, -3]
        return batch

    _with_methods(model, prepare_inputs_for_generation=prepare_inputs_for_generation, token=0)
    if slip == "position" and model.config.is_encoder_decoder:  # T5's positions are relative
        attention = model.decoder.block[0].layer[0].SelfAttention
        bias = type(attention).compute_bias

        def compute_bias(self, *args, past_seen_tokens=0, **kwargs):
            seen = past_seen_tokens - (past_seen_tokens >= FROM_TOKEN - 1)
            return bias(self, *args, past_seen_tokens=seen, **kwargs)

        _with_methods(attention, compute_bias=compute_bias)
    return model


def build(name, slip=None, int8=False, wide=()):
    """With `int8`, the Linear layers that are named in `wide` stay as they are."""
    _loaded[:] = [name]
    is_encoder_decoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_encoder_decoder else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype="float32")
    if int8:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        def is_chosen(module, path):
            return type(module).__name__ == "Linear" and path not in ("lm_head", *wide)

        quantize_(model, Int8WeightOnlyConfig(), filter_fn=is_chosen)
    return plant(model, slip) if slip else model


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(_loaded[0])
