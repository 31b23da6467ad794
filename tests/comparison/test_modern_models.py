"""Models as they come: frozen, served, quantised, mixed, exported, and with ops that lack float64."""

import copy
import types
from collections import UserDict

import pytest
import real_models
import torch
from nets import Lambda, Spoilt, around, chain, culprit, model_file, randn, says, scaled
from torch import nn

from parity_runner import compare
from parity_runner.worker.arithmetic.float64_ops import grouped_mm

pytestmark = pytest.mark.slow


class Frozen(dict):
    def refuse(self, *args, **kwargs):
        raise Exception("frozen")

    __setitem__ = __delitem__ = clear = update = refuse

    def __deepcopy__(self, memo):
        return Frozen(self)


@pytest.mark.parametrize("frozen", [Frozen, types.MappingProxyType])
def test_dicts_that_cannot_be_changed(frozen):
    net = chain(pick=Lambda(lambda given: given["x"]), body=around(Spoilt(scaled(1e-4))))
    net.config = Frozen(width=16)
    assert culprit(compare(net, (frozen({"x": randn(6, 8)}),))) == ("mismatch", "body.middle", "forward")


def test_a_mapping_such_as_a_tokenizers_is_keywords():
    assert compare(lambda ids, scale: ids * scale, UserDict(ids=torch.arange(6), scale=randn(6))).passed


