"""The task of a host's agent: keeping one more worker in the queue while the cluster has work."""

import asyncio
import contextlib
import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

import dask.config
from distributed.comm.addressing import get_address_host
from distributed.comm.core import Comm
from distributed.core import send_recv

from gpuselect import _processes
from gpuselect._detaching import python_command
from gpuselect._hosts.checks import check_this_host
from gpuselect._hosts.cluster.connections import Credentials, connect_to, own_address, probe
from gpuselect._hosts.environment import without_login
from gpuselect._hosts.ssh import HostError
from gpuselect._supervisor.ending import as_job, end_jobs

# Dask runs a cut-off worker's task elsewhere after 30 s. By then it must have been ended here.
# The kernel answers for a program that is only busy, so this limit does not apply to one.
_TCP_TIMEOUT = "20s"
_SECONDS_BETWEEN_COUNTS = 0.1
_SECONDS_TO_LEAVE = 1.0
_SECONDS_AFTER_TROUBLE = 10.0
_WAITING, _JOINING, _JOINED = range(3)


class _Worker:
    """It writes a byte to its stdout when it has its GPUs, and another when it has joined."""

    def __init__(self, brief: Mapping[str, Any]) -> None:
        self.process = subprocess.Popen(
            python_command("gpuselect._hosts.cluster.turns", []),
            env=without_login(os.environ) | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(brief).encode() + b"\n")
        self.pipe = self.process.stdout
        os.set_blocking(self.pipe.fileno(), False)
        self.stage = _WAITING


async def keep_workers(brief: dict[str, Any]) -> None:
    """It returns when the scheduler is gone."""
    check_this_host(brief)
    dask.config.set({"distributed.comm.timeouts.tcp": _TCP_TIMEOUT})
    address = own_address([get_address_host(brief["scheduler"])])
    security = Credentials(*brief["credentials"]).security()
    async with probe(address, security) as listener, contextlib.AsyncExitStack() as stack:
        try:
            scheduler = await connect_to(brief["scheduler"], security)
            stack.callback(scheduler.abort)
            own = {"host": brief["host"], "address": listener.contact_address}
            others = await send_recv(scheduler, op="admit", **own)
        except OSError:
            others = f"this machine ({brief['scheduler']})"
        if others:
            raise HostError(
                f"it and {others} cannot reach each other without ssh",
                "open all TCP ports between them, or use `gpuselect submit --hosts`",
            )
        workers: list[_Worker] = []
        stack.callback(_end, workers)
        with contextlib.suppress(OSError):
            await _keep_asking(brief | {"address": address}, scheduler, workers)


async def _keep_asking(brief: dict[str, Any], scheduler: Comm, workers: list[_Worker]) -> None:
    ask_again_at = 0.0
    while True:
        tasks = await send_recv(scheduler, op="count_queued")
        for worker in list(workers):
            status = worker.process.poll()
            worker.stage += len(worker.pipe.read(2) or b"")
            if status is not None:
                workers.remove(worker)
                if status > 0 and worker.stage < _JOINED:
                    ask_again_at = time.monotonic() + _SECONDS_AFTER_TROUBLE
        waiting = [each for each in workers if each.stage == _WAITING]
        is_short = tasks > sum(each.stage == _JOINING for each in workers)
        if not tasks:
            for worker in waiting:
                # It takes that for Ctrl-C, and leaves the queue.
                worker.process.terminate()
        elif is_short and not waiting and time.monotonic() >= ask_again_at:
            workers.append(_Worker(brief | {"is_first": not workers}))
        await asyncio.sleep(_SECONDS_BETWEEN_COUNTS)


def _end(workers: Sequence[_Worker]) -> None:
    """Idle workers leave by themselves as the scheduler closes."""
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    for worker in (each for each in workers if each.stage != _WAITING):
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(max(0.0, deadline - time.monotonic()))
    left = (_processes.find(each.process.pid) for each in workers if each.process.poll() is None)
    end_jobs([as_job(each) for each in left if each], _SECONDS_TO_LEAVE)
