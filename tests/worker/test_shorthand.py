"""Tensors that follow from stored ones take no room, and read back with the very same bits."""

import pytest
import torch

from parity_runner.worker.base.recording import Recording, Writer
from parity_runner.worker.protocol.keys import Key

INPUT, OUTPUT = Key("act", 0, "input", "0"), Key("act", 0, "output", "")
ARRIVING, LEAVING = Key("act", 0, "grad_output", "output."), Key("act", 0, "grad_input", "0")
COPY = Key("next", 0, "grad_output", "output.")
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def around_a_relu(dtype):
    torch.manual_seed(0)
    x, gradient = torch.randn(2, 400, 500).to(dtype)
    leaving = torch.where(x > 0, gradient, 0)
    return {INPUT: x, OUTPUT: x.relu(), ARRIVING: gradient, LEAVING: leaving, COPY: gradient.clone()}


def stored_and_read(folder, tensors):
    with Writer(str(folder)) as writer:
        for key, tensor in tensors.items():
            writer.add(key, tensor)
        writer.note(complete=True)
    recording = Recording(str(folder))
    for key, tensor in tensors.items():
        assert torch.equal(recording[key].view(torch.uint8), tensor.view(torch.uint8)), key
    return {key: entry["made"][0] for key, entry in recording.entries.items() if "made" in entry}


@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_relus_and_their_gradients_are_not_stored(tmp_path, dtype):
    assert stored_and_read(tmp_path, around_a_relu(dtype)) == {OUTPUT: "relu", LEAVING: "gated", COPY: "copy"}


@pytest.mark.parametrize("key", [OUTPUT, LEAVING, COPY])
@pytest.mark.parametrize("value", [1e-30, -0.0, float("nan")])
def test_a_tensor_with_one_other_value_is_stored(tmp_path, key, value):
    tensors = around_a_relu(torch.float32)
    tensors[key][-1, -1] = value
    assert key not in stored_and_read(tmp_path, tensors)
