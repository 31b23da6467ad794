"""A small decoder, written in several ways. `slip` puts a wrong factor in one block's formula."""

import torch
from torch import nn

WIDTH, HEADS = 32, 2


class Attention(nn.Module):
    def __init__(self, fused=False, tile=None, slip=0.0):
        super().__init__()
        self.fused, self.tile, self.slip = fused, tile, slip
        for name in ["qkv"] if fused else "qkv":
            self.add_module(name, nn.Linear(WIDTH, WIDTH * len(name)))
        self.softmax, self.out = nn.Softmax(-1), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        parts = self.qkv(x).chunk(3, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        if self in cache:
            k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
        cache[self] = k, v
        later = torch.ones(q.size(2), k.size(2), dtype=torch.bool).triu(k.size(2) - q.size(2) + 1)
        scores = (q @ k.mT / q.size(-1) ** 0.5).masked_fill(later, -1e4)
        mixed = self.in_tiles(scores, v) if self.tile else self.softmax(scores) @ v
        return self.out(mixed.transpose(1, 2).flatten(2) * (1 + self.slip))

    def in_tiles(self, scores, v):
        """Each tile of keys has a softmax of its own, and they are then weighed against each other."""
        tiles = list(zip(scores.split(self.tile, -1), v.split(self.tile, -2), strict=True))
        mixed = torch.stack([self.softmax(part) @ values for part, values in tiles])
        weights = torch.stack([part.logsumexp(-1, True) for part, _ in tiles]).softmax(0)
        return (mixed * weights).sum(0)


class Block(nn.Module):
    def __init__(self, **attention):
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(WIDTH, eps=1e-6), Attention(**attention)
        self.up, self.act, self.down = nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)

    def forward(self, x, cache):
        x = x + self.attention(self.norm(x), cache)
        return x + self.down(self.act(self.up(x)))


class Decoder(nn.Module):
    def __init__(self, cached=False, slip=0.0, **attention):
        super().__init__()
        self.cached, self.embed, self.head = cached, nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.blocks = nn.ModuleList(Block(slip=slip * (index == 1), **attention) for index in range(3))

    def forward(self, tokens):
        cache, logits = {}, []
        for part in tokens.split([9, 1, 1, 1], 1) if self.cached else [tokens]:
            x = self.embed(part)
            for block in self.blocks:
                x = block(x, cache)
            logits.append(self.head(x))
        return torch.cat(logits, 1)


def tokens():
    return torch.randint(50, (4, 12), generator=torch.Generator().manual_seed(0))


FUSED = {f"blocks.{i}.attention.qkv": [f"blocks.{i}.attention.{name}" for name in "qkv"] for i in range(3)}
