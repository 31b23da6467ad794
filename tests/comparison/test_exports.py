"""Exported programs, as torch, AOTInductor and ONNX Runtime run them."""

import importlib.util

import pytest
import torch
from nets import Lambda, around, assert_reproduces, chain, culprit, randn, says
from torch import nn

from parity_runner import compare

needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnxscript"), reason="no onnx extra")
ONNX = pytest.param("onnxruntime", marks=needs_onnx)


def exported(net, inputs, execution, **keys):
    return compare(net.eval(), inputs, execution=execution, backward=False, **keys)


class Awkward(nn.Linear):
    def forward(self, x, times, nothing=None, *, other):
        return {"scaled": super().forward(x) * times, "absent": nothing, "more": (other.T * 2,)}


class CallsAwkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Awkward(8, 8), Awkward(8, 8)
        self.in_place = nn.ReLU(inplace=True)

    def forward(self, x, times, other):
        x = self.in_place(x * 2)
        return [layer(x[:, ::2], times, other=other) for layer in (self.first, self.second)]


@pytest.mark.parametrize("execution", ["export", "aot_inductor", ONNX])
@pytest.mark.slow
def test_a_healthy_program_is_judged_by_layer_and_whole(execution):
    report = exported(CallsAwkward(), {"x": randn(4, 16), "times": 2, "other": randn(3, 2)}, execution)
    assert report.verdict == "round_off" and not says(report, "Not convertible"), report
    assert {"first", "second"} <= set(report.tensors.module) and "end_to_end" in set(report.tensors.role)


@needs_onnx
@pytest.mark.slow
def test_resnet18_passes_through_onnx_runtime(run):
    report = run("resnet18", image_size=32, execution="onnxruntime", mode="eval", backward=False)
    assert report.verdict == "round_off" and not says(report, "Not convertible"), report


@pytest.mark.parametrize("execution", ["export", ONNX])
@pytest.mark.slow
def test_a_small_llama_passes(execution):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))
    report = exported(llama, {"input_ids": torch.randint(64, (2, 8))}, execution)
    assert report.verdict == "round_off" and not says(report, "Not convertible"), report


MISTRANSLATED = """
import functools, os
from onnxscript import opset20 as op

def tanh_gelu(x, approximate: str = "none"):
    return op.Gelu(x, approximate="tanh")

if not os.environ.get("FIXED"):
    table = {torch.ops.aten.gelu.default: tanh_gelu}
    torch.onnx.export = functools.partial(torch.onnx.export, custom_translation_table=table)

def build():
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.GELU(), nn.Linear(8, 8)), nn.Tanh())

def inputs():
    return torch.randn(6, 8)
"""


@needs_onnx
@pytest.mark.slow
def test_a_wrong_translation_is_found_at_its_layer(run):
    report = run(MISTRANSLATED, execution="onnxruntime", mode="eval", backward=False)
    assert culprit(report) == ("mismatch", "1.0", "forward") and says(report, "In eager mode it passes.")
    assert_reproduces(report)


def test_a_model_that_cannot_be_exported_gets_the_reason_and_the_module():
    net = around(chain(branch=Lambda(lambda x: x.sin() if x.sum() > 0 else x.cos())))
    report = exported(net, randn(6, 8), "export")
    assert report.verdict == "error"
    assert "at `middle.branch` (Lambda): Could not guard on data-dependent" in report.runs.summary[0]


@needs_onnx
@pytest.mark.slow
def test_an_op_with_no_translation_gets_its_module():
    summary = exported(around(Lambda(torch.special.bessel_j0)), randn(6, 8), "onnxruntime").runs.summary[0]
    assert "at `middle` (Lambda): No ONNX function found" in summary and "bessel_j0" in summary


@needs_onnx
def test_buffers_that_change_inside_a_runtime_are_an_error():
    net = chain(norm=nn.BatchNorm1d(8))
    report = compare(net, randn(6, 8), execution="onnxruntime", backward=False)
    assert report.verdict == "error" and "Set mode=eval" in report.runs.summary[0]
    assert compare(net, randn(6, 8), execution="export", backward=False).verdict == "round_off"


def test_a_layer_that_cannot_be_exported_alone_is_named():
    class Boxed(nn.Module):
        def __init__(self):
            super().__init__()
            self.unbox = Lambda(lambda box: box.value.sin())

        def forward(self, x):
            return self.unbox(type("Box", (), {"value": x})())

    report = exported(around(Boxed()), randn(6, 8), "export")
    assert report.passed and says(report, "checked only in the whole: `middle.unbox`"), report


@pytest.mark.parametrize("execution", ["export", "aot_inductor", "onnxruntime"])
def test_a_backward_pass_is_refused_with_what_to_set(execution):
    with pytest.raises(ValueError, match="set backward=false"):
        compare(nn.Tanh(), randn(3), execution=execution)
