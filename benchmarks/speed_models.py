"""The model file of speed.py. `model.args.name` picks a net, or `model.args.file` another file's."""

import runpy

import torch
from torch import nn
from torch.nn import functional


class DecoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention, self.before_mlp = (nn.RMSNorm(width, eps=1e-5) for _ in range(2))
        self.projections, self.gate, self.widen = (nn.Linear(width, 3 * width, bias=False) for _ in range(3))
        self.merge, self.narrow = (nn.Linear(size, width, bias=False) for size in (width, 3 * width))

    def forward(self, x):
        parts = self.projections(self.before_attention(x)).chunk(3, dim=-1)
        heads = [part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        normed = self.before_mlp(x)
        return x + self.narrow(self.widen(normed) * functional.silu(self.gate(normed)))


def decoder(width=2048, words=32000):
    """1.1 billion weights."""
    layers = [DecoderLayer(width) for _ in range(18)]
    ends = nn.Embedding(words, width), nn.RMSNorm(width, eps=1e-5), nn.Linear(width, words, bias=False)
    return nn.Sequential(ends[0], *layers, *ends[1:]), (torch.randint(1000, (1, 64)),)


def head(width=2048, words=32000):
    """The decoder's largest layer, with 66 million weights."""
    return nn.Sequential(nn.Linear(width, words, bias=False)), (torch.randn(1, 64, width),)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 8)

    def forward(self, steps):
        state = torch.zeros_like(steps[0])
        for step in steps:
            state = self.cell(step, state)
        return state


def cell():
    return Recurrence(), (torch.randn(100, 4, 8),)


def stack(blocks):
    parts = ((nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(blocks))
    return nn.Sequential(*(nn.Sequential(*layers) for layers in parts)), (torch.randn(4, 32, 32, 32),)


def plant(model, size, place):
    """In its largest GRUCell, or else its largest Linear, whose weight's gradient may be the place.

    A size of 0 puts torch's own layer there, which mends a file that has a fault already.
    """
    kind = nn.GRUCell if any(isinstance(each, nn.GRUCell) for each in model.modules()) else nn.Linear

    class Planted(kind):
        def forward(self, x, *more):
            factor = 1 if x.dtype == torch.float64 else 1 + size
            if place == "output":
                return super().forward(x, *more) * factor
            weight = self.weight.view_as(self.weight)
            if weight.requires_grad:
                weight.register_hook(lambda gradient: gradient * factor)
            return functional.linear(x, weight, self.bias)

    layers = [each for each in model.modules() if isinstance(each, kind)]
    largest = max(layers, key=lambda layer: sum(weight.numel() for weight in layer.parameters()))
    largest.__class__ = Planted if size else kind


_batches = []


def build(name, file=None, fault=None, place="output", **args):
    other = runpy.run_path(file) if file else None
    model, batch = (other["build"](), other["inputs"]()) if other else globals()[name](**args)
    _batches.append(batch)
    if fault is not None:
        plant(model, fault, place)
    return model


def inputs():
    return _batches[-1]
