"""These tests run on the stand-in for CUDA, and on a real GPU too where there is one."""

import os
from pathlib import Path

import pytest
import torch

from parity_runner.worker.base.compat import RELEASE

BACKENDS = Path(__file__).parent.parent / "backends"


@pytest.fixture
def on_sim(run, monkeypatch):
    """As `run`, on the stand-in alone."""
    if RELEASE < (2, 10):
        pytest.skip("backends in Python need torch 2.10")
    return _running_on("sim", ["sim_gpu"], run, monkeypatch)


@pytest.fixture(params=["sim", "cuda"])
def on_gpu(request, run, monkeypatch):
    if request.param == "sim":
        return request.getfixturevalue("on_sim")
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return _running_on("cuda", [], run, monkeypatch)


def _running_on(device, imports, run, monkeypatch):
    monkeypatch.chdir(BACKENDS)  # for workers
    monkeypatch.setenv("PYTHONPATH", str(BACKENDS), prepend=os.pathsep)  # for reproducers

    def run_there(model, reference_too=False, **keys):
        there = {"device": device, "imports": imports}
        return run(model, reference=there if reference_too else None, **there, **keys)

    return run_there
