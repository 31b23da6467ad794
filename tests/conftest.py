import gc
import itertools
import os
import random
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis.internal.conjecture import providers

from parity_runner import Report
from parity_runner.config.catalog import BUILTIN_MODELS
from parity_runner.config.validate import checked
from parity_runner.job import run_job
from parity_runner.worker.protocol.schema import Job, Model, Optimizer, Reference


def pytest_configure(config):
    # The processes of `pytest -n` inherit this. OpenMP's waiting threads would spin on each other's cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Even when derandomized, Hypothesis tries the constants of whichever of our modules are imported by then.
    if hasattr(providers, "_local_constants"):
        providers._get_local_constants = lambda: providers._local_constants


def _seed():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def pytest_collectstart(collector):
    # Some files build layers as they are imported, and torch starts each process with another seed.
    if isinstance(collector, pytest.Module):
        _seed()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    # A fixture that tests share is built before `_seeded` runs, after whichever test came last.
    if fixturedef.scope != "function":
        _seed()


def pytest_collection_finish():
    # By now millions of objects have been imported, and each full collection would walk them all.
    gc.freeze()


@pytest.fixture(scope="session")
def old_python():
    """The interpreter of a real torch 1.3.1."""
    path = Path(os.environ.get("PARITY_ENVS", "envs"), "1.3.1", "bin", "python")
    if not path.exists():
        pytest.skip("no torch 1.3.1: set PARITY_ENVS to a folder that holds 1.3.1/bin/python")
    return str(path.absolute())


@pytest.fixture(autouse=True)
def _seeded():
    _seed()


@pytest.fixture
def run(tmp_path):
    """Runs a job in real worker processes. `model` is a `Model`, a name, or the text of a model file."""
    numbers = itertools.count()

    def run_job_on(model, reference=None, **keys):
        if isinstance(model, Model):
            described = model
        elif "\n" in model:
            path = tmp_path / "net.py"
            path.write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(model))
            described = Model(source="file", path=str(path))
        else:
            described = Model(source="builtin" if model in BUILTIN_MODELS else "torchvision", name=model)
        if isinstance(keys.get("optimizer"), str):
            keys["optimizer"] = Optimizer(keys["optimizer"])
        folder = tmp_path / f"run{next(numbers)}"
        job = checked(Job(model=described, reference=Reference(**reference or {}), **keys))
        report = Report(run_job(job, folder), folder)
        report.folder, report.row = folder, report.runs.iloc[0]
        return report

    return run_job_on
