"""The contract of a model file."""

import sys

import pytest
import torch
from model_jobs import load, rebuilt, step

from parity_runner.worker.models import as_module
from parity_runner.worker.protocol.errors import SetupError

NET = """\
import torch
class Net(torch.nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.fc = torch.nn.Linear(3, width)
    def forward(self, x):
        return self.fc(x)
def build(**args): return Net(**args)
"""
INPUTS = "def inputs(): return (torch.randn(5, 3),)\n"


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_and_load(text, name="net.py", **keys):
        (tmp_path / name).write_text(text)
        return load(source="file", path=tmp_path / name, **keys)

    return write_and_load


def test_a_file_with_build_inputs_and_loss(load_text):
    source = load_text(NET + INPUTS + "def loss(output): return output.pow(2).sum()", args={"width": 7})
    batch = source.make_batch()
    assert (batch.size, source.model.fc.out_features) == (None, 7)
    assert step(source) == []
    assert torch.equal(rebuilt(source)(*batch.args), source.model(*batch.args))


def test_torchscript_can_read_the_source(load_text):
    source = load_text(NET + INPUTS, name="my net (é).py")
    (x,) = source.make_batch().args
    assert torch.equal(torch.jit.script(source.model)(x), source.model(x))


@pytest.mark.parametrize(
    ("parameter", "asked", "size"),
    [("batch_size", None, 4), ("batch_size=6", None, 6), ("batch_size=6", 2, 2)],
)
def test_inputs_may_take_the_batch_size(load_text, parameter, asked, size):
    text = NET + f"def inputs({parameter}): return dict(x=torch.randn(batch_size, 3))"
    batch = load_text(text, batch_size=asked).make_batch()
    assert (batch.args, len(batch.kwargs["x"]), batch.size) == ((), size, size)


def test_a_batch_size_that_inputs_cannot_take_is_refused(load_text):
    with pytest.raises(SetupError, match="takes no batch_size"):
        load_text(NET + INPUTS, batch_size=2).make_batch()


def test_a_bare_function(load_text):
    source = load_text("import torch\ndef build(): return torch.neg\n" + INPUTS)
    assert isinstance(source.model, torch.nn.Module) and source.model(torch.ones(1)) == -1
    assert as_module(source.model) is source.model


def test_numpy_and_random_are_seeded(load_text):
    text = (
        "import random, numpy\nrandom.random()\n"
        "def build():\n    drawn = random.random()\n    return lambda: drawn\n"
        "def inputs(): return (random.random(), numpy.random.rand())"
    )
    first, again = load_text(text), load_text(text)
    assert (first.model(), first.make_batch()) == (again.model(), again.make_batch())


def test_two_files_each_import_their_own_neighbour(load_text, tmp_path):
    widths = []
    for width in (2, 3):
        (tmp_path / str(width)).mkdir()
        (tmp_path / str(width) / "net_sizes.py").write_text(f"WIDTH = {width}")
        text = NET + "import net_sizes\ndef build(): return Net(net_sizes.WIDTH)"
        widths.append(load_text(text, name=f"{width}/net.py").model.fc.out_features)
    assert widths == [2, 3]


def test_a_file_runs_once_until_it_changes(load_text, capsys):
    for word in ("first", "first", "second"):
        load_text(NET + f"print({word!r})")
    assert capsys.readouterr().out.split() == ["first", "second"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef build(:", r"net\.py, line 2\): SyntaxError"),
        ("\n\nimport no_such_package", r"net\.py, line 3\): ModuleNotFoundError"),
        ("raise SystemExit(3)", r"line 1\): SystemExit"),
        (
            "import torch\ndef build():\n    return torch.nn.Linear(-1, 1)",
            r"build\(\).*line 3\): RuntimeError",
        ),
        ("def biuld(): pass", r"must define a function build\(\)\. Did you mean 'biuld'"),
        ("def build(): pass", "returned None"),
        ("def build(): return 3", "not int"),
        (NET + "def build(): return Net", "Give an instance"),
        (NET, r"must define a function inputs\(\)"),
        (NET + "def inputs(): return 1 / 0", r"inputs\(\).*line 9\): ZeroDivisionError"),
        (NET + "def inputs(): return 'x'", "a tuple or a dict"),
        (NET + INPUTS + "def loss(output, labels): pass", "takes labels"),
    ],
)
def test_a_broken_file_is_refused_with_the_place(load_text, text, message):
    with pytest.raises(SetupError, match=message):
        load_text(text).make_batch()


def test_a_missing_file_is_refused_with_its_nearest_neighbour(tmp_path):
    (tmp_path / "network.py").touch()
    with pytest.raises(SetupError, match=r"Did you mean 'network\.py'"):
        load(source="file", path=tmp_path / "netwrok.py")


def test_a_loss_may_take_the_labels_of_a_data_file(load_text, tmp_path):
    torch.save({"x": torch.randn(5, 3), "labels": torch.randn(5, 2)}, tmp_path / "batch.pt")
    text = NET + "def loss(output, labels): return (output - labels).abs().sum()"
    assert step(load_text(text, data=("tensors", tmp_path / "batch.pt"))) == []
