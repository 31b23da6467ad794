"""Clusters, torch_xla and OpenVINO look for outside addresses, so they run where there are none."""

import os
import shutil
import subprocess

import psutil
import pytest


def only_loopback():
    """The words to put before a command."""
    wrapper = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    return wrapper


class Machine:
    """A network, mounts and processes of its own. Switching it off ends all that it runs."""

    def __init__(self):
        if os.geteuid() or not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
            pytest.skip("a cluster's machines need root, util-linux and iproute2")
        apart = ["--net", "--mount", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        # The shell is the machine's first process, and takes all the others with it when its input closes.
        boot = "ip link set lo up && hostname localhost && echo up && cat"
        self._holder = subprocess.Popen(["unshare", *apart, "sh", "-c", boot], stdin=-1, stdout=-1)
        if not self._holder.stdout.readline():
            pytest.skip("cannot make namespaces")
        self.pid = psutil.Process(self._holder.pid).children()[0].pid

    def wrapper(self, folder="/"):
        """The words to put before a command."""
        return ["nsenter", f"--target={self.pid}", "-n", "-m", "-u", "-p", "env", f"--chdir={folder}"]

    def run(self, *command, env=None):
        done = subprocess.run(
            [*self.wrapper(), *map(str, command)],
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def connect(self, address, other, other_address):
        ends = [["cable", "netns", str(machine.pid)] for machine in (self, other)]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1]], check=True)
        for machine, own in ((self, address), (other, other_address)):
            machine.run("ip", "address", "add", f"{own}/24", "dev", "cable")
            machine.run("ip", "address", "add", own, "dev", "lo")  # the cable goes with either machine
            machine.run("ip", "link", "set", "cable", "up")

    def switch_off(self):
        if self._holder.poll() is None:
            self._holder.communicate()
