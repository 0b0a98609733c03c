"""On a host: keeping one more worker in the queue for as long as the cluster has tasks waiting."""

import asyncio
import contextlib
import ipaddress
import json
import os
import select
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distributed.comm.addressing import get_address_host_port, unparse_host_port
from distributed.comm.core import connect

from gpuselect import _processes
from gpuselect._detaching import python_command
from gpuselect._errors import GpuSelectError
from gpuselect._hosts.checks import check_this_host
from gpuselect._hosts.environment import without_login
from gpuselect._hosts.tls import Credentials
from gpuselect._supervisor.ending import as_job, end_jobs

# Dask runs a cut-off worker's task elsewhere after 30 s. By then it must have been ended here.
_SILENCE = 20.0
_SECONDS_TO_CONNECT = 3.0
_SECONDS_TO_LEAVE = 1.0
_SECONDS_AFTER_TROUBLE = 10.0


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
        self.pipe = self.process.stdout.fileno()
        self.steps = 0


def serve(question: Mapping[str, Any], answer: Callable[[dict[str, Any]], None]) -> None:
    check_this_host({**question, "folder": None})
    brief = {**question, "scheduler": asyncio.run(_find_scheduler(question))}
    answer({})
    workers: list[_Worker] = []
    try:
        _keep_asking(brief, workers)
    finally:
        _end(workers)


def _keep_asking(brief: Mapping[str, Any], workers: list[_Worker]) -> None:
    """Each line on stdin has the number of tasks that wait."""
    tasks, heard_at, ask_again_at = 0, time.monotonic(), 0.0
    while time.monotonic() < heard_at + _SILENCE:
        starting = [each for each in workers if each.steps < 2]
        ready = select.select([0, *(each.pipe for each in starting)], [], [], 1)[0]
        if 0 in ready:
            if not (lines := os.read(0, 65536)):
                return
            tasks, heard_at = int((lines.split() or [b"0"])[-1]), time.monotonic()
        for worker in (each for each in starting if each.pipe in ready):
            worker.steps += len(news := os.read(worker.pipe, 2))
            if not news:
                worker.steps = 2
                ask_again_at = time.monotonic() + _SECONDS_AFTER_TROUBLE * (
                    worker.process.wait() > 0
                )
        workers[:] = [each for each in workers if each.steps < 2 or each.process.poll() is None]
        waiting = [each for each in workers if each.steps == 0]
        is_short = tasks > sum(each.steps == 1 for each in workers)
        if not tasks:
            for worker in waiting:
                # It takes that for Ctrl-C, and leaves the queue.
                worker.process.terminate()
        elif is_short and not waiting and time.monotonic() >= ask_again_at:
            workers.append(_Worker({**brief, "is_first": not workers}))


def _end(workers: Sequence[_Worker]) -> None:
    """Idle workers leave by themselves as the scheduler closes."""
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    for worker in (each for each in workers if each.steps):
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(max(0.0, deadline - time.monotonic()))
    left = (_processes.find(each.process.pid) for each in workers if each.process.poll() is None)
    end_jobs([as_job(each) for each in left if each], _SECONDS_TO_LEAVE)


async def _find_scheduler(question: Mapping[str, Any]) -> str:
    """The address from which ssh came is the surest, unless it came through a jump host."""
    own_host, port = get_address_host_port(question["scheduler"])
    hosts = [*os.environ.get("SSH_CONNECTION", "").split()[:1], own_host]
    # A worker that came by way of loopback could not be reached by other hosts' workers.
    hosts.sort(key=lambda host: ipaddress.ip_address(host).is_loopback)
    arguments = Credentials(*question["credentials"]).security().get_connection_args("worker")
    for address in (f"tls://{unparse_host_port(host, port)}" for host in dict.fromkeys(hosts)):
        with contextlib.suppress(OSError):
            await (await connect(address, _SECONDS_TO_CONNECT, **arguments)).close()
            return address
    raise GpuSelectError(
        f"it cannot reach the scheduler at {question['scheduler']}; let it through the firewall"
    )
