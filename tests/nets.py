"""Small nets, ways to spoil one layer of them below float64, and ways to read a report."""

import os
import subprocess
import sys
from collections import OrderedDict
from dataclasses import fields

import torch
from torch import nn

from parity_runner.worker.protocol.schema import Determinism

STOCK = Determinism(**{field.name: None for field in fields(Determinism)})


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


def model_file(model, inputs="torch.randn(6, 8)", before=""):
    """The text of a model file, from expressions."""
    return f"{before}\ndef build():\n    return {model}\ndef inputs():\n    return {inputs}\n"


def says(report, words):
    return any(words in note for note in report.runs.notes[0])


def assert_reproduces(report):
    """The script fails with the fault and passes without it, and imports nothing of ours."""
    script = report.folder / report.culprits.reproducer[0]
    assert "parity_runner" not in script.read_text().replace(str(report.folder.parent), "")
    runs = [
        subprocess.Popen(
            [sys.executable, script], env={**os.environ, "FIXED": fixed}, stdout=-1, stderr=-2, text=True
        )
        for fixed in ("", "yes")
    ]
    faulty, fixed = (each.communicate()[0] for each in runs)
    assert runs[0].returncode != 0, faulty
    assert runs[1].returncode == 0, fixed
    return faulty