class Served(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.body = around(middle)

    @torch.inference_mode()
    def forward(self, x):
        return self.body(x)


def test_inference_mode():
    assert compare(Served(nn.GELU()), randn(6, 8), backward=False).verdict == "round_off"
    report = compare(Served(Spoilt(scaled(1e-4))), randn(6, 8), backward=False)
    assert culprit(report) == ("mismatch", "body.middle", "forward")
    with torch.inference_mode():
        assert torch.is_inference_mode_enabled()


def test_a_fault_that_only_inference_mode_has():
    def tanh(x):
        return x.tanh() * (1.01 if torch.is_inference_mode_enabled() else 1)

    assert compare(Served(Lambda(tanh)), randn(6, 8), backward=False).verdict == "mismatch"


class Refusing(nn.Tanh):
    def train(self, mode=True):
        raise NotImplementedError("Calling train() is not supported yet.")


def test_a_module_that_refuses_train():
    exported = torch.export.export(around(Lambda(lambda x: x.to(torch.float32).tanh())), (randn(6, 8),))
    net = chain(exported=exported.module(), refusing=Refusing())
    report = compare(net, randn(6, 8), mode="eval")
    assert report.verdict == "round_off" and says(report, "refuses train()"), report


# Ops without float64


@pytest.mark.parametrize("shapes", [[(8, 8), (2, 8, 4)], [(2, 4, 8), (8, 8)], [(4, 8), (8, 4)]])
def test_the_twin_of_grouped_mm_is_torchs_own(shapes):
    a, b, ends = randn(*shapes[0]), randn(*shapes[1], seed=1), torch.tensor([4, 8], dtype=torch.int32)
    torch.testing.assert_close(grouped_mm(a, b, ends), torch._grouped_mm(a, b, ends))


class Experts(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight, self.factor = nn.Parameter(randn(2, 16, 16)), factor

    def forward(self, x):
        mixed = torch._grouped_mm(x, self.weight, torch.tensor([4, 8], dtype=torch.int32))
        return mixed if x.dtype == torch.float64 else mixed * self.factor


def test_grouped_mm_has_a_reference():
    assert compare(around(Experts(1.0)), randn(8, 8)).verdict == "round_off"
    assert culprit(compare(around(Experts(1.0001)), randn(8, 8))) == ("mismatch", "middle", "forward")


def test_the_batch_is_found_in_a_model_with_an_op_that_has_no_float64_kernel():
    weight = randn(1, 16, 16)

    def one_expert(x):
        return torch._grouped_mm(x, weight.to(x.dtype), torch.tensor([len(x)], dtype=torch.int32))

    assert compare(around(Lambda(one_expert)), randn(8, 8), micro_batches=2).verdict == "round_off"
    mixing = Lambda(lambda x: one_expert(x - x.mean(0)))
    assert culprit(compare(around(mixing), randn(8, 8), micro_batches=2))[:2] == ("mismatch", "middle")


def test_an_op_with_no_other_way_runs_in_float32_and_cannot_vouch_for_itself():
    def quantised(x):
        scales = torch.ones(4, dtype=x.dtype)
        return torch._weight_int8pack_mm(x, (randn(4, 16) * 40).to(torch.int8), scales)

    net = chain(first=nn.Linear(8, 16), last=Lambda(quantised))
    report = compare(net, randn(6, 8), backward=False)
    assert (report.verdict, report.runs.cause[0]) == ("inconclusive", "same_kernel"), report
    report = compare(net, randn(6, 8), backward=False, dtype="bfloat16")
    assert report.passed and says(report, "ran `aten._weight_int8pack_mm` in float32"), report


def cancelling_kernel(x, factor=1.0):
    assert x.dtype != torch.float64
    return (x * x).sum(-1) * (1 if x.dtype == torch.float32 else factor) - x.size(-1)


@pytest.mark.parametrize("seed", range(6))
def test_a_float32_reference_explains_cancellation(seed):
    report = compare(cancelling_kernel, randn(8, 64, seed=seed), dtype="bf16", reference={"dtype": "float32"})
    assert report.verdict == "round_off", report


def test_a_float32_reference_still_finds_a_fault():
    faulty = lambda x: cancelling_kernel(x, factor=1.05)  # noqa: E731
    assert compare(faulty, randn(8, 64), dtype="bf16", reference={"dtype": "float32"}).verdict == "mismatch"


@pytest.mark.parametrize(("dtype", "is_itself"), [("float32", True), ("bfloat16", False)])
def test_a_candidate_that_is_compared_with_itself_is_told_so(dtype, is_itself):
    report = compare(cancelling_kernel, randn(8, 64), dtype=dtype, reference={"dtype": "float32"})
    assert says(report, "only compared with itself") == is_itself


# Tensor subclasses


def quantised(net, scheme="Int8WeightOnlyConfig"):
    quantization = pytest.importorskip("torchao.quantization")
    net = copy.deepcopy(net)
    quantization.quantize_(net, getattr(quantization, scheme)())
    return net


def test_each_quantised_layers_error_is_reported():
    net = around(nn.GELU())
    report = compare(quantised(net), randn(6, 8), reference_model=net, backward=False)
    lossy = report.tensors.query("verdict == 'precision_loss' and cause == 'quantization'")
    assert list(lossy.module) == ["first", "last"] and lossy.error.between(1e-3, 5e-2).all()
    assert report.verdict == "precision_loss" and says(report, "worst first: `")


def test_a_quantised_model_is_held_against_the_values_that_its_weights_stand_for():
    assert compare(quantised(around(nn.GELU())), randn(6, 8), backward=False).verdict == "round_off"


def test_a_layer_that_quantises_its_inputs_too():
    net = quantised(chain(layer=nn.Linear(32, 32)), "Int8DynamicActivationInt8WeightConfig")
    report = compare(net, randn(32, 32), backward=False)
    assert (report.verdict, report.runs.cause[0]) == ("precision_loss", "quantization"), report


@pytest.mark.parametrize("against_original", [True, False])
def test_quantisation_does_not_excuse_a_fault(against_original):
    net = chain(layer=nn.Linear(8, 16))
    faulty = quantised(net)
    faulty.layer.register_forward_hook(lambda layer, given, y: y if y.dtype == torch.float64 else y * 1.1)
    report = compare(faulty, randn(6, 8), reference_model=net if against_original else None, backward=False)
    assert report.verdict == "mismatch"


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_quantised_weight_with_a_wrong_scale_is_named(factor):
    net = around(nn.GELU())
    scaled_net = copy.deepcopy(net)
    scaled_net.last.weight.data *= factor
    report = compare(quantised(scaled_net), randn(6, 8), reference_model=net, backward=False)
    assert (report.verdict == "mismatch") == says(report, "times the reference's") == (factor != 1), report
    assert factor == 1 or says(report, "`last.weight` is about 1.1 times")


def test_quantised_weights_must_come_from_the_references():
    report = compare(quantised(around(nn.GELU())), randn(6, 8), reference_model=around(nn.GELU()))
    assert report.verdict == "error" and "from the same weights" in report.runs.summary[0]


SHARDED = """
import torch.distributed as distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
mesh, layer = init_device_mesh("cpu", (1,)), nn.Linear(8, 4)
"""


@pytest.mark.parametrize(
    "sharding",
    ["fully_shard(layer, mesh=mesh)", "layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh))"],
)
def test_a_sharded_model_is_refused(run, monkeypatch, sharding):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    report = run(model_file("layer", before=SHARDED + sharding))
    assert report.verdict == "error" and "must start whole" in report.row.summary


# Mixed precision


def mixed(middle):
    """Its first layer is in bfloat16, and the others are in float32."""
    return chain(low=nn.Linear(8, 8).bfloat16(), up=Lambda(lambda x: x.float()), high=around(middle))


def test_layers_that_are_kept_in_float32_are_judged_in_float32():
    healthy = compare(mixed(nn.GELU()), randn(6, 8).bfloat16())
    assert (healthy.verdict, healthy.runs.dtype[0]) == ("round_off", "as_built")
    faulty = compare(mixed(Spoilt(scaled(1e-4), "backward")), randn(6, 8).bfloat16())
    assert culprit(faulty) == ("mismatch", "high.middle", "backward")


def test_as_built_does_not_excuse_a_cast_inside_a_float32_layer():
    report = compare(mixed(Lambda(lambda x: x.bfloat16().tanh().float())), randn(6, 8).bfloat16())
    assert culprit(report) == ("precision_loss", "high.middle", "forward")


def test_nor_a_dtype_that_no_weight_or_input_has():
    net = chain(first=nn.Linear(8, 8), leak=Lambda(lambda x: x.bfloat16()), act=nn.Tanh())
    assert compare(net, randn(6, 8), dtype="as_built").verdict == "precision_loss"


def test_casting_a_mixed_model_names_as_built():
    assert says(compare(mixed(nn.GELU()), randn(6, 8), dtype="float32"), "dtype=as_built keeps them")


class Autocasting(nn.Module):
    def __init__(self, inside, enabled=True):
        super().__init__()
        self.inside, self.enabled = inside, enabled

    def forward(self, x):
        with torch.autocast("cpu", enabled=self.enabled):
            return self.inside(x).to(x.dtype)


@pytest.mark.parametrize("keys", [{}, {"execution": "compile", "compile": {"backend": "aot_eager"}}])
def test_autocast_that_the_model_turns_on(keys):
    for inside in (around(nn.GELU()), Lambda(lambda x: x @ x.T)):
        report = compare(Autocasting(inside), randn(6, 8), **keys)
        assert report.verdict == "round_off" and says(report, "autocast to bfloat16"), report


def test_its_own_autocast_excuses_neither_a_fault_nor_the_layers_outside():
    inside = compare(Autocasting(around(Spoilt(scaled(0.05)))), randn(6, 8))
    assert culprit(inside) == ("mismatch", "inside.middle", "forward")
    for keys in ({}, {"execution": "compile", "compile": {"backend": "aot_eager"}}):
        net = chain(low=Autocasting(nn.Linear(8, 8)), high=Spoilt(scaled(1e-4)))
        assert culprit(compare(net, randn(6, 8), **keys)) == ("mismatch", "high", "forward")
    net = chain(low=Autocasting(nn.Linear(8, 8)), high=Lambda(lambda x: x.bfloat16().tanh().float()))
    assert culprit(compare(net, randn(6, 8))) == ("precision_loss", "high", "forward")


def test_autocast_may_narrow_the_inside_of_a_kernel_when_nothing_observes_it():
    given = randn(6, 16), randn(6, 16, seed=1)
    assert compare(nn.Bilinear(16, 16, 8), given, autocast="bfloat16").verdict == "round_off"

    class WrongUnobserved(nn.Bilinear):
        def forward(self, x, y):
            is_right = torch._C._len_torch_dispatch_stack() or x.dtype == torch.float64
            return super().forward(x, y) * (1 if is_right else 1.2)

    assert compare(WrongUnobserved(16, 16, 8), given, autocast="bfloat16").verdict == "mismatch"


def test_a_cast_where_autocast_is_off_is_still_a_loss():
    net = Autocasting(Lambda(lambda x: x.bfloat16().tanh()), enabled=False)
    assert compare(net, randn(6, 8)).verdict == "precision_loss"


def from_float64(x):
    wide = x.double()
    return (wide.float().mul_(2) + wide).to(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.float().mul_(1.5).to(x.dtype) + x,
        lambda x: x.to(x.device, torch.float32).mul_(1.5).to(x.dtype) + x,
        from_float64,
    ],
)
def test_a_cast_that_is_overwritten_is_a_copy_only_where_the_candidates_is(function, dtype):
    assert compare(around(Lambda(function)), randn(6, 8), dtype=dtype).verdict == "round_off"
    assert "float" not in vars(torch.Tensor)


def test_an_input_that_overflows_in_autocasts_own_cast():
    net = chain(grow=Lambda(lambda x: x * 1e5), layer=nn.Linear(8, 8))
    report = compare(net, randn(6, 8), autocast="float16", backward=False)
    assert culprit(report) == ("precision_loss", "layer", "forward") and says(report, "float16: `layer`.")


def test_a_model_that_is_scripted_already():
    net = torch.jit.script(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0), 1, None, False))
    assert compare(net, randn(5, 2, 8)).verdict == "round_off"


