"""Small nets, and ways to spoil one layer of them below float64."""

from collections import OrderedDict

import torch
from torch import nn


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Spoilt(nn.Module):
    """A function whose output, or whose input's gradient, goes through `spoil`."""

    def __init__(self, spoil, phase="forward", function=torch.tanh):
        super().__init__()
        self.spoil, self.phase, self.function = spoil, phase, function

    def forward(self, x):
        if x.dtype == torch.float64:
            return self.function(x)
        if self.phase == "backward":
            x = x * 1
            x.register_hook(self.spoil)
            return self.function(x)
        y = self.function(x)
        return self.spoil(y.detach()) + (y - y.detach())


def around(middle, width=16):
    return chain(first=nn.Linear(8, width), middle=middle, last=nn.Linear(width, 4))


def scaled(size):
    return lambda values: (values.float() * (1 + size)).to(values.dtype)


def culprit(report):
    return report.verdict, report.culprit_module, report.culprit_phase
