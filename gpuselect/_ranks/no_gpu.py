"""Ranks that need no GPU: leaving them out of the rank map, and running them."""

import json
import os
import socket
import struct
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import NoReturn

from gpuselect._base import proc
from gpuselect._base.errors import GpuSelectError, UsageError
from gpuselect._base.messages import plural
from gpuselect._base.settings import Settings
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.granting import claim_no_gpu
from gpuselect._claims.job_processes import tag_process
from gpuselect._claims.launchers import detect_rank, siblings
from gpuselect._claims.site import Site
from gpuselect._commands.job import become, find_command, users_environment
from gpuselect._devices.backend import NO_GPU, NO_GPU_VARIABLES
from gpuselect._ranks.reporter import Reporter
from gpuselect._scheduling.request import Request
from gpuselect._scheduling.requirements import time_limit
from gpuselect._supervisor.start import NewSupervisor

_POLL_PERIOD = 0.05


class RanksWithoutGpus:
    """As one rank of the launch sees them. All of a node's ranks make one at the same time."""

    def __init__(self, claimant: Claimant, numbers: Collection[int]) -> None:
        self._claimant, self._rank = claimant, detect_rank(claimant.environment)
        own, count = (self._rank.rank, self._rank.world_size) if self._rank else (0, 1)
        if count is not None and max(numbers) >= count:
            raise UsageError(
                f"--no-gpu-ranks names rank {max(numbers)}, but the job has "
                f"{plural(count, 'rank')}",
                "count from 0",
            )
        self.has_caller = own in numbers
        self._are_all = count == len(set(numbers))
        # The local ranks of the others on this node.
        self._with_gpus: list[int] = []
        if (ranks := claimant.ranks) and ranks.key:
            needs_gpu = not self.has_caller
            self._with_gpus = ranks_with_gpus(ranks.key, ranks.position, ranks.size, needs_gpu)

    def left_out(self) -> Claimant:
        """The caller, which needs a GPU, as if these ranks did not exist."""
        claimant, ranks = self._claimant, self._claimant.ranks
        if ranks is None or ranks.key is None:
            return claimant
        return claimant._replace(ranks=ranks.only(self._with_gpus))

    def run(
        self, command: Sequence[str], request: Request, settings: Settings, reporter: Reporter
    ) -> NoReturn:
        """Become the command, as one of these ranks."""
        path = find_command(command)
        supervisor = NewSupervisor(Site.of(settings, NO_GPU), reporter)
        # A launch's time counts from when it gets its GPUs, which only a node with some can know.
        knows_start = self._with_gpus or self._are_all
        seconds = time_limit(request, settings, not self._are_all) if knows_start else None
        while seconds is not None and self._others_wait_for_gpus():
            time.sleep(_POLL_PERIOD)
        grant = claim_no_gpu(self._claimant, seconds, settings)
        try:
            reporter.send_start()
            supervisor.supervise(grant)
            tag_process(os.getpid(), grant.record)
            become(path, command, users_environment() | NO_GPU_VARIABLES, grant.files.descriptors())
        finally:
            grant.files.release()

    def _others_wait_for_gpus(self) -> bool:
        """Until a rank has its GPUs, it runs the same `gpuselect bind` as this process."""
        rank, ranks = self._rank, self._claimant.ranks
        pids = dict(siblings(rank.launcher, ranks.launcher)) if rank and ranks else {}
        lines = (proc.read(pids[each], "cmdline") for each in pids.keys() & self._with_gpus)
        return any("\0gpuselect\0bind\0" in each and "\0--report-to=" in each for each in lines)


# Finding out which of a node's ranks need a GPU. Each rank knows only its own number.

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
        callers: list[socket.socket] = []
        while len(callers) < size - 1:
            caller = listener.accept()[0]
            if _is_own(caller):
                callers.append(opened.enter_context(caller))
            else:
                caller.close()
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


def _is_own(connection: socket.socket) -> bool:
    """Anyone on the machine can reach a socket that has no file."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
