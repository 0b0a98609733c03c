"""Finding out which of a node's ranks need a GPU. Each rank knows only its own number."""

import json
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice

from gpuselect._errors import GpuSelectError

_PATIENCE = 120.0


def ranks_with_gpus(launch: str, local_rank: int, size: int, needs_gpu: bool) -> list[int]:
    """All of a node's ranks call this, and get the local ranks of those that need a GPU.

    They report to local rank 0, through a socket that has no file, so that nothing is left behind.
    """
    address = f"\0gpuselect-{os.geteuid()}-{launch}"
    try:
        if local_rank == 0:
            return _collect(address, size, needs_gpu)
        return _report(address, local_rank, needs_gpu)
    except (OSError, ValueError) as error:
        raise GpuSelectError(
            f"--no-gpu-ranks: not all {size} ranks on this node have reported ({error})",
            "check that each of them starts, and that --local-size is right",
        ) from None


def _collect(address: str, size: int, needs_gpu: bool) -> list[int]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, ExitStack() as opened:
        listener.settimeout(_PATIENCE)
        listener.bind(address)
        listener.listen(size)
        callers = list(map(opened.enter_context, islice(_own_callers(listener), size - 1)))
        reports = [[0, needs_gpu], *(json.loads(caller.recv(64)) for caller in callers)]
        ranks = sorted(local_rank for local_rank, has_gpu in reports if has_gpu)
        for caller in callers:
            caller.send(json.dumps(ranks).encode())
    return ranks


def _report(address: str, local_rank: int, needs_gpu: bool) -> list[int]:
    deadline = time.monotonic() + _PATIENCE
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as first:
        while first.connect_ex(address):
            if time.monotonic() > deadline:
                raise TimeoutError("local rank 0 does not answer")
            time.sleep(0.01)
        if not _is_own(first):
            raise PermissionError("another user answers in place of local rank 0")
        first.send(json.dumps([local_rank, needs_gpu]).encode())
        return list(json.loads(first.recv(2**16)))


def _own_callers(listener: socket.socket) -> Iterator[socket.socket]:
    while True:
        caller = listener.accept()[0]
        if _is_own(caller):
            yield caller
        else:
            caller.close()


def _is_own(connection: socket.socket) -> bool:
    """Anyone on the machine can reach a socket that has no file."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
