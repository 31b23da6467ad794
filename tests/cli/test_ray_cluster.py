"""A sweep on a real Ray cluster of two machines, each with an output folder of its own."""

import contextlib
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from namespaces import Machine
from sweeps import NET, Sweep, wait_until

from parity_runner import load_report

pytest.importorskip("hydra_plugins.hydra_ray_launcher")
pytestmark = pytest.mark.slow

HEAD, FAR = "192.0.2.1", "192.0.2.2"  # these are set aside for examples

# The head waits. The far machine finishes one job, and then waits in its second.
WHEREVER = """
on_any_machine = build


def build():
    if os.environ.get("MACHINE") == "far" and __name__ != "model_file":  # as a reproducer calls it
        (HERE / f"far-{torch.initial_seed()}").touch()
    if os.environ.get("MACHINE") == "head" or len(list(HERE.glob("far-*"))) > 1:
        wait()
    return on_any_machine("patches")
"""


@pytest.fixture
def machines(tmp_path):
    (tmp_path / "out").mkdir()
    with contextlib.ExitStack() as stack:
        short = stack.enter_context(tempfile.TemporaryDirectory())  # a socket's path must be
        head, far = Machine(), Machine()
        for machine in (head, far):
            stack.callback(machine.switch_off)
        head.connect(HEAD, far, FAR)
        for own in (tmp_path / "out", short):
            far.run("mount", "-t", "tmpfs", "none", own)
        env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short, "HOME": short}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        env["RAY_health_check_period_ms"] = "500"  # or a dead node is missed only after 20 s
        start = [
            Path(sys.executable).parent / "ray",
            "start",
            "--num-cpus=1",
            "--object-store-memory=100000000",
        ]
        head.run(
            *start,
            "--head",
            "--include-dashboard=false",
            f"--node-ip-address={HEAD}",
            env={**env, "MACHINE": "head"},
        )
        far.run(*start, f"--address={HEAD}:6379", f"--node-ip-address={FAR}", env={**env, "MACHINE": "far"})
        yield head, far, env


def test_a_killed_node_costs_no_job_and_reproducers_come_back(machines, held_home):
    head, far, env = machines
    (held_home / "net.py").write_text(NET + WHEREVER)
    keys = ["launcher=ray", f"hydra.launcher.ray.init.address={HEAD}:6379", "seed=range(3)"]
    sweep = Sweep(held_home, *keys, wrapper=head.wrapper(held_home), env=env)
    wait_until(lambda: len(list(held_home.glob("far-*"))) > 1 or sweep.process.poll() is not None)
    wait_until(lambda: list(sweep.folder.glob("*/runs.parquet")) or sweep.process.poll() is not None)
    assert sweep.process.poll() is None, sweep.log.read_text()
    (from_far,) = (path.parent for path in sweep.folder.glob("*/runs.parquet"))
    far.switch_off()
    (held_home / "hold").unlink()

    assert sweep.finished().column("verdict") == ["mismatch"] * 3, sweep.output
    script = from_far / load_report(from_far).culprits.reproducer[0]
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert shown.returncode == 1 and "relative error" in shown.stdout, shown.stderr
