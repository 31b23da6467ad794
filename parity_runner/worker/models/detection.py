"""Inputs for torchvision's detection models: a list of images and, in training, random objects on them."""

from __future__ import annotations

from typing import Any

import torch

from ..protocol.errors import SetupError
from .data import batch_size_of, read_pixels, tensors_batch
from .source import Batch, JobAtStep

OBJECTS_PER_IMAGE = 3


def detection_batch(net: Any, shape: tuple[int, ...], args: dict[str, Any], job: JobAtStep) -> Batch:
    """`args` are the model's constructor arguments. The model normalises its images by itself."""
    source = job.data.source
    if source == "random":
        pixels = torch.rand(batch_size_of(job), *shape)
    elif source == "tensors":
        given = tensors_batch(job, takes_labels=False).args
        if len(given) != 1 or given[0].dim() != 4:
            raise SetupError("A detection model needs one tensor in data.path: a batch of images, 0 to 1.")
        pixels = given[0]
    else:
        pixels, _ = read_pixels(shape, job)
    images = [image.clone() for image in pixels]
    if job.mode != "train":
        return Batch((images,), size=len(images))
    return Batch((images, [_objects(net, image, args) for image in images]), size=len(images))


def _objects(net: Any, image: torch.Tensor, args: dict[str, Any]) -> dict[str, torch.Tensor]:
    height, width = image.shape[-2:]
    extent = torch.tensor([float(width), float(height)])
    corners = torch.rand(OBJECTS_PER_IMAGE, 2) * extent / 2
    sides = (1 + torch.rand(OBJECTS_PER_IMAGE, 2)) * extent / 4
    boxes = torch.cat([corners.floor(), (corners + sides).ceil()], dim=1)

    heads = getattr(net, "roi_heads", None)
    has_keypoints = getattr(heads, "keypoint_predictor", None) is not None
    classes = args.get("num_classes") or (2 if has_keypoints else 91)
    objects = {"boxes": boxes, "labels": torch.randint(1, max(classes, 2), (OBJECTS_PER_IMAGE,))}
    if getattr(heads, "mask_predictor", None) is not None:
        objects["masks"] = torch.randint(2, (OBJECTS_PER_IMAGE, height, width), dtype=torch.uint8)
    if has_keypoints:
        places = torch.rand(OBJECTS_PER_IMAGE, args.get("num_keypoints") or 17, 2)
        points = corners[:, None] + places * sides[:, None]
        objects["keypoints"] = torch.cat([points, torch.ones_like(points[..., :1])], dim=2)  # all visible
    return objects
