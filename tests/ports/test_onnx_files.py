"""model=onnx: an existing file, in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from decoders import PLACES, Original, TorchPort, tokens
from nets import chain, culprit, randn, says
from onnx import helper, numpy_helper
from torch import nn

from parity_runner import compare


@pytest.fixture
def original():
    return chain(first=nn.Linear(8, 16), act=nn.Tanh(), last=nn.Linear(16, 8))


@pytest.fixture
def written(original, tmp_path):
    """Writes `original` by hand, as no exporter would name it."""

    def write(middle="Tanh", outputs=("y",), shape=("n", 8), dtype=np.float32, original=original, **saving):
        weights = [p.detach().numpy().T.astype(dtype) for p in original.parameters()]
        nodes = [
            helper.make_node("MatMul", ["given", "w0"], ["a"]),
            helper.make_node("Add", ["a", "w1"], ["b"]),
            helper.make_node(middle, ["b"], ["c"]),
            helper.make_node("Gemm", ["c", "w2", "w3"], ["y"]),
            helper.make_node("Exp", ["y"], ["more"]),
        ]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            nodes,
            "port",
            [helper.make_tensor_value_info("given", kind, shape)],
            [helper.make_tensor_value_info(name, kind, None) for name in outputs],
            [numpy_helper.from_array(each, f"w{number}") for number, each in enumerate(weights)],
        )
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
        onnx.save(model, tmp_path / "port.onnx", **saving)
        return tmp_path / "port.onnx"

    return write


def checked(path, original, **keys):
    return compare(path, randn(12, 8), reference_model=original, **keys)


@pytest.mark.parametrize("saving", [{}, {"save_as_external_data": True, "size_threshold": 0}])
def test_a_right_file_passes_and_its_weights_pair_up(written, original, saving):
    report = checked(written(**saving), original)
    assert report.verdict == "round_off", report
    assert report.pairs.set_index("reference").loc["first.weight", "view"] == "transposed"


def test_another_op_is_named_in_the_original_with_the_files_name_beside_it(written, original):
    report = checked(written("Softsign"), original)
    assert culprit(report) == ("mismatch", "act", "forward") and "that is `c`" in report.runs.summary[0], (
        report
    )


def test_a_float16_file_is_judged_in_float16(written, original):
    report = checked(written(dtype=np.float16), original)
    assert report.verdict == "round_off" and says(report, "Its weights are float16"), report


def test_the_file_as_it_is_has_the_last_word(written, original, monkeypatch):
    class WrongWhenOptimised(onnxruntime.InferenceSession):
        def run(self, *arguments):
            level = self.get_session_options().graph_optimization_level
            is_optimised = level != onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            return [each * np.float32(1.0001 if is_optimised else 1) for each in super().run(*arguments)]

    monkeypatch.setattr(onnxruntime, "InferenceSession", WrongWhenOptimised)
    assert culprit(checked(written(), original)) == ("mismatch", "", "forward")


@pytest.mark.parametrize(
    ("outputs", "exempt", "verdict"),
    [
        (["y", "c"], [], "round_off"),
        (["y", "more"], [], "inconclusive"),
        (["y", "more"], ["more"], "round_off"),
        (["c"], [], "mismatch"),
        (["more"], [], "mismatch"),
    ],
)
def test_the_files_outputs_must_all_be_checked(written, original, outputs, exempt, verdict):
    assert checked(written(outputs=outputs), original, tolerance={"exempt": exempt}).verdict == verdict


@pytest.mark.parametrize(("names", "verdict"), [("yc", "round_off"), ("ab", "round_off"), ("cy", "mismatch")])
def test_an_output_with_a_name_of_the_originals_must_be_that_one(written, names, verdict):
    original = chain(first=nn.Linear(8, 8), act=nn.Tanh(), last=nn.Linear(8, 8))
    path = written(outputs=("y", "c"), original=original)

    def named(x):
        return dict(zip(names, (original(x), original.act(original.first(x))), strict=True))

    assert checked(path, named).verdict == verdict


@pytest.mark.parametrize(
    ("of_output", "verdict"), [(lambda y: y[:, :5], "inconclusive"), (lambda y: y.reshape(8, 12), "mismatch")]
)
def test_an_output_that_holds_more_or_has_the_wrong_axes_does_not_pass(written, original, of_output, verdict):
    assert checked(written(), lambda x: of_output(original(x))).verdict == verdict


def test_a_second_output_that_stops_short_is_a_mismatch(written, original):
    def with_hidden(x):
        return original(x), original.act(original.first(x)).exp()

    assert checked(written(outputs=("y", "c")), with_hidden).verdict == "mismatch"


def test_a_batch_of_another_shape_is_a_clear_error(written, original):
    assert "takes `given` with shape [4, 8]" in checked(written(shape=(4, 8)), original).runs.error[0]


@pytest.mark.parametrize("keep", [0, 100])
def test_a_damaged_file_is_a_clear_error(written, original, keep):
    path = written()
    path.write_bytes(path.read_bytes()[:keep])
    assert "is damaged or is not an ONNX model" in checked(path, original).runs.error[0]


def test_weights_outside_the_files_folder_are_not_read(written, original, tmp_path):
    model = onnx.load(
        written(save_as_external_data=True, size_threshold=0, location="w"), load_external_data=False
    )
    for weight in model.graph.initializer:
        weight.external_data[0].value = "../w"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "port.onnx").write_bytes(model.SerializeToString())
    assert checked(tmp_path / "inner" / "port.onnx", original).verdict == "error"


@pytest.mark.slow
@pytest.mark.parametrize("slip", [None, "scale", "transposed"])
def test_an_exported_port(tmp_path, slip):
    torch.onnx.export(TorchPort(slip).eval(), (tokens(),), tmp_path / "port.onnx", verbose=False)
    report = compare(tmp_path / "port.onnx", tokens(), reference_model=Original())
    assert report.verdict == ("mismatch" if slip else "round_off"), report
    assert report.culprit_module == (slip and f"blocks.1.{PLACES[slip]}")
