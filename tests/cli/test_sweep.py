"""Sweeps as whole processes, with real workers and launchers, and things that go wrong on the way."""

import contextlib
import dataclasses
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from namespaces import only_loopback

from parity_runner.cli.fingerprint import fingerprint
from parity_runner.config.schema import Job, Model
from parity_runner.config.validate import checked
from parity_runner.tables.store import read_tables

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and process groups")

PATIENCE_S = 300  # only so that a broken test ends

NET = """
import os, pathlib, signal, time
import torch

HERE = pathlib.Path(__file__).parent
relu = torch.relu


class Net(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, x):
        if self.fault == "dies" and x.dtype == torch.float32:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.relu(self.linear(x))


def build(fault="none"):
    if fault == "broken":
        raise RuntimeError("no such layer")
    if fault == "patches":
        torch.relu = lambda x: relu(x) * (1.5 if x.dtype == torch.float32 else 1)
    while fault == "waits" and (HERE / "hold").exists():
        (HERE / "reached").touch()
        time.sleep(0.05)
    return Net(fault)


def inputs(batch_size):
    return (torch.randn(batch_size, 8),)
"""

# Hydra runs callbacks in the launcher's own workers.
CLUSTER = """
import os, shutil, signal
from hydra.experimental.callback import Callback


class Mishaps(Callback):
    def __init__(self, shared_disk):
        self.shared_disk = shared_disk

    def on_job_start(self, config, **_):
        if config.model.args.fault == "lost":
            os.kill(os.getpid(), signal.SIGKILL)

    def on_job_end(self, config, **_):
        if not self.shared_disk:
            shutil.rmtree(config.hydra.runtime.output_dir)
"""


