"""Exported programs: healthy models in each runtime, and wrong translations beside torch.onnx.verification.

python benchmarks/exports.py healthy
python benchmarks/exports.py translations
"""

import argparse
import functools
import time
from unittest import mock

import torch
import torchvision
import transformers
from onnxscript import opset18 as op
from torch.onnx.verification import verify_onnx_program

from parity_runner import compare

ATEN = torch.ops.aten


def resnet18():
    net, images = torchvision.models.resnet18(), torch.randn(4, 3, 64, 64)
    for _ in range(30):  # so that both tools see BatchNorm's statistics as training leaves them
        net(images)
    return net.eval(), {"x": images}


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_key_value_heads=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).eval(), {"input_ids": torch.randint(256, (4, 32))}


def leaky(size):
    return {ATEN.relu.default: lambda x: op.LeakyRelu(x, alpha=size)}


def steeper(size):
    def silu(x):
        return op.Mul(x, op.Sigmoid(op.Mul(x, op.CastLike(op.Constant(value_float=1 + size), x))))

    return {ATEN.silu.default: silu}


def built(model):
    torch.manual_seed(0)
    return model()


def healthy():
    for model in (resnet18, llama):
        for execution in ("export", "onnxruntime", "aot_inductor"):
            started = time.monotonic()
            report = compare(*built(model), execution=execution, backward=False)
            print(
                f"| {model.__name__} | {execution} | {report.verdict} | {time.monotonic() - started:.0f} s |",
                flush=True,
            )


def translations():
    for model, wrong in ((resnet18, leaky), (llama, steeper)):
        for size in (0, 1e-4, 1e-2):
            net, inputs = built(model)
            export = functools.partial(
                torch.onnx.export, custom_translation_table=wrong(size) if size else {}
            )
            with mock.patch("torch.onnx.export", export):
                report = compare(net, inputs, execution="onnxruntime", backward=False)
            program = export(net, kwargs=inputs, verbose=False)
            (output,) = verify_onnx_program(program)
            values = verify_onnx_program(program, compare_intermediates=True)
            first = next((each.name for each in values if each.max_abs_diff > 1e-5), None)
            print(
                f"| {model.__name__} | {size:g} | {report.verdict} {report.culprit_module} "
                f"| {output.max_abs_diff:.1e} | {output.max_rel_diff:.1e} | {first}, of {len(values)} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["healthy", "translations"])
    {"healthy": healthy, "translations": translations}[parser.parse_args().table]()
