"""model=jax: a function and its weights, with gradients."""

from pathlib import Path

import pytest
from nets import culprit

from parity_runner.worker.protocol.schema import Model

FOLDER = f"import sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\n"
DECODER = "import decoders\nbuild, inputs = decoders.Original, decoders.tokens\n"
DECODER_IN_JAX = """
import decoders, jax.numpy as jnp
def build(slip=None):
    return lambda weights, ids: decoders.forward(jnp, weights, ids, slip), decoders.checkpoint()
"""
STACK = """
import torch
def build():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(16, 16), nn.Tanh(), nn.LayerNorm(16))))
def inputs():
    return torch.randn(12, 16)
"""
STACK_IN_JAX = """
import jax, jax.numpy as jnp, numpy as np, original

@jax.custom_vjp
def tanh_with_a_wrong_gradient(x):
    return jnp.tanh(x)

tanh_with_a_wrong_gradient.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, g: (g * (1 - y * y) * 1.01,))

def build(slip=None):
    def layer(x, w):
        kernel = (w["kernel"] + jax.lax.stop_gradient(w["kernel"])) / 2 if slip == "weight" else w["kernel"]
        x = x @ (kernel * 2 if slip == "folded" else kernel) + w.get("bias", values[1])
        x = (tanh_with_a_wrong_gradient if slip == "gradient" else jnp.tanh)(x)
        x = x - x.mean(-1, keepdims=True)
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w["scale"] + w["shift"], None

    def function(weights, x):
        if slip == "raises":
            raise ValueError("It has no such layer.")
        for number in range(3) if slip != "scan" else ():
            x = layer(x, weights[number])[0]
        return jax.lax.scan(layer, x, weights)[0] if slip == "scan" else x

    values = [p.detach().numpy() for p in original.build().parameters()]
    weights = [dict(zip(("kernel", "bias", "scale", "shift"), values[4 * n :])) for n in range(3)]
    weights = [{**w, "kernel": w["kernel"].T / (2 if slip == "folded" else 1)} for w in weights]
    if slip == "closed over":
        del weights[0]["bias"]
    return function, jax.tree.map(lambda *each: np.stack(each), *weights) if slip == "scan" else weights
"""


@pytest.fixture
def check(run, tmp_path):
    def check_port(port, original, slip=None, **keys):
        (tmp_path / "port.py").write_text(FOLDER + port)
        (tmp_path / "original.py").write_text(FOLDER + original)
        model = Model(source="jax", path=str(tmp_path / "port.py"), args={"slip": slip})
        return run(model, {"model": Model(source="file", path=str(tmp_path / "original.py"))}, **keys)

    return check_port


def test_a_right_function_passes_with_each_weights_gradient(check):
    report = check(STACK_IN_JAX, STACK)
    assert report.verdict == "round_off", report
    assert (report.tensors.phase == "backward").sum() == 13


def test_a_wrong_gradient_is_named_where_it_starts(check):
    report = check(STACK_IN_JAX, STACK, "gradient")
    assert culprit(report) == ("mismatch", "7", "backward") and len(report.culprits) == 1, report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slip", "keys", "expected"),
    [
        ("scan", {}, ("round_off", None, None)),
        (None, {"dtype": "bfloat16"}, ("round_off", None, None)),
        (None, {"dtype": "float64"}, ("round_off", None, None)),
        ("weight", {}, ("mismatch", "6", "backward")),
        ("folded", {}, ("inconclusive", "", "backward")),
        ("folded", {"backward": False}, ("round_off", None, None)),
        ("closed over", {}, ("inconclusive", "", "backward")),
        ("raises", {}, ("crash", "", "forward")),
    ],
)
def test_other_functions(check, slip, keys, expected):
    report = check(STACK_IN_JAX, STACK, slip, **keys)
    assert culprit(report) == expected, report


@pytest.mark.slow
@pytest.mark.parametrize(("slip", "place"), [(None, None), ("scale", "blocks.1.attention")])
def test_a_decoder(check, slip, place):
    report = check(DECODER_IN_JAX, DECODER, slip)
    assert (report.verdict, report.culprit_module) == ("mismatch" if slip else "round_off", place), report


def test_a_file_that_builds_no_pair_is_a_clear_error(check):
    assert "must return (function, weights)" in check("build = lambda slip: print", STACK).row.error
