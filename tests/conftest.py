import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def old_python():
    """The interpreter of a real torch 1.3.1."""
    path = Path(os.environ.get("PARITY_ENVS", "envs"), "1.3.1", "bin", "python")
    if not path.exists():
        pytest.skip("no torch 1.3.1: set PARITY_ENVS to a folder that holds 1.3.1/bin/python")
    return str(path.absolute())
