"""A private MPS server: how a claim joins it, and how it is started and stopped."""

import contextlib
import hashlib
import os
import resource
import shutil
import signal
import stat
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gpuselect._base import host_memory, proc
from gpuselect._base.helpers import detach, python_command, reap, show_command_line
from gpuselect._base.records import ClaimRecord
from gpuselect._claims.claimant import Grant
from gpuselect._claims.granting import change_claim
from gpuselect._claims.job_processes import MPS_SUPERVISOR_NAME
from gpuselect._claims.wording import without_mps
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia.cuda import MASK
from gpuselect._devices.nvidia.mps import (
    CONTROL_PROGRAM,
    PIPE_VARIABLE,
    private_folders,
    server_tag,
)
from gpuselect._mps import control
from gpuselect._store.folder import Folder, open_directory, try_flock
from gpuselect._store.scan import scan
from gpuselect._store.waiters import Wakeup

_SECONDS_TO_JOIN = 30.0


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
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    while time.monotonic() < deadline:
        # The last server's supervisor may be removing the folder just now.
        with contextlib.suppress(FileNotFoundError):
            folder = f"{_own_folders()}/{group}-{digest}"
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            with open_directory(folder) as lock:
                if not try_flock(lock):
                    if os.path.exists(f"{folder}/{READY}"):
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
        python_command(__name__, arguments),
        env=unclaimed,
        pass_fds=[lock],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
        check=False,
    )
    if (answer := started.stdout.strip().rpartition("\n")[2]) != READY:
        raise OSError(f"it did not start ({answer or 'no reason was given'})")


# The supervisor of one private MPS server. It starts the control daemon, and in the end stops it.
#
# The daemon starts the server itself, for its first client.

# While this file is in the pipe folder, new claims may join the server.
READY = "ready"
_PATIENCE = 10.0
_LONGEST_NAP = 2.0
_MOST_LOGS = 100
# If the supervisor is killed, its deputy stops the daemon once that has no client. It is a shell,
# so that a `pkill` for python or for gpuselect does not match it. It believes only an answer that
# ends in the probe's number, and passes over the dead clients, whose names are shown as ?.
_DEPUTY = f"""read _
while answer=$(printf 'ps\\n{control.PROBE}\\n' | {CONTROL_PROGRAM} 2>&1) ||
    echo "$answer" | grep -q '{control.BUSY}'
do
    if ! echo "$answer" | grep -v ' ? *$' | grep -q '^ *[0-9][0-9]* '; then
        case $answer in *[0-9]) break;; esac
    fi
    sleep 1
done
rm -f "${PIPE_VARIABLE}/{READY}"
echo quit | {CONTROL_PROGRAM}
rm -rf "${PIPE_VARIABLE}"
"""


def log_path(group: str) -> str:
    """The log of a group's servers. It outlasts them, since it has the reasons for faults."""
    return f"{private_folders(os.geteuid())}/{group}.log"


