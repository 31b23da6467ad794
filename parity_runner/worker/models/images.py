"""Reads a batch of real images from a folder of pictures or of MNIST files. The seed picks the samples."""

from __future__ import annotations

import contextlib
import gzip
import os
import random
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..protocol.error_hints import as_setup_error, require
from ..protocol.errors import SetupError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


def read_image_folder(
    folder: Path, shape: tuple[int, ...], count: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Images cropped about their centre and resized. Each subfolder is a class."""
    image_module = require("PIL.Image", "data=images", "pillow")
    image_ops = require("PIL.ImageOps", "data=images", "pillow")
    files = [
        file.relative_to(folder) for file in _files_under(folder) if file.suffix.lower() in IMAGE_SUFFIXES
    ]
    if not files:
        raise SetupError(f"data.path: {folder} is not a folder with images ({', '.join(IMAGE_SUFFIXES)}).")
    chosen = [files[index] for index in _pick(count, len(files), folder)]

    channels, height, width = shape
    arrays = []
    for file in chosen:
        with as_setup_error(f"Cannot read {folder / file}"), image_module.open(folder / file) as image:
            upright = image
            with contextlib.suppress(SyntaxError):  # EXIF data that cannot be read, which viewers ignore too
                upright = image_ops.exif_transpose(image)
            if upright.mode.startswith(("I", "F")):  # `convert` would clip these, and not scale them
                upright = image_module.fromarray(_in_8_bits(upright))
            converted = upright.convert("RGB" if channels == 3 else "L")
            fitted = image_ops.fit(converted, (width, height), image_module.BILINEAR)
        arrays.append(np.asarray(fitted).reshape(height, width, channels))
    pixels = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).contiguous().float() / 255

    classes = sorted({file.parent for file in files})
    return pixels, torch.tensor([classes.index(file.parent) for file in chosen]) if classes[1:] else None


def _in_8_bits(image: Any) -> np.ndarray:
    """Scale an integer or float image to bytes. It does not say what white is, so its values must tell."""
    values = np.asarray(image).astype(np.float64)
    low, high = values.min(), values.max()
    if image.mode == "F":
        white = 255 if high > 1 and (values.mean() > 1 or (values == values.round()).all()) else 1
    else:
        white = 255 if high <= 255 else 65535
    if not 0 <= low <= high <= white:
        raise ValueError(
            f"its values run from {low:g} to {high:g}. Scale them to 0 to 1, or use data=tensors."
        )
    return np.rint(values * (255 / white)).astype(np.uint8)


def _files_under(folder: Path) -> list[Path]:
    """The files in a folder, following links unless they lead back up. Hidden ones are left out."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        above = {os.path.realpath(each) for each in (Path(parent), *Path(parent).parents)}
        folders[:] = [n for n in folders if n[0] != "." and os.path.realpath(Path(parent, n)) not in above]
        found += [Path(parent, name) for name in files if name[0] != "."]
    for file in found:
        if not file.suffix and not file.exists():  # it may have been a whole class
            raise SetupError(f"data.path: {file} is a link to {os.readlink(file)}, which does not exist.")
    return sorted(found)


def read_mnist(folder: Path, shape: tuple[int, ...], count: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """From the training files, else the test files, raw or gzipped, anywhere under the folder."""
    files = _files_under(folder)
    for split in ("train", "t10k"):
        image_files, label_files = (
            [file for file in files if fnmatch(file.name.lower(), f"{split}-{kind}?idx?-ubyte*")]
            for kind in ("images", "labels")
        )
        if image_files and label_files:
            break
    else:
        raise SetupError(
            f"data.path: {folder} is not a folder with MNIST's train-images-idx3-ubyte and "
            "train-labels-idx1-ubyte, or their t10k namesakes, raw or as .gz. Nothing is downloaded."
        )
    digits, labels = _read_idx(image_files[0], dimensions=3), _read_idx(label_files[0], dimensions=1)
    if len(digits) != len(labels):
        raise SetupError(f"{image_files[0]} has {len(digits)} images, but there are {len(labels)} labels.")

    chosen = _pick(count, len(digits), folder)
    pixels = torch.from_numpy(digits[chosen]).float()[:, None] / 255
    if tuple(pixels.shape[2:]) != shape[1:]:
        pixels = functional.interpolate(pixels, size=shape[1:], mode="bilinear", align_corners=False)
    return pixels.repeat(1, shape[0], 1, 1), torch.from_numpy(labels[chosen]).long()


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    with as_setup_error(f"Cannot read {path}"):
        raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        if raw[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(raw, ">u4", count=dimensions, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def _pick(count: int, available: int, folder: Path) -> list[int]:
    if count > available:
        raise SetupError(f"{folder} has {available} images, fewer than {count}. Use batch_size={available}.")
    return random.sample(range(available), count)
