import os

import pytest

from tests.hosts.lab import SSH, SSHD, Lab
from tests.sweeps.helpers import dispatchers, kill


@pytest.fixture
def lab(claims_dir, standin_libraries, tmp_path, monkeypatch):
    """The machine that runs the test has no GPU."""
    if not (SSHD and SSH):
        pytest.skip("the tests of several machines need sshd and ssh")
    made = Lab(tmp_path / "lab", standin_libraries)
    monkeypatch.setenv("PATH", str(made.folder), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    yield made
    kill(*dispatchers())
    made.close()
