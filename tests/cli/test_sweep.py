"""Sweeps as whole processes, with real workers and launchers, and things that go wrong on the way."""

import dataclasses
import importlib.util
import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from namespaces import only_loopback
from sweeps import Sweep, is_gone, wait_until

from parity_runner.cli.fingerprint import fingerprint
from parity_runner.config.validate import checked
from parity_runner.tables.store import read_tables
from parity_runner.worker.protocol.schema import Job, Model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and process groups")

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
    files = [tmp_path / name for name in ("net.py", "site/backend/kernels.so", "weights.pt")]
    (tmp_path / "site/backend").mkdir(parents=True)
    for file in files:
        file.write_text("")
    job = checked(Job(model=Model(path=files[0], weights=str(files[2])), imports=["backend"]))
    seen = [fingerprint(job)]
    assert fingerprint(job) == seen[0]
    for file in files:
        file.write_text("# changed")
        seen.append(fingerprint(job))
    seen.append(fingerprint(dataclasses.replace(job, seed=1)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "another_checkout"))
    seen.append(fingerprint(job))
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


@pytest.mark.slow
@pytest.mark.parametrize("end", [os.kill, os.killpg])
def test_sigterm_leaves_no_scratch_folder_under_joblib(held_home, end):
    sweep = Sweep(held_home, "launcher=joblib", "model.args.fault=waits", "seed=range(4)")
    processes = sweep.held()
    assert list(sweep.folder.rglob(".work-*"))
    end(sweep.process.pid, signal.SIGTERM)
    assert sweep.finished().status == 130
    wait_until(lambda: all(map(is_gone, processes)))
    assert not list(sweep.folder.rglob(".work-*"))


@pytest.mark.slow
def test_a_killed_fork_server_is_an_error_that_a_resume_tries_again(held_home):
    sweep = Sweep(held_home, "model.args.fault=stalls,none")
    sweep.held()
    (server,) = psutil.Process(sweep.process.pid).children()
    server.kill()
    assert sweep.finished().column("verdict") == ["error", "round_off"]
    assert "ended from outside" in sweep.column("summary")[0]
    (held_home / "hold").unlink()
    resumed = Sweep(held_home, "model.args.fault=stalls,none", "resume=true").finished()
    assert resumed.column("verdict") == ["round_off", "round_off"]
    assert "Skipped 1 of 2 jobs" in resumed.output


@pytest.mark.slow
def test_a_second_run_into_a_folder_leaves_the_first_one_running(held_home):
    first = Sweep(held_home, "model.args.fault=stalls")
    first.held()
    assert Sweep(held_home, "model.args.fault=patches").finished().status == 1
    (held_home / "hold").unlink()
    assert first.finished().column("verdict") == ["round_off"]
