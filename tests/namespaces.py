"""Ray, torch_xla and OpenVINO look for outside addresses, so they run where there are none."""

import shutil
import subprocess

import pytest


def only_loopback():
    """The words to put before a command."""
    wrapper = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    return wrapper