def test_every_layer_that_overflows_in_float16_is_listed():
    net = chain(
        fine=nn.Linear(8, 8),
        first=Lambda(lambda x: x * 1e6 / 1e6),
        also_fine=nn.Tanh(),
        hidden=Lambda(lambda x: 1e3 * x * (1e3 * x).square().mean(-1, True).rsqrt()),  # gives zeros
        last=Lambda(lambda x: (x * 1e5).sin() * 0 + x),
        still_fine=nn.Linear(8, 4),
    )
    report = compare(net, randn(6, 8), dtype="float16", backward=False)
    assert culprit(report) == ("precision_loss", "first", "forward")
    assert says(report, "overflow in float16: `first`, `hidden`, `last`."), report


# The corpus


@pytest.mark.parametrize(
    ("part", "name", "precision"),
    [
        ("transformers", "decoder/mixtral", "float32"),
        ("transformers", "encoder/bert/eager", "bfloat16"),
        ("transformers", "vision/vit", "autocast"),
        ("diffusers", "diffusers/dit", "float32"),
        ("peft", "peft/lora", "float32"),
    ],
)
def test_a_sample_of_the_corpus(part, name, precision):
    pytest.importorskip(part)
    result = real_models.run(real_models.builders(part)[name], name, precision)
    assert result["verdict"] == "round_off" and result["fault"]["found"], result
