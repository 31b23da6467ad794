"""The originals of ports.py: tiny public models, with varied weights. Also a model file."""

from collections import OrderedDict

import torch
from torch import nn

NAMES = ("llama", "bert", "bert_padded", "resnet")
WIDTH, HEADS, KEY_HEADS, INNER, LAYERS, VOCABULARY, LENGTH = 32, 4, 2, 56, 3, 90, 11
_latest = {}  # inputs() gets no arguments, so build() leaves it the batch


def _architecture(name: str) -> nn.Module:
    if name == "resnet":
        from torchvision.models.resnet import BasicBlock, Bottleneck

        def shortcut(before: int, after: int, stride: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after))

        blocks = BasicBlock(8, 8), BasicBlock(8, 16, 2, shortcut(8, 16, 2))
        layers = OrderedDict(
            conv1=nn.Conv2d(3, 8, 5, 2, 2, bias=False),
            bn1=nn.BatchNorm2d(8),
            relu=nn.ReLU(),
            maxpool=nn.MaxPool2d(3, 2, 1),
            layer=nn.Sequential(*blocks, Bottleneck(16, 8, 1, shortcut(16, 32, 1))),
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(32, 20),
        )
        return nn.Sequential(layers)
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY, "use_cache": False}
    sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "max_position_embeddings": 24}
    if name == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=KEY_HEADS))
    # A padding token would get no gradient, which the ports do not copy.
    return transformers.BertModel(transformers.BertConfig(**sizes, pad_token_id=None))


def batch_for(name: str, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    if name == "resnet":
        return {"input": torch.randn(3, 3, 24, 24, generator=generator)}
    tokens = torch.randint(1, VOCABULARY, (3, LENGTH), generator=generator)
    if name != "bert_padded":
        return {"input_ids": tokens}
    mask = (torch.arange(LENGTH) < torch.tensor([[8], [LENGTH], [5]])).long()
    return {"input_ids": tokens * mask, "attention_mask": mask}


def build(name: str, seed: int) -> nn.Module:
    model, generator = _architecture(name).eval(), torch.Generator().manual_seed(seed)
    for key, weight in model.state_dict().items():
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape, generator=generator)
        if weight.dim() > 1:
            weight.copy_(noise * (0.1 if "embed" in key else weight[0].numel() ** -0.5))
        else:
            weight.copy_((0.2 * noise).exp() if key.endswith(("weight", "running_var")) else 0.2 * noise)
    _latest.update(batch=batch_for(name, seed))
    return model


def inputs() -> dict[str, torch.Tensor]:
    return _latest["batch"]