class ServerSupervisor:
    def __init__(self, pipes: str, claims_folder: str, group: str, uuids: Sequence[str]) -> None:
        self._pipes = pipes
        self._folder = Folder(claims_folder)
        self._group = group
        self._uuids = uuids
        self._ready = Path(pipes, READY)
        self._claims: list[ClaimRecord] = []
        # None if the daemon was left by a supervisor that was killed, or could not be restarted.
        self._daemon: subprocess.Popen[bytes] | None = None
        # The limits of the job that happens to come first must not become those of all.
        self._environment = {
            name: os.environ[name] for name in os.environ if "CUDA_MPS" not in name
        }
        self._environment |= {PIPE_VARIABLE: pipes, "CUDA_MPS_LOG_DIRECTORY": pipes}
        self._environment[MASK] = ",".join(uuids)

    def start(self, lock: int) -> None:
        # If the daemon is killed, its server becomes a child of this process.
        proc.adopt_orphans()
        # The server works for all its clients, and not only for the one that happens to start it.
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        with contextlib.suppress(OSError):
            host_memory.reset_policy()
        resource.setrlimit(proc.TAG_LIMIT, (server_tag(self._group),) * 2)
        self._deputy = subprocess.Popen(
            ["/bin/sh", "-c", _DEPUTY],
            env=self._environment,
            stdin=subprocess.PIPE,
            pass_fds=[lock],
        )
        if not (self._ready.exists() and self._may_have_clients()):
            self._stop_daemon()
            self._start_daemon()
        self._ready.touch()

    def _start_daemon(self) -> None:
        for left_over in Path(self._pipes).iterdir():
            left_over.unlink()
        with contextlib.suppress(OSError):
            logs = sorted(Path(self._pipes).parent.glob("*.log"), key=os.path.getmtime)
            for old in logs[:-_MOST_LOGS]:
                old.unlink()
        with open(log_path(self._group), "a+", errors="replace") as log:
            start = log.tell()
            daemon = subprocess.Popen(
                [CONTROL_PROGRAM, "-f"], env=self._environment, stdout=log, stderr=log
            )
            deadline = time.monotonic() + _PATIENCE
            while not os.path.exists(f"{self._pipes}/control"):
                if daemon.poll() is not None or time.monotonic() > deadline:
                    log.seek(start)
                    raise OSError(log.read().strip() or f"{CONTROL_PROGRAM} does not answer")
                time.sleep(0.005)
        self._daemon = daemon

    def wait_until_unused(self) -> None:
        wakeup = Wakeup()
        while self._is_in_use():
            if self._daemon and self._daemon.poll() is not None:
                self._daemon = None
                with contextlib.suppress(OSError):
                    self._start_daemon()
            with contextlib.suppress(OSError):
                self._ready.touch()
            daemon = proc.find(self._daemon.pid) if self._daemon else None
            wakeup.sleep(self._folder, self._claims, _LONGEST_NAP, processes=filter(None, [daemon]))

    def _is_in_use(self) -> bool:
        if self._find_claims():
            return True
        # A new claim writes its record before it looks for this file. So either it finds the file
        # gone and waits, or the second look finds its record.
        self._ready.unlink(missing_ok=True)
        # A job whose claim was released goes on.
        return self._find_claims() or self._may_have_clients()

    def _may_have_clients(self) -> bool:
        try:
            return bool(control.clients(self._pipes))
        except control.NoAnswerError:
            # A daemon that hangs can be killed once its server has no client left.
            return any(map(self._has_its_variable, proc.all_pids()))

    def _has_its_variable(self, pid: int) -> bool:
        """The daemon and its server have it too, but they are this process's own."""
        is_named = proc.environment(pid).get(PIPE_VARIABLE) == self._pipes
        return is_named and pid not in proc.descendants(os.getpid())

    def _find_claims(self) -> bool:
        """A claim stays one of the server's if its record is deleted or damaged."""
        own, known = set(self._uuids), {claim.id for claim in self._claims}
        with contextlib.suppress(OSError):
            self._claims = [
                claim
                for claim in scan(self._folder, self._uuids).claims
                if (claim.mps_group == self._group or (claim.id in known and not claim.started))
                and (own.issuperset(claim.gpus) or own.issubset(claim.gpus))
            ]
        return bool(self._claims)

    def _stop_daemon(self) -> None:
        is_there = os.path.exists(f"{self._pipes}/control")
        if is_there and control.stop_daemon(self._pipes) and self._daemon:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._daemon.wait(_PATIENCE)

    def stop(self) -> None:
        self._stop_daemon()
        while children := proc.children(os.getpid()):
            os.kill(children[0], signal.SIGKILL)
            reap(children[0])
        shutil.rmtree(self._pipes, ignore_errors=True)


def main(arguments: list[str]) -> None:
    """Prints READY, or why the server is not."""
    pipes, lock, claims_folder, group, *uuids = arguments

    def serve() -> None:
        show_command_line(f"{MPS_SUPERVISOR_NAME} {group}")
        supervisor = ServerSupervisor(pipes, claims_folder, group, uuids)
        try:
            supervisor.start(int(lock))
        except OSError as error:
            reply(error)
        else:
            reply(READY)
            control.stop_abandoned()
            supervisor.wait_until_unused()
        # After any other error, the deputy does this once the jobs have ended.
        supervisor.stop()

    def reply(text: object) -> None:
        # The job may have been killed meanwhile, and others may be waiting for this server.
        with contextlib.suppress(OSError), open(stdout, "w") as file:
            print(text, file=file)

    stdout = os.dup(1)
    reap(detach(MPS_SUPERVISOR_NAME, serve, keep=[int(lock), stdout]))
