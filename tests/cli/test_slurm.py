"""Sweeps on a real Slurm: one node, on loopback, that keeps no accounts."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from namespaces import Machine
from sweeps import Sweep, wait_until

pytestmark = pytest.mark.slow

CONFIG = """
ClusterName=parity
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=70000
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=all Nodes=ALL Default=YES
PartitionName=patient Nodes=ALL GraceTime=200
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, machine, folder):
        self.machine, self.env = machine, {"SLURM_CONF": f"{folder}/slurm.conf"}
        Path(folder, "slurm.conf").write_text(CONFIG.format(folder=folder))
        # Slurm resolves no address at all on a machine that has only 127.0.0.1.
        self("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        self("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self("munged", "--force", f"--socket={folder}/munge.socket", *files)
        self("slurmctld")
        self("slurmd")
        wait_until(lambda: self("sinfo", "--noheader", "--format=%t").strip() == "idle")

    def __call__(self, *command):
        return self.machine.run(*command, env=self.env)

    def queue(self):
        return self("squeue", "--array", "--noheader", "--format=%i").split()

    def sweep(self, home, *words, out="out"):
        return Sweep(
            home, "launcher=slurm", *words, out=out, wrapper=self.machine.wrapper(home), env=self.env
        )


@pytest.fixture
def slurm():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("no Slurm: install slurmctld, slurmd, slurm-client and munge")
    machine = Machine()
    with tempfile.TemporaryDirectory() as short, contextlib.ExitStack() as stack:  # a socket's path must be
        stack.callback(machine.switch_off)
        yield Slurm(machine, short)


KEYS = ["model.args.fault=stalls,patches", "hydra.launcher.timeout_min=10"]


def kill_outright(slurm):
    """As the system does when memory runs out."""
    for process in psutil.Process(slurm.machine.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.environ().get("SLURM_ARRAY_TASK_ID") == "0" and process.name().startswith("python"):
                process.kill()


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (kill_outright, "Job 1_0 ended without a result"),
        (lambda slurm: slurm("scancel", "--signal=USR2", "1_0"), "Raise hydra.launcher.timeout_min"),
    ],
    ids=["killed", "warned of its time limit"],
)
def test_a_job_that_ends_early_is_an_error_with_the_cause(slurm, held_home, end, words):
    sweep = slurm.sweep(held_home, *KEYS)
    sweep.held()
    end(slurm)
    assert sweep.finished().column("verdict") == ["error", "mismatch"], sweep.output
    assert words in sweep.column("summary")[0]
    assert not list(sweep.folder.rglob(".work-*"))


def test_a_cancelled_job_is_run_again_on_resume(slurm, held_home):
    sweep = slurm.sweep(held_home, *KEYS)
    sweep.held()
    slurm("scancel", "1_0")
    assert sweep.finished().column("verdict") == ["error", "mismatch"], sweep.output
    assert "The scheduler ended the job" in sweep.column("summary")[0]
    (held_home / "hold").unlink()
    resumed = slurm.sweep(held_home, *KEYS, "resume=out", out="rest").finished()
    assert (resumed.status, resumed.column("verdict")) == (1, ["round_off", "mismatch"]), resumed.output
    assert resumed.column("run_id")[1] == sweep.column("run_id")[1]
    assert list((resumed.folder / "1" / "reproducers").glob("*.py"))


@pytest.mark.parametrize("partition", ["all", "patient"], ids=["at once", "with a grace time"])
def test_a_preempted_job_is_queued_again(slurm, held_home, partition):
    sweep = slurm.sweep(held_home, "model.args.fault=stalls", f"hydra.launcher.partition={partition}")
    sweep.held()
    slurm("srun", "--partition=urgent", "--exclusive", "rm", str(held_home / "hold"))
    wait_until(lambda: slurm("squeue", "--noheader", "--format=%T").strip() in ("PENDING", ""))
    time.sleep(1)  # Slurm kills a job that starts again in the second in which its credential was revoked
    for job in slurm.queue():  # or Slurm would keep it waiting for two minutes
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert sweep.finished().column("verdict") == ["round_off"], sweep.output


def test_ctrl_c_empties_the_queue(slurm, held_home):
    sweep = slurm.sweep(held_home, "model.args.fault=stalls", "seed=range(4)")
    sweep.held()
    assert len(slurm.queue()) == 4
    (driver,) = psutil.Process(sweep.process.pid).children()  # of nsenter
    os.kill(driver.pid, signal.SIGINT)
    assert sweep.finished().status == 130, sweep.output
    wait_until(lambda: not slurm.queue())
