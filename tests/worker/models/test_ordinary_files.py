"""Files as people really save them give what their clean form gives, or an error that names the cause."""

import argparse
import json

import numpy as np
import pytest
import torch
from model_jobs import load
from PIL import Image
from safetensors.torch import save_file

from parity_runner.worker.models.plain_safetensors import read_arrays
from parity_runner.worker.protocol.errors import SetupError
from parity_runner.worker.protocol.schema import Model

ANY_INPUT = {"source": "target", "_target_": "torch.nn.Identity"}
NET = {"source": "builtin", "name": "mnist_bn"}
LEVELS = np.random.default_rng(0).integers(0, 256, (12, 20), np.uint8)


def pixels_in(folder, channels=3, batch_size=1):
    data = ("images", folder)
    return (
        load(**ANY_INPUT, input_shape=[channels, 8, 8], data=data, batch_size=batch_size).make_batch().args[0]
    )


def saved_in(folder, name, values, **options):
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(folder / name, **options)
    return folder


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return exif


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("deep.png", LEVELS.astype(np.uint16) * 257, {}),
        ("deep.tif", (LEVELS.astype(np.uint16) * 257).astype(">u2"), {}),
        ("deep.pgm", LEVELS.astype(np.uint16) * 257, {}),
        ("shallow.png", LEVELS.astype(np.uint16), {}),
        ("bad_exif.png", LEVELS, {"exif": b"not the data of any camera"}),
        ("whole.tif", LEVELS.astype(np.int32), {}),
        ("float.TIFF", LEVELS.astype(np.float32) / 255, {}),
        ("levels.tif", LEVELS.astype(np.float32), {}),
        ("sideways.png", np.rot90(LEVELS), {"exif": turned()}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_gives_what_its_upright_8_bit_form_does(tmp_path, name, values, options, channels):
    clean = pixels_in(saved_in(tmp_path / "clean", "plain.png", LEVELS), channels)
    assert torch.equal(pixels_in(saved_in(tmp_path / "other", name, values, **options), channels), clean)


@pytest.mark.parametrize("values", [LEVELS / 128 - 1, LEVELS / 200, LEVELS * 9.0, LEVELS * np.nan])
def test_floats_with_no_known_white_are_refused(tmp_path, values):
    with pytest.raises(SetupError, match=r"odd\.tif.*its values run from"):
        pixels_in(saved_in(tmp_path, "odd.tif", values.astype(np.float32)))


def test_classes_may_be_links(tmp_path):
    (tmp_path / "linked").mkdir()
    for name, values in (("cat", LEVELS), ("dog", 255 - LEVELS)):
        (tmp_path / "linked" / name).symlink_to(saved_in(tmp_path / "real" / name, "0.png", values))
    saved_in(tmp_path / "linked" / ".ipynb_checkpoints", "0.png", LEVELS)
    (tmp_path / "linked" / "again").symlink_to(".")
    real, linked = (
        load(**NET, data=("images", tmp_path / name), batch_size=2).make_batch()
        for name in ("real", "linked")
    )
    assert torch.equal(linked.args[0], real.args[0]) and torch.equal(linked.targets, real.targets)
    (tmp_path / "linked" / "eel").symlink_to("unmounted")
    with pytest.raises(SetupError, match="eel is a link to unmounted, which does not exist"):
        pixels_in(tmp_path / "linked")


def with_numpy(write):
    def save(values, path):
        with path.open("wb") as file:  # or numpy adds an ending of its own
            write(file, values.numpy())

    return save


def as_safetensors(dtype):
    return lambda values, path: save_file({"x": values.to(dtype)}, path)


@pytest.mark.parametrize(
    ("name", "dtype", "write"),
    [
        ("one.npy", torch.float32, with_numpy(np.save)),
        ("fortran.npy", torch.float32, with_numpy(lambda file, x: np.save(file, np.asfortranarray(x)))),
        ("big_endian.npz", torch.float32, with_numpy(lambda file, x: np.savez(file, x.astype(">f4")))),
        ("LOUD.NPZ", torch.float32, with_numpy(np.savez)),
        ("tokens.npy", torch.int64, with_numpy(lambda file, x: np.save(file, x.astype(np.uint16)))),
        ("LOUD.SAFETENSORS", torch.float32, as_safetensors(torch.float32)),
        ("unsigned.safetensors", torch.int64, as_safetensors(torch.uint32)),
        ("e4m3.safetensors", torch.float32, as_safetensors(torch.float8_e4m3fn)),
        ("e5m2.safetensors", torch.float32, as_safetensors(torch.float8_e5m2)),
    ],
)
def test_a_file_of_inputs_gives_its_values_in_a_dtype_that_torch_computes_in(tmp_path, name, dtype, write):
    values = torch.arange(8, dtype=dtype).view(2, 4)
    write(values, tmp_path / name)
    (given,) = load(**ANY_INPUT, data=("tensors", tmp_path / name), batch_size=2).make_batch().args
    torch.testing.assert_close(given, values, rtol=0, atol=0, check_stride=True)


def test_integers_beyond_int64_are_refused(tmp_path):
    np.save(tmp_path / "huge.npy", np.array([2**63], np.uint64))
    with pytest.raises(SetupError, match="too large for int64"):
        load(**ANY_INPUT, data=("tensors", tmp_path / "huge.npy")).make_batch()


@pytest.mark.parametrize(
    ("model", "positional", "named"),
    [("torch.nn.Linear(8, 2)", 1, []), ("lambda x: x", 1, []), ("lambda x, y: x", 0, ["x", "y"])],
)
def test_labels_go_to_a_model_file_only_if_it_takes_them(tmp_path, model, positional, named):
    np.savez(tmp_path / "xy.npz", x=np.ones((4, 8), np.float32), y=np.arange(4))
    (tmp_path / "net.py").write_text(f"import torch\ndef build(): return {model}")
    source = load(source="file", path=tmp_path / "net.py", data=("tensors", tmp_path / "xy.npz"))
    batch = source.make_batch()
    assert (len(batch.args), list(batch.kwargs)) == (positional, named)
    assert len(source.model(*batch.args, **batch.kwargs)) == 4


@pytest.fixture
def state():
    return load(**NET, seed=5).model.state_dict()


def assert_loads(path, state):
    torch.testing.assert_close(load(**NET, weights=path).model.state_dict(), state, rtol=0, atol=0)


def test_shards_are_read_from_their_folder_or_their_index(tmp_path, state):
    shard_of = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(state)}
    for shard in set(shard_of.values()):
        save_file({name: state[name] for name in state if shard_of[name] == shard}, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shard_of}))
    assert_loads(tmp_path, state)
    assert_loads(index, state)
    with pytest.raises(SetupError, match="one shard of several"):
        load(**NET, weights=tmp_path / shard)
    (tmp_path / shard).unlink()
    with pytest.raises(SetupError, match=f"A shard of .*{shard} does not exist"):
        load(**NET, weights=tmp_path)


