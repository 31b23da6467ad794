"""Real models in float32: each as it is, and with the backward pass of one layer 0.01% too large.

python benchmarks/real_models.py [NAME ...]    # needs the hf and timm extras, and downloads four models
"""

import sys
from dataclasses import asdict
from typing import Any

import torch

from parity_runner import compare
from parity_runner.config.schema import Job, Model
from parity_runner.worker.models import load_source

LSTM = {"input_size": 32, "hidden_size": 64, "num_layers": 2, "batch_first": True}
LAYER = {"_target_": "torch.nn.TransformerEncoderLayer", "d_model": 64, "nhead": 4, "batch_first": True}
ENCODER = {"encoder_layer": LAYER, "num_layers": 3}
DETECTOR = {"min_size": 128, "max_size": 128, "num_classes": 5, "box_batch_size_per_image": 32}

# A model, and the layer that gets the fault.
MODELS = {
    "distilgpt2": (Model("hf", "distilbert/distilgpt2"), "transformer.h.3.mlp.act"),
    "t5": (Model("hf", "google-t5/t5-small"), "decoder.block.2.layer.1.layer_norm"),
    "vit": (Model("hf", "google/vit-base-patch16-224"), "vit.layernorm"),
    "timm": (Model("timm", "resnet18.a1_in1k"), "layer3.0.bn1"),
    "lstm": (Model("target", _target_="torch.nn.LSTM", args=LSTM, input_shape=[20, 32]), ""),
    "encoder": (
        Model("target", _target_="torch.nn.TransformerEncoder", args=ENCODER, input_shape=[12, 64]),
        "layers.1.linear1",
    ),
    "faster_rcnn": (Model("torchvision", "fasterrcnn_resnet50_fpn", args=DETECTOR), "roi_heads.box_head.fc7"),
}


def spoil_input_gradient(module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    x = args[0] * 1
    if x.dtype == torch.float32 and x.requires_grad:
        x.register_hook(lambda grad: grad * 1.0001)
    return (x, *args[1:])


def check(name: str) -> None:
    model, layer = MODELS[name]
    source = load_source(
        asdict(model), asdict(Job(batch_size=2, image_size=128 if name == "faster_rcnn" else None))
    )
    batch = source.make_batch()
    loss = source.loss and (lambda output: source.loss(output, batch.targets))
    for label in ("as it is", f"fault in {layer!r}"):
        report = compare(source.model.train(), batch.args or batch.kwargs, loss=loss)
        print(name, label, report.verdict, repr(report.culprit_module), report.culprit_phase, flush=True)
        if not report.passed and label == "as it is":
            print(report)
        source.model.get_submodule(layer).register_forward_pre_hook(spoil_input_gradient)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        check(name)
