"""Built-in models, torchvision's, any constructor, and weights."""

import numpy as np
import pytest
import torch
from model_jobs import load, rebuilt, step
from safetensors.torch import save_file, save_model

from parity_runner.worker.models.losses import classification_loss
from parity_runner.worker.protocol.errors import SetupError

MLP = {"source": "builtin", "name": "mnist_mlp"}


@pytest.mark.parametrize("name", ["mnist_mlp", "mnist_cnn", "mnist_bn", "small_net"])
def test_builtin_models(name):
    source = load(source="builtin", name=name, batch_size=3)
    batch = source.make_batch()
    assert (batch.args[0].shape, batch.size) == ((3, 1, 28, 28), 3)
    assert step(source) == []
    assert torch.equal(rebuilt(source)(*batch.args), source.model(*batch.args))


def test_the_seed_decides_weights_and_batch():
    first, again, other = (load(**MLP, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.model.fc1.weight, again.model.fc1.weight)
    assert not torch.equal(first.model.fc1.weight, other.model.fc1.weight)
    assert torch.equal(first.make_batch().args[0], again.make_batch().args[0])
    assert not torch.equal(first.make_batch().args[0], other.make_batch().args[0])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("resnet18", (3, 224, 224)),
        ("inception_v3", (3, 299, 299)),
        ("efficientnet_b4", (3, 380, 380)),
        ("vit_h_14", (3, 224, 224)),
        ("lraspp_mobilenet_v3_large", (3, 520, 520)),
        ("r3d_18", (3, 16, 112, 112)),
    ],
)
def test_torchvision_models_get_their_own_size(name, shape):
    with torch.device("meta"):
        assert load(name=name).make_batch().args[0].shape == (4, *shape)


def test_auxiliary_heads_are_in_the_loss():
    assert step(load(name="googlenet", image_size=32, args={"num_classes": 3})) == []


def test_the_loss_takes_plain_tuples_and_narrow_dtypes():
    logits, labels = torch.randn(2, 5).bfloat16(), torch.tensor([0, 4])
    assert classification_loss((logits, None, logits), labels) == 2 * classification_loss(logits, labels)


def test_a_vit_is_built_for_the_image_size():
    with torch.device("meta"):
        source = load(name="vit_b_32", image_size=64)
        assert source.model(*source.make_batch().args).shape == (4, 1000)


def test_detection_trains_on_random_objects_and_downloads_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    keys = {"name": "ssdlite320_mobilenet_v3_large", "batch_size": 2, "image_size": 64}
    assert step(load(**keys)) == []
    in_eval = load(**keys, mode="eval")
    assert in_eval.loss is None and len(in_eval.make_batch().args) == 1
    assert list(tmp_path.iterdir()) == []


def test_any_constructor_with_nested_targets():
    layers = [
        {"_target_": "torch.nn.Linear", "_args_": [3], "out_features": 2},
        {"_target_": "torch.nn.Tanh"},
    ]
    source = load(
        source="target", _target_="torch.nn.Sequential", args={"_args_": layers}, input_shape=[5, 3]
    )
    (x,) = source.make_batch().args
    assert source.model(x).shape == (4, 5, 2) and source.loss is None
    assert torch.equal(rebuilt(source)(x), source.model(x))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "resnet81"}, "Did you mean 'resnet18'"),
        ({"source": "builtn"}, "Did you mean 'builtin'"),
        ({"name": "resnet18", "args": {"colour": 1}}, "Cannot build resnet18: TypeError.*colour"),
        ({"name": "resnet18", "weights": "IMAGENET1K_V9"}, "Did you mean 'IMAGENET1K_V1'"),
        ({"name": "inception_v3", "image_size": 96}, "auxiliary head needs image_size=299"),
        ({"name": "vit_b_16", "image_size": 50}, "indivisible by patch size"),
        ({**MLP, "weights": "nowhere.pt"}, "nowhere.pt does not exist"),
        ({"source": "target", "_target_": "torch.nn.Lineer"}, "Did you mean 'Linear'"),
        ({"source": "target", "_target_": "no_such_package.Net"}, "not installed"),
        ({"source": "target", "_target_": "torch.nn.Linear"}, "Cannot build torch.nn.Linear.*in_features"),
        ({"source": "target", "_target_": "torch.nn.Tanh"}, "model.input_shape="),
    ],
)
def test_bad_models_are_refused(keys, message):
    with pytest.raises(SetupError, match=message):
        load(**keys).make_batch()


WRITERS = {
    "plain.pt": torch.save,
    "checkpoint.pth": lambda state, path: torch.save(
        {"epoch": 3, "state_dict": {f"module.{name}": value for name, value in state.items()}}, path
    ),
    "wrapped_twice.pt": lambda state, path: torch.save(
        {f"module._orig_mod.{name}": value for name, value in state.items()}, path
    ),
    "plain.safetensors": save_file,
    "narrow.safetensors": lambda state, path: save_file({k: v.bfloat16() for k, v in state.items()}, path),
    "plain.npz": lambda state, path: np.savez(path, **{name: value.numpy() for name, value in state.items()}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_weights_from_a_file(name, tmp_path):
    saved = load(source="builtin", name="mnist_bn", seed=5).model.bfloat16().float().state_dict()
    WRITERS[name](saved, tmp_path / name)
    source = load(source="builtin", name="mnist_bn", weights=tmp_path / name)
    torch.testing.assert_close(source.model.state_dict(), saved, rtol=0, atol=0)


def test_a_tied_weight_needs_only_one_of_its_names(tmp_path):
    path = tmp_path / "tied.py"
    path.write_text("import torch\ndef build(): return torch.nn.Sequential(*[torch.nn.Linear(2, 2)] * 2)")
    saved = load(source="file", path=path, seed=5).model
    save_model(saved, tmp_path / "tied.safetensors")
    loaded = load(source="file", path=path, weights=tmp_path / "tied.safetensors").model
    assert torch.equal(loaded[1].weight, saved[1].weight)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).mkdir, (self.path,)


def test_weights_that_would_run_code_are_refused(tmp_path):
    torch.save({"fc1.weight": MakesAFolder(tmp_path / "ran")}, tmp_path / "weights.pt")
    with pytest.raises(SetupError, match="could run code"):
        load(**MLP, weights=tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


def test_weights_that_do_not_fit_are_refused(tmp_path):
    state, path = load(**MLP).model.state_dict(), tmp_path / "weights.safetensors"
    save_file({**state, "fc1.bias": torch.zeros(3)}, path)
    with pytest.raises(SetupError, match=r"size mismatch for fc1\.bias"):
        load(**MLP, weights=path)
    state["fc1.biass"] = state.pop("fc1.bias")
    save_file(state, path)
    with pytest.raises(SetupError, match=r"lacks 'fc1\.bias'; the model has no 'fc1\.biass'"):
        load(**MLP, weights=path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(SetupError, match="truncated"):
        load(**MLP, weights=path)
