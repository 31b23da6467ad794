import pytest


@pytest.fixture
def held_home(tmp_path):
    """A job here with the fault `waits` or `stalls` does not go on until the file `hold` is removed."""
    (tmp_path / "hold").touch()
    yield tmp_path
    (tmp_path / "hold").unlink(missing_ok=True)
