"""These tests run on the stand-in for CUDA, and on a real GPU too where there is one."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from parity_runner.launch import server
from parity_runner.worker.base.compat import RELEASE

BACKENDS = Path(__file__).parent.parent / "backends"


@pytest.fixture(scope="session", autouse=True)
def _fresh_fork_server():
    """An earlier test's imports may have started CUDA in it. Each worker would then import torch anew."""
    for each in server._servers.values():
        each.close()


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


@pytest.fixture(scope="module", params=["sim", "cuda"])
def beside_gpu(request):
    """Calls `function(device, *args)` in a process that has the device, as a user of the Python API does."""
    device = request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if device == "sim" and RELEASE < (2, 10):
        pytest.skip("backends in Python need torch 2.10")
    sys.path.append(str(BACKENDS))  # a spawned process starts with ours
    first = (importlib.import_module, ("sim_gpu" if device == "sim" else "torch",))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), *first) as pool:

        def call(function, *args):
            pool.submit(exec, "import torch; torch.manual_seed(0)").result()
            return pool.submit(function, device, *args).result()

        yield call
    sys.path.remove(str(BACKENDS))


def _running_on(device, imports, run, monkeypatch):
    monkeypatch.chdir(BACKENDS)  # for workers
    monkeypatch.setenv("PYTHONPATH", str(BACKENDS), prepend=os.pathsep)  # for reproducers

    def run_there(model, reference_too=False, **keys):
        there = {"device": device, "imports": imports}
        return run(model, reference=there if reference_too else None, **there, **keys)

    # For a model file that names the device, which its reference must then know too.
    run_there.preamble = "".join(f"import {name}; " for name in imports) + f"GPU = {device!r}"
    return run_there
