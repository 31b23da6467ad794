import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from nets import Spoilt, around, chain, randn, scaled
from torch import nn

from parity_runner import assert_parity, backward_graph, compare, load_report


def test_the_callers_model_random_state_and_switches_are_left_alone():
    net, x = around(chain(norm=nn.BatchNorm1d(16), drop=nn.Dropout())), randn(6, 8)
    state = {name: value.clone() for name, value in net.state_dict().items()}

    def surroundings():
        switches = (torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled)
        draws = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
        return switches, draws, torch.get_num_threads(), torch.get_default_dtype(), nn.Module.__call__

    before = surroundings()
    with torch.inference_mode():
        report = compare(net, x, dtype=torch.bfloat16, mkldnn=False, threads=1, seed=5)
    assert report.verdict == "round_off" and "backward" in set(report.tensors.phase)
    assert surroundings() == before
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert net.training and not x.requires_grad and all(p.grad is None for p in net.parameters())


def test_assert_parity_fails_with_the_summary():
    assert assert_parity(around(nn.Tanh()), randn(6, 8)).passed
    with pytest.raises(AssertionError, match=r"mismatch: In the backward pass of `middle`"):
        assert_parity(around(Spoilt(scaled(0.01), "backward")), randn(6, 8))


def test_a_bare_function_with_a_loss_against_another():
    def mine(a, b):
        return (a * b).sum(-1)

    inputs = {"a": randn(5, 7), "b": randn(5, 7, seed=1)}
    same = compare(
        mine, inputs, loss=lambda y: y.square().sum(), reference_model=lambda a, b: torch.linalg.vecdot(a, b)
    )
    assert (same.verdict, same.runs.model[0]) == ("round_off", "mine")
    assert compare(mine, inputs, reference_model=lambda a, b: (a * b).mean(-1)).verdict == "mismatch"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"dtpye": "float32"}, "dtype"),
        ({"dtype": "float33"}, "float32"),
        ({"tolerance": "bitwize"}, "bitwise"),
        ({"reference": {"devcie": "cpu"}}, "device"),
        ({"repeats": "many"}, "repeats"),
        ({"python": "elsewhere"}, "command line"),
    ],
)
def test_a_bad_argument_names_the_nearest_choice(keys, words):
    with pytest.raises(ValueError, match=words):
        compare(nn.Tanh(), randn(3), **keys)


def test_inputs_that_do_not_fit_are_an_error_and_no_pass():
    report = compare(around(nn.Tanh()), randn(6, 9))
    assert (report.verdict, report.passed) == ("error", False)
    assert "Both sides raise in the forward pass of `first`" in repr(report)


def test_kept_tensors_and_the_report_load_again(tmp_path):
    compare(around(Spoilt(scaled(0.5), "backward")), randn(6, 8), keep=["middle"], output_dir=tmp_path)
    report = load_report(tmp_path)
    ours, theirs = report.kept("candidate"), report.kept("reference")
    np.testing.assert_allclose(ours["middle[0].output.0"], np.tanh(theirs["middle[0].input.0"]), atol=1e-6)
    np.testing.assert_allclose(
        ours["middle[0].grad_input.0"], 1.5 * theirs["middle[0].grad_input.0"], rtol=1e-5
    )
    assert "middle" in report._repr_html_()
    assert report.graph.query("grad_fn == 'TanhBackward0'").module.item() == "middle"


def test_a_grad_fn_leads_to_its_module_and_line():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 5, 2)

        def forward(self, x):
            return self.conv(x).sin()

    graph = backward_graph(Net(), randn(1, 3, 4, 4))
    assert graph[graph.output.grad_fn]["module"] == ""
    conv = graph[graph.output.grad_fn.next_functions[0][0]]
    assert conv["module"] == "conv" and "3, 5, kernel_size=(2, 2)" in conv["settings"]
    assert conv["source"] == f"{__file__}:{Net.forward.__code__.co_firstlineno + 1}"
    graph.output.sum().backward()


def test_the_api_needs_no_hydra():
    code = "import sys; from parity_runner import *; print('hydra' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


COMPILES_AFTERWARDS = """
import torch
from torch.utils.checkpoint import checkpoint
from parity_runner import assert_parity

class Net(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False).clamp(min=torch.finfo(x.dtype).eps)

net, x = Net(torch.nn.Linear(4, 4)), torch.randn(3, 4)
assert_parity(net, x)
assert torch._dynamo.utils.unpatched_nn_module_call is torch.nn.Module.__call__
torch.testing.assert_close(torch.compile(net, backend="eager", fullgraph=True)(x), net(x))
"""


def test_the_caller_can_compile_after_a_pass_that_was_the_first_to_import_the_compiler():
    assert subprocess.run([sys.executable, "-c", COMPILES_AFTERWARDS]).returncode == 0


def test_the_callers_autocast_does_not_reach_the_comparison():
    with torch.autocast("cpu"):
        assert compare(torch.nn.Linear(8, 8), randn(4, 8)).verdict == "round_off"
        assert torch.is_autocast_enabled("cpu")


def test_flags_that_torchs_test_helpers_froze_are_set_and_frozen_again(monkeypatch):
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    assert compare(torch.sin, randn(8), mkldnn=False).verdict == "round_off"
    assert torch.backends.flags_frozen() and torch.backends.mkldnn.enabled


def test_a_default_device_still_reaches_randn_after_a_comparison_that_replaced_it():
    class Placing(nn.Linear):
        def forward(self, x):
            with torch.device("cpu"):
                return super().forward(x) + torch.ones(8)

    model = Placing(8, 8)
    model.compile(backend="eager")  # so that its draws cannot be replayed
    torch.utils._device._device_constructors.cache_clear()  # as in a new process
    compare(model, randn(6, 8))
    with torch.device("meta"):
        assert torch.randn(1).is_meta


@pytest.mark.parametrize(("is_marked", "verdict"), [(False, "round_off"), (True, "mismatch")])
def test_a_flag_on_a_parameter_reaches_the_copies(is_marked, verdict):
    class Marked(nn.Linear):
        def forward(self, x):
            takes_fast_path = getattr(self.weight, "is_packed", False) and x.dtype != torch.float64
            return super().forward(x) * (1.01 if takes_fast_path else 1)

    layer = Marked(8, 8)
    layer.weight.is_packed = is_marked
    assert compare(layer, randn(4, 8)).verdict == verdict
