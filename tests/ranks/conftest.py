import fcntl
import os

import pytest

from tests.ranks.launches import RANK, own_cpus


class Gate:
    """Ranks that run `hold` say their rank, mask and PID, and then wait until it is opened."""

    def __init__(self, path):
        self.path = path
        self._file = path.open("w")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.hold = ["sh", "-c", f'echo "{RANK} $CUDA_VISIBLE_DEVICES $$"; flock -s {path} true']

    def open(self):
        self._file.close()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def four_gpus(machine):
    machine("polaris")


@pytest.fixture
def two_cpus():
    if len(own_cpus()) < 2:
        pytest.skip("needs two CPUs")
    return own_cpus()[:2]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The wrapper's own folder goes here, so that tests see it and killed ones leave nothing."""
    folder = tmp_path / "t"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", os.fspath(folder))
    return folder
