import os
import shutil
from pathlib import Path

import pytest

from tests.hosts.lab import SSH, SSHD, Lab
from tests.hosts.network import Network
from tests.support import Job, run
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


@pytest.fixture
def as_root():
    """The hosts' sessions and their networks are set up with root's own namespaces."""
    if os.geteuid() or not shutil.which("unshare") or run("unshare", "-nm", "true").returncode:
        pytest.skip("this needs root, and new namespaces")


@pytest.fixture
def network(as_root, lab):
    """The user's machine is its node `here`."""
    if not shutil.which("ip"):
        pytest.skip("ip is not installed")
    made = Network()
    lab.move_to(made.here)
    return made


@pytest.fixture
def small_disk(as_root, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=1m none {folder} && echo && read _"
    owner = Job("unshare", "--mount", "sh", "-c", mount)
    owner.line()
    return Path(f"/proc/{owner.pid}/root{folder}")
