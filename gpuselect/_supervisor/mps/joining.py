"""Making a new claim the client of its group's MPS server, which is started if it is not there."""

import contextlib
import hashlib
import os
import stat
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from gpuselect._claims.claimant import Grant
from gpuselect._claims.commit import change_claim
from gpuselect._claims.wording import without_mps
from gpuselect._detaching import python_command
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia.mps import PIPE_VARIABLE, private_folders
from gpuselect._store.folder import open_directory, try_flock
from gpuselect._supervisor.mps import server

_PATIENCE = 30.0


def join_server(
    grant: Grant, group: str, gpus: Sequence[Gpu], tell: Callable[[str], None]
) -> dict[str, str]:
    """Returns the variables that lead to the server, or none if there can be no server.

    `gpus` are all that the job will see, because a process can be a client of only one server.
    """
    backend, earlier = grant.machine.backend, grant.record.mps_group
    obstacles = (backend.mps.obstacle([gpu], grant.environment) for gpu in gpus)
    obstacle = next(filter(None, obstacles), None)
    if grant.outer and grant.outer.preemptible:
        obstacle = f"claim {grant.outer.id}, which this one is inside, is preemptible"
    if obstacle is None:
        uuids = sorted(gpu.uuid for gpu in gpus)
        try:
            # A server that is about to end looks at the records once more, so this comes first.
            _note_group(grant, group)
            return {PIPE_VARIABLE: _find_or_start(grant, group, uuids)}
        except OSError as error:
            obstacle = str(error)
        with contextlib.suppress(OSError):
            _note_group(grant, earlier)
    tell(without_mps(obstacle))
    return {}


def _note_group(grant: Grant, group: str | None) -> None:
    grant.files.record = grant.record._replace(mps_group=group)
    change_claim(grant.files.folder, grant.record.id, mps_group=group)


def _find_or_start(grant: Grant, group: str, uuids: Sequence[str]) -> str:
    """Returns the pipe folder. The server's supervisor keeps it locked."""
    digest = hashlib.sha256(",".join(uuids).encode()).hexdigest()[:8]
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        # The last server's supervisor may be removing the folder just now.
        with contextlib.suppress(FileNotFoundError):
            folder = f"{_own_folders()}/{group}-{digest}"
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            with open_directory(folder) as lock:
                if not try_flock(lock):
                    if os.path.exists(f"{folder}/{server.READY}"):
                        return folder
                elif os.fstat(lock).st_nlink:
                    arguments = [folder, str(lock), grant.files.folder.path, group, *uuids]
                    _start(arguments, lock, grant.environment)
                    return folder
        time.sleep(0.01)
    raise TimeoutError("it did not get ready")


def _own_folders() -> str:
    path = private_folders(os.geteuid())
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    found = os.lstat(path)
    if found.st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise OSError(f"{path} is not a folder that is yours alone")
    return path


def _start(arguments: Sequence[str], lock: int, environment: Mapping[str, str]) -> None:
    """In a new Python, because a pool's owner may have threads, or have started CUDA."""
    # The server must not pass for a process of the job that happens to start it.
    unclaimed = {name: each for name, each in environment.items() if "GPUSELECT_" not in name}
    started = subprocess.run(
        python_command(server.__name__, arguments),
        env=unclaimed,
        pass_fds=[lock],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
        check=False,
    )
    if (answer := started.stdout.strip().rpartition("\n")[2]) != server.READY:
        raise OSError(f"it did not start ({answer or 'no reason was given'})")
