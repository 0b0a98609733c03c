"""Recognising MPS, NVIDIA's service that runs several processes' work in one server process.

A server is the site's, or a private one that `--mps` has started for one group of claims.
"""

import os
import re
import resource
from collections.abc import Mapping, Sequence

from gpuselect._base import proc
from gpuselect._base.units import MIB
from gpuselect._devices.backend import Mps
from gpuselect._devices.gpu import Gpu, short_name

PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
CONTROL_PROGRAM = "nvidia-cuda-mps-control"
_LIMIT_VARIABLE = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
_DEFAULT_PIPES = "/tmp/nvidia-mps"
# A daemon that quits removes these from its pipe folder, but leaves its socket.
_SIGNS_OF_LIFE = (f"{CONTROL_PROGRAM}.pid", "log")
_SERVER = "nvidia-cuda-mps-server"
# The kernel keeps only this much of a process's name.
_NAME_LENGTH = 15
# A private server's tag is this plus the ID of its group. The tags of jobs are larger.
_PRIVATE_TAG = 2**61
# Before Volta, the clients of a server can overwrite each other's memory, and have no limits.
_OLDEST_CAPABILITY = (7, 0)
# A server's clients share its connections to a GPU, and by default each takes two. Drivers later
# than CUDA 13.0 have more.
_CONNECTIONS, _USUAL_CONNECTIONS = 96, 2


def may_be_in_use(environment: Mapping[str, str]) -> bool:
    return PIPE_VARIABLE in environment or _pipe_folder_has("control", os.environ)


def has_daemon(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether a job started with this environment would find a control daemon."""
    return _pipe_folder_has("control", environment) and any(
        _pipe_folder_has(name, environment) for name in _SIGNS_OF_LIFE
    )


def _pipe_folder_has(name: str, environment: Mapping[str, str]) -> bool:
    return os.path.exists(f"{environment.get(PIPE_VARIABLE) or _DEFAULT_PIPES}/{name}")


def is_server_name(command: str) -> bool:
    """`command` is a process's name, its program's path, or its arguments joined by NUL."""
    return os.path.basename(command.partition("\0")[0]) in (_SERVER, _SERVER[:_NAME_LENGTH])


def would_serve_us(server: int, has_clients: bool) -> bool:
    """Whether a job started from this process could run through this server of the site's."""
    theirs = proc.environment(server).get(PIPE_VARIABLE)
    ours = os.environ.get(PIPE_VARIABLE) or _DEFAULT_PIPES
    if theirs and os.path.realpath(theirs) != os.path.realpath(ours):
        return False
    # Root's server can serve every user. Another user's is replaced once it has no clients.
    return proc.owner(server) in (os.geteuid(), 0, None) or (has_daemon() and not has_clients)


def private_folders(uid: int) -> str:
    """Where the pipe folders of a user's private servers are. A socket's path has to be short."""
    return f"/tmp/gpuselect-mps-{uid}"


def server_tag(group: str) -> int:
    return _PRIVATE_TAG + int(group, 16)


def group_of_server(server: int) -> str | None:
    """None unless the server is private."""
    group = proc.tag(server) - _PRIVATE_TAG
    return f"{group:08x}" if 0 <= group < 2**32 else None


class PrivateServers(Mps):
    def obstacle(self, gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str | None:
        import shutil

        if has_daemon(environment) and not self.group_in(environment):
            return "an MPS server that gpuselect did not start is in use, and is left alone"
        if gpus and all(map(_unsuitable, gpus)):
            return f"GPU {short_name(gpus[0])} is {_unsuitable(gpus[0])}"
        if not shutil.which(CONTROL_PROGRAM, path=environment.get("PATH", os.defpath)):
            return f"{CONTROL_PROGRAM}, which comes with NVIDIA's driver, is not on PATH"
        if 0 <= resource.getrlimit(proc.TAG_LIMIT)[1] < _PRIVATE_TAG + 2**32:
            return (
                "the hard limit `ulimit -x` is set, and gpuselect needs that limit to tag its "
                "server"
            )
        return None

    def group_in(self, environment: Mapping[str, str]) -> str | None:
        pipes = environment.get(PIPE_VARIABLE)
        found = pipes and re.fullmatch(rf"{private_folders(os.geteuid())}/(\w+)-\w+", pipes)
        return found[1] if found and _pipe_folder_has("control", environment) else None

    def most_clients(self, environment: Mapping[str, str]) -> int | None:
        if self.obstacle([], environment):
            return None
        asked = environment.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip()
        connections = min(int(asked), 32) if re.fullmatch("[0-9]{1,9}", asked) else 0
        return _CONNECTIONS // max(connections, _USUAL_CONNECTIONS)

    def limit_variables(self, budgets: Mapping[str, int]) -> dict[str, str]:
        limits = (f"{uuid}={max(1, budget // MIB)}M" for uuid, budget in budgets.items())
        return {_LIMIT_VARIABLE: ",".join(limits)}


def _unsuitable(gpu: Gpu) -> str | None:
    if gpu.mig_index is not None:
        return "a MIG slice"
    is_old = (gpu.compute_capability or _OLDEST_CAPABILITY) < _OLDEST_CAPABILITY
    return "older than compute capability 7.0" if is_old else None