class Sweep:
    """A driver in a session of its own, as a terminal would start it."""

    def __init__(self, home, *words, out="out", wrapper=(), env=None):
        if not (home / "net.py").exists():
            (home / "net.py").write_text(NET)
        self.home, self.folder, self.log = home, home / out, home / f"{out}.log"
        command = [sys.executable, "-m", "parity_runner", "-m", "model.path=net.py", f"hydra.sweep.dir={out}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, *command, "threads=1", "reference.threads=1", *words],
                cwd=home,
                env={**os.environ, **(env or {})},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell's background jobs ignore Ctrl-C, and so would their children.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def finished(self):
        self.status = self.process.wait(PATIENCE_S)
        self.output = self.log.read_text()
        return self

    def held(self):
        """Waits until a job is held up, and returns every process of the sweep."""
        wait_until(lambda: (self.home / "reached").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return psutil.Process(self.process.pid).children(recursive=True)

    def column(self, name, job=""):
        return read_tables(self.folder / str(job)).runs[name].to_pylist()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def held_home(tmp_path):
    """A folder in which the job with the fault `waits` does not go on until the file `hold` is removed."""
    (tmp_path / "hold").touch()
    yield tmp_path
    (tmp_path / "hold").unlink(missing_ok=True)


@pytest.mark.slow
def test_each_failure_costs_only_its_job(tmp_path):
    words = ["batch_size=0,2", "model.args.fault=dies,broken,patches,none"]
    sweep = Sweep(tmp_path, *words).finished()
    assert sweep.column("verdict") == [*["error"] * 4, "crash", "error", "mismatch", "round_off"]
    assert sweep.status == 1  # of the worst verdict, which is not the highest status
    assert "batch_size=0 is not valid" in sweep.output
    assert "8 jobs" in sweep.output

    assert sweep.column("overrides", job=6)[0][-2:] == ["batch_size=2", "model.args.fault=patches"]
    assert sweep.column("run_id") == [sweep.column("run_id", job)[0] for job in range(8)]
    jobs_tensors = sum(read_tables(sweep.folder / str(job)).tensors.num_rows for job in range(8))
    assert read_tables(sweep.folder).tensors.num_rows == jobs_tensors > 0
    assert (sweep.folder / "report.html").exists()


@pytest.mark.slow
def test_each_job_has_its_own_trace(tmp_path):
    saving = Sweep(tmp_path, "batch_size=2,3", "save_trace=traces").finished()
    assert sorted(path.name for path in (tmp_path / "traces").iterdir()) == ["0", "1"]
    loading = Sweep(tmp_path, "batch_size=2,3", "load_trace=traces", out="judged").finished()
    assert (saving.status, loading.status) == (0, 0), loading.output
    assert loading.column("max_abs_diff") == saving.column("max_abs_diff")


@pytest.mark.slow
def test_a_sweep_survives_a_killed_driver_and_ctrl_c_and_is_resumed(held_home):
    killed = Sweep(held_home, "model.args.fault=none,patches,waits")
    processes = killed.held()
    killed.process.kill()
    killed.finished()
    wait_until(lambda: all(map(is_gone, processes)))
    first_ids = [killed.column("run_id", job)[0] for job in (0, 1)]
    assert killed.column("run_id") in (first_ids[:1], first_ids)  # the union, as last merged
    assert not list((killed.folder / "2").glob("*.parquet"))

    (held_home / "reached").unlink()
    stopped = Sweep(held_home, "model.args.fault=none,patches,other,waits", "resume=true")
    processes = stopped.held()
    os.killpg(stopped.process.pid, signal.SIGINT)
    assert stopped.finished().status == 130
    wait_until(lambda: all(map(is_gone, processes)))
    assert stopped.column("verdict") == ["round_off", "mismatch", "round_off"]
    assert stopped.column("run_id")[:2] == first_ids
    assert "3 of 4 jobs finished" in stopped.output
    assert "Traceback" not in stopped.output

    (held_home / "hold").unlink()
    resumed = Sweep(held_home, "model.args.fault=waits,patches,none", "resume=out", out="rest").finished()
    assert (resumed.status, resumed.column("verdict")) == (1, ["round_off", "mismatch", "round_off"])
    assert resumed.column("run_id")[1:] == first_ids[::-1]
    assert resumed.column("output_dir", job=2) == [str(resumed.folder / "2")]
    assert "Skipped 2 of 3 jobs" in resumed.output


@pytest.mark.parametrize(("folder", "earlier"), [("out/../out", "out"), ("out", "link")])
@pytest.mark.slow
def test_resuming_in_place_under_another_name_mixes_no_jobs_up(tmp_path, folder, earlier):
    Sweep(tmp_path, "model.args.fault=none,patches").finished()
    (tmp_path / "link").symlink_to("out")
    words = ["model.args.fault=patches,none", f"hydra.sweep.dir={folder}", f"resume={earlier}"]
    assert Sweep(tmp_path, *words).finished().column("verdict") == ["mismatch", "round_off"]


def test_the_fingerprint_follows_the_config_the_model_and_the_backend(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site")
    files = [tmp_path / name for name in ("net.py", "layers.py", "site/backend/kernels.so", "weights.pt")]
    (tmp_path / "site/backend").mkdir(parents=True)
    for file in files:
        file.write_text("")
    job = checked(Job(model=Model(path=files[0], weights=str(files[3])), imports=["backend"]))
    seen = [fingerprint(job)]
    assert fingerprint(job) == seen[0]
    for file in files:
        file.write_text("# changed")
        seen.append(fingerprint(job))
    seen.append(fingerprint(dataclasses.replace(job, seed=1)))
    assert None not in seen
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("launcher", "plugin"), [("joblib", "joblib"), ("submitit_local", "submitit"), ("ray", "ray")]
)
@pytest.mark.slow
def test_every_launcher_gives_the_same_tables_and_loses_only_a_dead_workers_job(tmp_path, launcher, plugin):
    if not importlib.util.find_spec(plugin):
        pytest.skip(f"the {plugin} extra is not installed")
    (tmp_path / "cluster.py").write_text(CLUSTER)
    words = [
        f"launcher={launcher}",
        "model.args.fault=lost,patches,none",
        "+hydra.callbacks.mishaps._target_=cluster.Mishaps",
        f"+hydra.callbacks.mishaps.shared_disk={launcher == 'joblib'}",
    ]
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        wrapper = []
        if launcher == "ray":
            wrapper = only_loopback()
            env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short, "HOME": short}
            words += ["+hydra.launcher.ray.init.num_cpus=1", "hydra.launcher.ray.remote.max_retries=0"]
        sweep = Sweep(tmp_path, *words, wrapper=wrapper, env=env).finished()

    assert sweep.status == 1, sweep.output
    assert sweep.column("verdict") == ["error", "mismatch", "round_off"]
    assert "The launcher lost this job" in sweep.column("summary")[0]
    assert sweep.column("run_id") == [sweep.column("run_id", job)[0] for job in range(3)]
    assert set(read_tables(sweep.folder).tensors["run_id"].to_pylist()) == set(sweep.column("run_id")[1:])


@pytest.mark.slow
def test_joblibs_workers_end_with_a_killed_driver(held_home):
    sweep = Sweep(held_home, "launcher=joblib", "model.args.fault=waits", "seed=range(4)")
    processes = sweep.held()
    sweep.process.kill()
    sweep.finished()
    wait_until(lambda: all(map(is_gone, processes)))
    assert not list(Path(sweep.folder).rglob("*.parquet"))
