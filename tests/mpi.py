"""Open MPI and MPICH, as fixtures."""

import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import Job, cli

_MPICH = Path(__file__).parents[1] / ".venv-mpich"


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


@pytest.fixture(params=["ompi", pytest.param("mpich", marks=pytest.mark.exhaustive)])
def mpi(request):
    return request.getfixturevalue(request.param)
