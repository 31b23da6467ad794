"""`torch.compile`'s arguments, and backends from other packages that decline a graph or repack a weight."""

import pytest
import torch
from nets import chain, randn, says
from torch import nn

from parity_runner import compare

GIVEN = []


@torch.library.custom_op("backends::linear", mutates_args=())
def own_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.addmm(bias, x, weight.t())


def with_linears(graph, linear):
    for node in graph.graph.find_nodes(op="call_function", target=torch._C._nn.linear):
        node.target = linear
    graph.recompile()
    return graph.forward


@torch._dynamo.register_backend
def only_linears(graph, example_inputs, **settings):
    GIVEN.append((settings, any(isinstance(each, torch.SymInt) for each in example_inputs)))
    return with_linears(graph, torch.ops.backends.linear)


PACKED = set()


def repacking_linear(x, weight, bias):
    """As zentorch's does, it remembers by address which weights it has laid out anew."""
    if weight.data_ptr() not in PACKED:
        PACKED.add(weight.data_ptr())
        KEPT.append(weight.data)
        weight.data.copy_(weight.data.flip(0))
    return own_linear(x, weight.flip(0), bias)


KEPT = []  # so that no other test's weight gets a packed one's address


@torch._dynamo.register_backend
def repacks(graph, example_inputs):
    return with_linears(graph, repacking_linear)


def compiled(model, backend, **settings):
    keys = {"execution": "compile", "compile": {"backend": backend, **settings}, "backward": False}
    return compare(model, randn(6, 8), **keys)


def net():
    return chain(first=nn.Linear(8, 16), act=nn.Tanh(), same=nn.Identity(), last=nn.Linear(16, 4))


def test_a_layer_that_the_backend_left_to_torch_is_not_passed():
    report = compiled(net(), "only_linears")
    assert report.verdict == "round_off" and says(report, "never ran `act` alone")
    outputs = report.tensors.query("role == 'output'").set_index("module").verdict
    assert (outputs["first"], outputs["act"]) == ("round_off", "inconclusive")


def test_a_model_of_which_the_backend_ran_nothing_is_inconclusive():
    report = compiled(chain(act=nn.Tanh()), "only_linears")
    assert (report.verdict, report.runs.cause[0]) == ("inconclusive", "not_compiled")


def test_a_repacked_weight_is_named_and_no_output_is_blamed_for_it():
    report = compiled(net(), "repacks")
    assert report.verdict == "mismatch"
    faults = report.tensors.query("verdict == 'mismatch'")
    assert set(faults.cause) == {"changed_weight"} and set(faults.module) == {"first", "last"}
    assert report.runs.output_max_abs_diff[0] < 1e-6 and report.runs.distinct_values[0] == 1
    assert "The backend changed it in place" in report.runs.summary[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_options_and_dynamic_reach_the_backend(dynamic):
    GIVEN.clear()
    options = {"config": {"hint": "f32"}}
    assert compiled(nn.Linear(8, 4), "only_linears", options=options, dynamic=dynamic).passed
    assert GIVEN and all(each == ({"options": options}, dynamic) for each in GIVEN)


@pytest.mark.parametrize(("fullgraph", "verdict"), [(False, "round_off"), (True, "crash")])
def test_fullgraph_refuses_a_graph_break(fullgraph, verdict):
    def function(x):
        torch._dynamo.graph_break()
        return x.sin()

    assert compiled(function, "eager", fullgraph=fullgraph).verdict == verdict


def test_an_unknown_backend_is_an_error_that_says_what_to_add():
    report = compiled(net(), "openvinno")
    assert report.verdict == "error" and "imports=" in report.runs.summary[0]
