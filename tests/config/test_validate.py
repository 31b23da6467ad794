import os
import subprocess
import sys
from pathlib import Path

import pytest

from parity_runner.config.catalog import torchvision_models
from parity_runner.config.validate import MAX_REPEATS, ConfigError, checked
from parity_runner.worker.protocol.schema import (
    Data,
    Determinism,
    Job,
    Model,
    Optimizer,
    Override,
    Reference,
    Tolerance,
)


def job(**keys):
    return Job(**{"model": Model(name="resnet18"), **keys})


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("fp32", "float32"),
        ("Float32", "float32"),
        ("double", "float64"),
        ("torch.float64", "float64"),
        ("half", "float16"),
        (" BF16 ", "bfloat16"),
    ],
)
def test_common_spellings_of_a_dtype_work_on_both_sides(spelling, dtype):
    result = checked(job(dtype=spelling, reference=Reference(dtype=spelling)))
    assert (result.dtype, result.reference.dtype) == (dtype, dtype)


def test_torchs_own_objects_are_accepted():
    import torch

    result = checked(job(dtype=torch.half, device=torch.device("cuda", 1), memory_format=torch.channels_last))
    assert (result.dtype, result.device, result.memory_format) == ("float16", "cuda:1", "channels_last")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dtype": "flaot32"}, "dtype=flaot32 is not valid. Did you mean float32?"),
        ({"reference": Reference(execution="scirpt")}, "reference.execution=scirpt .* Did you mean script?"),
        ({"autocast": "fp32"}, "autocast=fp32 .* The choices are bfloat16, float16"),
        ({"model": Model(name="resnt18")}, "Did you mean resnet18?"),
        ({"model": Model(source="file")}, "needs model.path="),
        ({"model": Model(source="hf")}, "needs model.name="),
        ({"model": Model(name="vgg16", rename={"a": "b"})}, "goes in reference.model.rename"),
        ({"data": Data(source="images")}, "needs data.path="),
        ({"data": Data(source="imges")}, "Did you mean images?"),
        ({"device": "gpu:1"}, "Did you mean cuda:1"),
        ({"device": "cuda:-1"}, "not a torch device"),
        ({"batch_size": 0}, "batch_size=0 .* from 1 to"),
        ({"batch_size": 2.5}, "whole number"),
        ({"repeats": MAX_REPEATS + 1}, f"from 1 to {MAX_REPEATS:,}"),
        ({"seed": -1}, "seed=-1"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"max_trace_gb": 1e9}, "at most 100,000"),
        ({"determinism": Determinism(cublas_workspace="4096")}, ":4096:8"),
        ({"tolerance": Tolerance(atol=-1)}, "tolerance.atol=-1"),
        ({"tolerance": Tolerance(fail_on=["mismach"])}, "Did you mean mismatch?"),
        ({"tolerance": Tolerance(overrides=[Override(policy="bitwize")])}, "overrides.0.policy=bitwize"),
        ({"steps": 0}, "steps=0 .* from 1 to"),
        ({"optimizer": Optimizer("adamm")}, "Did you mean adam"),
        ({"optimizer": Optimizer("file")}, r"needs a model file that defines optimizer\(model\)"),
        ({"optimizer": Optimizer("target")}, "needs optimizer._target_="),
        ({"optimizer": Optimizer("sgd"), "backward": False}, "cannot go with backward=false"),
        ({"optimizer": Optimizer(args={"lr": 0.1})}, "optimizer.args has no effect without an optimizer"),
        ({"clip_grad_norm": 1}, "clip_grad_norm has no effect without an optimizer"),
        ({"loss_scale": -1}, "loss_scale=-1"),
        (
            {"optimizer": Optimizer("sgd"), "reference": Reference(optimizer=Optimizer("none"))},
            "leaves nothing to hold",
        ),
        ({"save_trace": "a", "load_trace": "b"}, "cannot go with save_trace"),
    ],
)
def test_a_bad_value_is_refused_with_its_key_and_the_way_out(keys, message):
    with pytest.raises(ConfigError, match=message):
        checked(job(**keys))


@pytest.mark.parametrize(
    ("model", "source"),
    [
        (Model(name="mnist_bn"), "builtin"),
        (Model(name="r3d_18"), "torchvision"),
        (Model(path="net.py"), "file"),
        (Model(name="resnet18", _target_="torch.nn.ReLU"), "target"),
        (Model(source="live"), "live"),
    ],
)
def test_the_models_source_follows_from_what_is_given(model, source):
    assert checked(Job(model=model)).model.source == source


def test_paths_become_absolute_and_an_environments_link_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("python").symlink_to(sys.executable)
    given = job(model=Model(path="net.py", weights="w.pt"), python="python", save_trace="~/trace")
    result = checked(given)
    assert (result.model.path, result.model.weights) == (str(tmp_path / "net.py"), str(tmp_path / "w.pt"))
    assert result.python == str(tmp_path / "python")
    assert result.save_trace == os.path.expanduser("~/trace")
    assert given.model.path == "net.py"
    assert checked(result) == result


def test_an_environments_folder_stands_for_its_interpreter(tmp_path):
    with pytest.raises(ConfigError, match="it has no bin/python"):
        checked(job(python=tmp_path))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    assert checked(job(python=tmp_path)).python == str(tmp_path / "bin/python")


@pytest.mark.parametrize("name", ["DEFAULT", "ResNet18_Weights.IMAGENET1K_V1"])
def test_torchvisions_weight_names_are_not_paths(name):
    assert checked(job(model=Model(name="resnet18", weights=name))).model.weights == name


def test_the_catalog_read_from_source_is_torchvisions_own():
    from torchvision import models

    families = (models, models.detection, models.segmentation, models.video)
    assert set(torchvision_models()) == {name for family in families for name in models.list_models(family)}


def test_checking_needs_neither_hydra_nor_torch():
    code = "import sys, parity_runner.config.validate; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"hydra", "omegaconf", "torch"} & set(modules.split())
