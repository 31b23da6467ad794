"""From a job's `model` and `data` keys to a `Source`."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ..protocol import builds
from ..protocol.error_hints import unknown_choice
from ..protocol.schema import Job, Model
from . import from_builtin, from_file, from_hf, from_op, from_target, from_timm, from_torchvision
from .data import without_unused_labels
from .drawn import DrawnTensors
from .functions import FunctionModule
from .seeding import seed_everything, seed_of_step
from .source import Batch, JobAtStep, Source
from .weights import load_weights, names_a_file

LOADERS = {
    "torchvision": from_torchvision.load,
    "builtin": from_builtin.load,
    "file": from_file.load,
    "timm": from_timm.load,
    "hf": from_hf.load,
    "target": from_target.load,
    "op": from_op.load,
}


def load_source(model: Model, given: Job) -> Source:
    """The model on the CPU, as its constructor left it. Its mode, dtype and device are the caller's job."""
    kind = model.source
    if kind not in LOADERS:
        raise unknown_choice("model.source", kind, LOADERS)

    job = JobAtStep(**vars(given))
    seed_everything(job.seed)
    weights, drawn = model.weights, DrawnTensors()
    with drawn.watching() if builds.may_differ(job) else contextlib.nullcontext():
        source = LOADERS[kind](model, job)
        if weights and (kind != "torchvision" or names_a_file(weights)):
            load_weights(source.model, weights)

    def make_batch(step: int = 1) -> Batch:
        # The batch must not depend on how many numbers this release's initialisers drew.
        seed_everything(seed_of_step(job.seed, step))
        job.step = step
        batch, net = source.make_batch(), source.model
        if job.data.source != "tensors":
            return batch
        return without_unused_labels(batch, net.function if isinstance(net, FunctionModule) else net.forward)

    loaded = replace(source, make_batch=make_batch)
    loaded = from_file.with_weights_of_loss(loaded) if kind == "file" else loaded
    return replace(loaded, drawn=drawn.in_model(loaded.model))
