"""Real data: images, MNIST and tensors in a file."""

import gzip
import struct

import numpy as np
import pytest
import torch
from model_jobs import load
from PIL import Image
from safetensors.torch import save_file

from parity_runner.worker.protocol.errors import SetupError

DIGITS = {"source": "builtin", "name": "small_net"}
COLOUR = {"name": "squeezenet1_1", "image_size": 32}
ANY_INPUT = {"source": "target", "_target_": "torch.nn.Identity"}


def write_mnist(folder, suffix=""):
    """Six digits, each filled with 40 times its label."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.arange(6, dtype=np.uint8)
    pack = gzip.compress if suffix else bytes
    images = struct.pack(">4i", 2051, 6, 28, 28) + np.repeat(40 * labels, 28 * 28).tobytes()
    (folder / f"t10k-images-idx3-ubyte{suffix}").write_bytes(pack(images))
    (folder / f"t10k-labels-idx1-ubyte{suffix}").write_bytes(
        pack(struct.pack(">2i", 2049, 6) + labels.tobytes())
    )


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_digits_keep_their_labels(tmp_path, suffix):
    write_mnist(tmp_path / "MNIST" / "raw", suffix)
    batch = load(**DIGITS, data=("mnist", tmp_path)).make_batch()
    assert batch.args[0].shape == (4, 1, 28, 28)
    torch.testing.assert_close(batch.args[0][:, 0, 0, 0], (batch.targets * 40 / 255 - 0.1307) / 0.3081)


def test_mnist_is_fitted_to_a_colour_model(tmp_path):
    write_mnist(tmp_path)
    assert load(**COLOUR, data=("mnist", tmp_path)).make_batch().args[0].shape == (4, 3, 32, 32)


def test_a_folder_of_images_with_a_subfolder_for_each_class(tmp_path):
    for name in ("blue", "red"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (50, 20), name).save(tmp_path / name / "wide.png")
        Image.new("RGBA", (9, 40), name).save(tmp_path / name / "tall.PNG")
    (tmp_path / "notes.txt").touch()
    batch = load(**COLOUR, data=("images", tmp_path)).make_batch()
    assert batch.args[0].shape == (4, 3, 32, 32) and batch.args[0].is_contiguous()
    torch.testing.assert_close(batch.args[0][:, 0, 5, 5], (batch.targets - 0.485) / 0.229)
    with pytest.raises(SetupError, match="has 4 images, fewer than 5"):
        load(**COLOUR, data=("images", tmp_path), batch_size=5).make_batch()


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("batch.pt", torch.save),
        ("batch.safetensors", save_file),
        ("batch.npz", lambda tensors, path: np.savez(path, **{k: v.numpy() for k, v in tensors.items()})),
    ],
)
def test_tensors_and_labels_from_a_file(tmp_path, name, write):
    images, labels = torch.randn(6, 1, 28, 28), torch.arange(6, dtype=torch.int32)
    write({"images": images, "labels": labels}, tmp_path / name)
    for asked, size in ((None, 6), (2, 2)):
        batch = load(**DIGITS, data=("tensors", tmp_path / name), batch_size=asked).make_batch()
        assert torch.equal(batch.args[0], images[:size]) and batch.size == size
        assert batch.targets.tolist() == list(range(size)) and batch.targets.dtype == torch.int64


def test_several_tensors_go_by_position_or_by_name(tmp_path):
    np.savez(tmp_path / "numbered.npz", *(np.full(1, position) for position in range(12)))
    batch = load(**ANY_INPUT, data=("tensors", tmp_path / "numbered.npz")).make_batch()
    assert [int(tensor) for tensor in batch.args] == list(range(12))
    np.savez(tmp_path / "named.npz", x=np.ones(2), z=np.ones(3))
    batch = load(**ANY_INPUT, data=("tensors", tmp_path / "named.npz")).make_batch()
    assert (batch.args, list(batch.kwargs), batch.size) == ((), ["x", "z"], None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": torch.ones(1, 3)}, "has only 1 rows"),
        ({"x": torch.ones(2, 3), "labels": torch.tensor([0, 10])}, "classes are 0 to 9"),
        ({"x": torch.ones(2, 3), "labels": torch.ones(2)}, "must be integers"),
        ({"x": "text"}, "is a str, not a tensor"),
        ({"labels": torch.arange(2)}, "holds no input"),
    ],
)
def test_bad_tensors_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "batch.pt")
    with pytest.raises(SetupError, match=message):
        load(**DIGITS, data=("tensors", tmp_path / "batch.pt"), batch_size=2).make_batch()


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("images", "absent", "does not exist"),
        ("images", "empty", "not a folder with images"),
        ("images", "broken", r"Cannot read .*photo\.jpg"),
        ("mnist", "empty", "train-images-idx3-ubyte"),
        ("mnist", "broken", "not an IDX file"),
        ("tensors", "broken/batch.npz", "Cannot read"),
        ("tensors", "broken/batch.safetensors", "not a safetensors file"),
    ],
)
def test_bad_paths_are_refused(tmp_path, source, name, message):
    (tmp_path / "empty").mkdir()
    write_mnist(tmp_path / "broken")
    for file in ("photo.jpg", "t10k-images-idx3-ubyte", "batch.npz", "batch.safetensors"):
        (tmp_path / "broken" / file).write_text("something else")
    with pytest.raises(SetupError, match=message):
        load(**DIGITS, data=(source, tmp_path / name), batch_size=1).make_batch()
