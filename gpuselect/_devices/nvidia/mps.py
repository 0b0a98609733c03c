"""Recognising MPS, NVIDIA's service that runs several processes' work in one server process."""

import os
from collections.abc import Mapping

from gpuselect import _processes

_PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_DEFAULT_PIPES = "/tmp/nvidia-mps"
_SERVER = "nvidia-cuda-mps-server"
# The kernel keeps only this much of a process's name.
_NAME_LENGTH = 15


def may_be_in_use(environment: Mapping[str, str]) -> bool:
    return _PIPE_VARIABLE in environment or has_daemon()


def has_daemon() -> bool:
    """Whether a job started from this process would find a control daemon's pipe."""
    return os.path.exists(f"{os.environ.get(_PIPE_VARIABLE) or _DEFAULT_PIPES}/control")


def is_server_name(command: str) -> bool:
    """`command` is a process's name, its program's path, or its arguments joined by NUL."""
    return os.path.basename(command.partition("\0")[0]) in (_SERVER, _SERVER[:_NAME_LENGTH])


def would_serve_us(server: int, has_clients: bool) -> bool:
    """Whether a job started from this process could run through this server."""
    theirs = _processes.environment(server).get(_PIPE_VARIABLE)
    ours = os.environ.get(_PIPE_VARIABLE) or _DEFAULT_PIPES
    if theirs and os.path.realpath(theirs) != os.path.realpath(ours):
        return False
    # Root's server can serve every user. Another user's is replaced once it has no clients.
    return _processes.owner(server) in (os.geteuid(), 0, None) or (has_daemon() and not has_clients)
