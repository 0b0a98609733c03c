"""The cluster object, which runs the scheduler and has each host's agent supply it with workers."""

import asyncio
import contextlib
import json
import logging
import os
import site
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Unpack

try:
    import dask.config
    from distributed import SpecCluster
    from distributed.comm.addressing import get_address_host
    from distributed.comm.core import Comm
    from distributed.core import send_recv
    from distributed.utils import silence_logging_cmgr
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "GpuCluster needs Dask; run `pip install distributed cryptography`", name=error.name
    ) from error

from gpuselect._base import proc
from gpuselect._base.errors import UsageError
from gpuselect._base.helpers import python_command
from gpuselect._base.settings import Settings
from gpuselect._hosts.agents import Agents, closing_quietly
from gpuselect._hosts.scheduler import Credentials, GpuScheduler, connect_to, own_address, probe
from gpuselect._hosts.ssh import (
    HostError,
    check_hosts,
    check_this_host,
    leave_out,
    name_faults,
    own_versions,
    parse_hosts,
    without_login,
)
from gpuselect._scheduling.request import Request, RequestOptions, parse_request
from gpuselect._supervisor.ending import as_job, end_jobs
from gpuselect._sweeps.submitting import refuse_words_of_one_host, storable_words

# A program that holds the interpreter's lock is silent too. Dask itself waits for this long.
_SILENCE = 300.0
_REFUSED = {
    "preemptible": "Dask would take a paused worker for dead",
    "pause_idle": "an idle worker gives its GPUs back",
    "timeout": "workers wait for as long as there is work",
}


class GpuCluster(SpecCluster):
    """A Dask cluster on machines that ssh reaches. Each worker has `gpus` GPUs, and runs one task.

    Workers wait in their machines' queues while tasks wait. Between tasks they give their GPUs
    back, if somebody else's turn has come or no work is left.
    """

    scheduler: GpuScheduler

    def __init__(
        self, hosts: str | Iterable[str], gpus: int = 1, **request: Unpack[RequestOptions]
    ) -> None:
        self._closing = contextlib.ExitStack()
        self._tasks: dict[str, Callable[[], object]] = {}
        self._faults: dict[str, BaseException] = {}
        names, parsed = parse_hosts(hosts, "hosts"), parse_request(gpus, request, Settings())
        words = storable_words(request, parsed)
        refuse_words_of_one_host(request, str)
        for key, why in _REFUSED.items():
            if getattr(parsed, key) is not getattr(Request(), key):
                raise UsageError(f"{key} has no meaning here, since {why}", "leave it out")
        count, versions = parsed.gpu_count or 1, own_versions(with_python=True)
        address = own_address(check_hosts(names, versions, gpus=count, words=words))
        credentials = Credentials.new()
        brief = {"credentials": credentials, "versions": versions, "gpus": count, "words": words}
        brief |= {"folder": os.getcwd(), "modules": _own_module_folders()}
        options = {"address": address, "credentials": credentials, "gpus": count}
        # Dask's own `silence_logs` would end before the last workers have left.
        self._closing.enter_context(silence_logging_cmgr(logging.ERROR))
        super().__init__(
            scheduler={"cls": GpuScheduler, "options": options}, security=credentials.security()
        )
        brief["scheduler"] = self.scheduler_address
        self._tasks = {host: partial(keep_workers, brief | {"host": host}) for host in names}
        question = {"versions": versions, "silence": _SILENCE, "starts_jobs": False}
        try:
            self._agents = Agents(question, None, self._keep_hosts_at_work)
            self._closing.callback(self._agents.close)
            self._keep_hosts_at_work()
            while not self.scheduler.members:
                leave_out(self._agents.troubles | self._faults, names)
                time.sleep(0.02)
        except BaseException:
            self.close()
            raise

    def _keep_hosts_at_work(self) -> None:
        for host, task in self._tasks.items():
            self._agents.run(host, "workers", task, partial(self._faults.__setitem__, host))
        if self._tasks and self.scheduler.members:
            name_faults(self._agents.troubles | self._faults)

    def scale(self, n: int = 0, memory: object = None, cores: object = None) -> Any:
        # Dask itself asks for 0 as the cluster closes.
        return self.adapt() if n or memory or cores else super().scale(0)

    def adapt(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise UsageError("a GpuCluster grows and shrinks with its work", "just submit the tasks")

    async def _close(self) -> None:
        """Once it has returned, the hosts have given all GPUs back."""
        self._tasks = {}
        with self._closing, closing_quietly():
            await super()._close()


def _own_module_folders() -> list[str]:
    """Such as the folder of the caller's script. Each host has its own installed packages."""
    installed = (sys.prefix, sys.base_prefix, site.getuserbase())
    folders = map(Path, map(os.path.abspath, sys.path))
    return [str(each) for each in folders if not any(map(each.is_relative_to, installed))]


# The task of a host's agent: keeping one more worker in the queue while the cluster has work.

# Dask runs a cut-off worker's task elsewhere after 30 s. By then it must have been ended here.
# The kernel answers for a program that is only busy, so this limit does not apply to one.
_TCP_TIMEOUT = "20s"
_SECONDS_BETWEEN_COUNTS = 0.1
_SECONDS_TO_LEAVE = 1.0
_SECONDS_AFTER_TROUBLE = 10.0
_WAITING, _JOINING, _JOINED = range(3)


class _WorkerChild:
    """It writes a byte to its stdout when it has its GPUs, and another when it has joined."""

    def __init__(self, brief: Mapping[str, Any]) -> None:
        self.process = subprocess.Popen(
            python_command("gpuselect._hosts.turns", []),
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
        workers: list[_WorkerChild] = []
        stack.callback(_end, workers)
        with contextlib.suppress(OSError):
            await _keep_asking(brief | {"address": address}, scheduler, workers)


async def _keep_asking(brief: dict[str, Any], scheduler: Comm, workers: list[_WorkerChild]) -> None:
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
            workers.append(_WorkerChild(brief | {"is_first": not workers}))
        await asyncio.sleep(_SECONDS_BETWEEN_COUNTS)


def _end(workers: Sequence[_WorkerChild]) -> None:
    """Idle workers leave by themselves as the scheduler closes."""
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    for worker in (each for each in workers if each.stage != _WAITING):
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(max(0.0, deadline - time.monotonic()))
    left = (proc.find(each.process.pid) for each in workers if each.process.poll() is None)
    end_jobs([as_job(each) for each in left if each], _SECONDS_TO_LEAVE)
