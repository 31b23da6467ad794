"""A model file: small transformers models. `slip` drops a collective in the second layer."""

from typing import Any

import torch
import torch.distributed as dist
import transformers

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "use_cache": False}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, **HEADS),
    "tied_llama": lambda: transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=4),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **SIZES, **HEADS, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32
    ),
}


def build(way: str = "llama", slip: str | None = None) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[way](), experts_implementation="eager")
    layer = model.model.layers[1]
    if slip == "all_reduce":
        layer.self_attn.register_forward_pre_hook(lambda *given: skip_the_next_sum())
    if slip == "reduce_scatter":
        layer.register_forward_pre_hook(lambda *given: keep_own_gradients(layer))
    return model


def skip_the_next_sum() -> None:
    if dist.is_initialized():
        from torch.distributed import _functional_collectives as collectives

        real = collectives.all_reduce

        def skipped(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            collectives.all_reduce = real
            return tensor.clone()

        collectives.all_reduce = skipped


class OwnShare:
    """In place of FSDP's reduce-scatter, each rank keeps its shard of its own gradient."""

    def allocate(self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, **options: Any
    ) -> None:
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


def keep_own_gradients(layer: Any) -> None:
    if dist.is_initialized():
        layer.set_custom_reduce_scatter(OwnShare())


def inputs() -> dict[str, torch.Tensor]:
    tokens = torch.randint(SIZES["vocab_size"], (4, 12))
    return {"input_ids": tokens, "labels": tokens}


def loss(output: Any) -> torch.Tensor:
    return output.loss
