"""A worker's turn on its host: waiting for the GPUs, and knowing when to give them back."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import threading
from typing import Any

from gpuselect._base import clock, proc
from gpuselect._base.config import CLAIM_VARIABLE, load_settings, refreshed
from gpuselect._base.errors import GpuSelectError, WithdrawnError
from gpuselect._base.messages import say
from gpuselect._base.records import ClaimRecord, PythonCode, Waiter
from gpuselect._claims.changes import withdraw_request
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import preview
from gpuselect._claims.site import Site, read_contents, read_waiters, take_snapshot
from gpuselect._devices.gpu import Gpu
from gpuselect._pinning.claim import claim_gpus
from gpuselect._scheduling.load import Snapshot
from gpuselect._scheduling.plan import Start, make_plan
from gpuselect._scheduling.request import parse_request
from gpuselect._supervisor.limits import seconds_left, time_limit_of


class Turn:
    """Making one waits for the GPUs, and claims them."""

    def __init__(self, brief: dict[str, Any]) -> None:
        self._settings = load_settings()
        request = parse_request(brief["gpus"], brief["words"], self._settings)
        claimant = Claimant(PythonCode, proc.this_process(), os.environ)
        # This comes before the claim, whose mask would hide the other GPUs.
        self._waiter = preview(request, claimant, self._settings).waiter
        self._site = Site.of(self._settings, request.backend)
        self._claim = claim_gpus(brief["gpus"], **{"label": "GpuCluster"} | brief["words"])
        self._claim.acquire()
        self._claim_id = os.environ[CLAIM_VARIABLE]

    def end(self) -> None:
        self._claim.release()

    def is_over(self) -> bool:
        """Whether the worker would not get its GPUs again, if it gave them back and asked anew."""
        # It is no reason to leave that the folder or the driver fails for a moment.
        with contextlib.suppress(GpuSelectError):
            return self._is_over()
        return False

    def _is_over(self) -> bool:
        with self._site.visit() as (folder, contents):
            claim = next((each for each in contents.claims if each.id == self._claim_id), None)
            # A task that begins has at least half of the time limit.
            if not (claim and folder) or seconds_left(claim) < time_limit_of(claim) / 2:
                return True
            waiters = read_waiters(folder, contents) if contents.queue else []
            own = list(filter(_is_of_this_cluster, waiters))
            others = [each for each in waiters if each not in own and claim.id not in each.outer]
            if not (others or contents.drains):
                return False
            machine = self._site.backend.read()
            again = self._waiter._replace(
                ticket=1 + max((each.ticket for each in waiters), default=0),
                requested=clock.now().wall,
                requires=self._waiter.requires._replace(gpus=claim.gpus),
            )
            contents, settings = read_contents(folder, machine), refreshed(self._settings)
            snapshot = take_snapshot(machine, settings, folder, contents, [*others, again])
            if isinstance(make_plan(_without(claim, snapshot)).verdicts[again.id], Start):
                return False
            # The cluster has had its turn, so its next worker must not get ahead of the others.
            for waiter in own if others else ():
                withdraw_request(folder, contents, waiter)
        return True


def _is_of_this_cluster(waiter: Waiter) -> bool:
    if not (waiter.process and proc.is_running(waiter.process)):
        return False
    found = proc.stat(waiter.process.pid)
    return found is not None and found.parent == os.getppid()


def _without(claim: ClaimRecord, snapshot: Snapshot) -> Snapshot:
    """The machine as it would be if the claim's job had ended."""
    pids = {pid for pid, owner in snapshot.owners.items() if claim.id in owner.claims}

    def emptied(gpu: Gpu) -> Gpu:
        freed = sum(each.memory or 0 for each in gpu.processes or () if each.pid in pids)
        return dataclasses.replace(
            gpu,
            processes=gpu.processes
            and tuple(each for each in gpu.processes if each.pid not in pids),
            memory_free=None if gpu.memory_free is None else gpu.memory_free + freed,
        )

    return snapshot._replace(
        machine=snapshot.machine._replace(gpus=tuple(map(emptied, snapshot.machine.gpus))),
        claims=[each for each in snapshot.claims if claim.id not in (each.id, *each.outer)],
    )


def main(_arguments: list[str]) -> int:
    """The worker's process. Dask is imported only once the mask is set."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    brief, to_agent, from_agent = json.loads(sys.stdin.readline()), os.dup(1), os.dup(0)
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_agent, args=[from_agent], daemon=True).start()
    with contextlib.suppress(OSError):
        os.chdir(brief["folder"])
    sys.path[:0] = [each for each in brief["modules"] if each not in sys.path]
    try:
        # That a worker waits is news only while its host has no other.
        with contextlib.redirect_stderr(sys.stderr if brief["is_first"] else None):
            turn = Turn(brief)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    except (KeyboardInterrupt, WithdrawnError):
        return 0
    except GpuSelectError as error:
        say(str(error))
        return error._exit_status
    os.write(to_agent, b"1")
    from gpuselect._hosts.scheduler import work

    if work(brief, turn.is_over, lambda: os.write(to_agent, b"2")):
        turn.end()
    _end_with_children()
    return 0


def _end_with_agent(pipe: int) -> None:
    os.read(pipe, 1)
    _end_with_children()


def _end_with_children() -> None:
    """A task's thread cannot be stopped in any other way."""
    os.killpg(0, signal.SIGKILL)
