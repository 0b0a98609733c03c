"""Checks of the launcher's variables, and of MPI."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from gpuselect._devices import child
from gpuselect._errors import DriverError, Finding, fault, ok, warning
from gpuselect._messages import plural
from gpuselect._ranks.launchers import detect_rank

_PATIENCE = 20


def check_launcher() -> Iterator[Finding]:
    rank = detect_rank(os.environ)
    if rank is None:
        yield ok("no launcher's variables are set")
        return
    launcher = rank.launcher
    who = f"this process is local rank {rank.local_rank} under {launcher.name}"
    stale = f"if no launcher started it, unset {launcher.local_rank}"
    if rank.local_size is None:
        yield warning(
            f"{who}, which does not say how many ranks this node has",
            f"give `gpuselect bind` --local-size; {stale}",
        )
    elif rank.local_rank >= rank.local_size:
        yield fault(f"{who}, but this node has only {plural(rank.local_size, 'rank')}", stale)
    else:
        yield ok(f"{who}, one of {rank.local_size} on this node; {stale}")


def check_mpi() -> Iterator[Finding]:
    mpirun = shutil.which("mpirun") or shutil.which("mpiexec")
    if mpirun is None:
        yield ok("no mpirun is on PATH; only `gpuselect mpirun` needs one")
        return
    try:
        version = subprocess.check_output(
            [mpirun, "--version"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.SubprocessError):
        yield fault(f"`{mpirun} --version` fails", "load your MPI module, or reinstall MPI")
        return
    yield ok(f"{mpirun}: {_first_line(version)}")
    if find_spec("mpi4py"):
        yield _check_mpi4py(version)


def _check_mpi4py(launcher_version: str) -> Finding:
    remedy = "load the MPI that mpirun belongs to, and reinstall mpi4py"
    try:
        library = child.ask(mpi_library_version, timeout=_PATIENCE)
    except DriverError as error:
        return warning(f"mpi4py cannot load MPI: {error}", remedy)
    if _is_open_mpi(library) != _is_open_mpi(launcher_version):
        return warning(
            f"mpi4py uses {_first_line(library)}, which is not mpirun's MPI, "
            "so each rank may take itself for the only one",
            remedy,
        )
    return ok(f"mpi4py uses {_first_line(library)}")


def mpi_library_version() -> str:
    """Runs in a child process. It does not initialise MPI, which a rank may do only once."""
    import_module("mpi4py").rc.initialize = False
    return str(import_module("mpi4py.MPI").Get_library_version())


def _is_open_mpi(version: str) -> bool:
    """All that is not Open MPI counts as MPICH, whose relatives go by too many names to list."""
    return any(name in version for name in ("Open MPI", "OpenRTE", "Spectrum MPI"))


def _first_line(text: str) -> str:
    return " ".join(text.strip().partition("\n")[0].partition(",")[0].split())