@pytest.mark.slow
def test_a_checkpoint_that_lightning_wrote(tmp_path, state):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net, self.loss = load(**NET, seed=5).model, torch.nn.CrossEntropyLoss(torch.ones(10))

        def training_step(self, batch):
            return self.loss(self.net(batch), torch.zeros(len(batch), dtype=torch.int64))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    task, trainer = (
        Task(),
        lightning.Trainer(max_steps=1, default_root_dir=tmp_path, accelerator="cpu", logger=False),
    )
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(2, 1, 28, 28), 2))
    assert_loads(next(tmp_path.rglob("*.ckpt")), task.net.state_dict())


def test_a_model_is_found_under_any_prefix_unless_it_is_there_twice(tmp_path, state):
    def save(*prefixes, **more):
        named = {prefix + name: value for prefix in prefixes for name, value in state.items()}
        torch.save({"state_dict": {**named, "loss.weight": torch.ones(1)}, **more}, tmp_path / "last.CKPT")
        return tmp_path / "last.CKPT"

    assert_loads(save("net._orig_mod."), state)
    with pytest.raises(SetupError, match=r"more than once, under 'net\.', 'ema\.'"):
        assert_loads(save("net.", "ema."), state)
    with pytest.raises(SetupError, match=r"an object of argparse\.Namespace"):
        assert_loads(save("net.", args=argparse.Namespace()), state)
    del state["fc.bias"]
    with pytest.raises(SetupError, match=r"it lacks 'fc\.bias'\.$"):
        assert_loads(save("net."), state)


def test_float8_weights_are_widened(tmp_path, state):
    narrow = {name: v.to(torch.float8_e4m3fn) if v.is_floating_point() else v for name, v in state.items()}
    save_file(narrow, tmp_path / "narrow.safetensors")
    assert_loads(
        tmp_path / "narrow.safetensors", {name: narrow[name].to(v.dtype) for name, v in state.items()}
    )


def test_the_reader_for_old_interpreters_agrees_with_the_library(tmp_path):
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint16, torch.bool]
    tensors = {str(dtype): (torch.arange(6) * 1.5).view(2, 3).to(dtype) for dtype in dtypes}
    save_file(tensors, tmp_path / "all.safetensors", {"format": "pt"})
    read = {name: array.tolist() for name, array in read_arrays(tmp_path / "all.safetensors").items()}
    assert read == {name: tensor.tolist() for name, tensor in tensors.items()}


def test_torch_1_3_reads_safetensors_without_the_library(run, old_python, tmp_path, state):
    save_file(state, tmp_path / "net.safetensors")
    report = run(Model(**NET, weights=str(tmp_path / "net.safetensors")), python=old_python)
    assert report.verdict == "round_off", report
