import fcntl
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.ranks.launches import RANK, own_cpus
from tests.support import Job, cli

_MPICH = Path(__file__).parents[2] / ".venv-mpich"


class Mpi(NamedTuple):
    name: str
    path: Path

    def wrap(self, *arguments, **options):
        return cli("mpirun", f"--mpirun={self.path}", *arguments, **options)

    def start(self, *arguments, **environment):
        return Job("gpuselect", "mpirun", f"--mpirun={self.path}", *arguments, **environment)


@pytest.fixture
def ompi(monkeypatch):
    # Oversubscribing instead would shuffle the local ranks.
    monkeypatch.setenv("PRTE_MCA_prte_set_default_slots", "8")
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", "slot")
    monkeypatch.setenv("PRTE_MCA_hwloc_default_binding_policy", "none")
    # Looking for a fast network takes a second.
    monkeypatch.setenv("OMPI_MCA_pml", "ob1")
    monkeypatch.setenv("OMPI_MCA_btl", "self,sm")
    monkeypatch.setenv("OMPI_MCA_mpi_yield_when_idle", "1")
    return Mpi("Open MPI", Path(sysconfig.get_path("scripts"), "mpirun"))


@pytest.fixture
def mpich(monkeypatch):
    if not (_MPICH / "bin/mpirun").exists():
        pytest.skip("MPICH is not in .venv-mpich; `make test` installs it")
    monkeypatch.setenv("MPI4PY_LIBMPI", str(_MPICH / "lib/libmpi.so.12"))
    return Mpi("MPICH", _MPICH / "bin/mpirun")


@pytest.fixture(params=["ompi", "mpich"])
def mpi(request):
    return request.getfixturevalue(request.param)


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
