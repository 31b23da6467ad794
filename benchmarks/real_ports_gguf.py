"""A Llama checkpoint as a GGUF file, for real_ports.py. It has no tokenizer, since the batch holds tokens."""

from pathlib import Path

import gguf
import transformers


def write_gguf(name: str, path: Path, kind: str = "F32", fault: str | None = None) -> None:
    """`kind` is the type of the matrices, such as F16 or Q8_0."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(1e-6 if fault == "epsilon" else config.rms_norm_eps)
    writer.add_rope_freq_base(1e4 if fault == "rope_base" else config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for own, weight in model.named_parameters():
        array = weight.detach().numpy()
        if ("q_proj" in own or "k_proj" in own) and fault != "rope_order":
            # transformers rotates a head's two halves together, and llama.cpp its neighbouring channels.
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        stored = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        theirs = names.get_name(own, try_suffixes=[".weight"])
        writer.add_tensor(theirs, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
