"""The cluster object, which runs the scheduler and tells each host how much work is waiting."""

import asyncio
import contextlib
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, NoReturn, Unpack

from gpuselect._errors import UsageError
from gpuselect._hosts.checks import check_hosts
from gpuselect._hosts.ssh import Session, parse_hosts, stay_connected
from gpuselect._messages import printable, say_once, write_stderr
from gpuselect._scheduling.request import RequestOptions, parse_request
from gpuselect._settings import Settings
from gpuselect._sweeps.submitting import refuse_words_of_one_host, storable_words

try:
    from distributed import SpecCluster
    from distributed.utils import silence_logging_cmgr
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "GpuCluster needs Dask; run `pip install distributed cryptography`", name=error.name
    ) from error

import site
from pathlib import Path

from gpuselect._hosts.cluster.scheduler import GpuScheduler
from gpuselect._hosts.tls import Credentials
from gpuselect._scheduling.request import Request

_SECONDS_BETWEEN_COUNTS = 0.2
_SECONDS_TO_CLOSE = 4.0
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
        self._stop, self._quiet = threading.Event(), contextlib.ExitStack()
        self._links: list[threading.Thread] = []
        names, parsed = parse_hosts(hosts, "hosts"), parse_request(gpus, request, Settings())
        words = storable_words(request, parsed)
        refuse_words_of_one_host(request, str)
        for key in (
            each for each in _REFUSED if getattr(parsed, each) is not getattr(Request(), each)
        ):
            raise UsageError(f"{key} has no meaning here, since {_REFUSED[key]}; leave it out")
        count = parsed.gpu_count or 1
        check_hosts(names, count, words, None)
        credentials, modules = Credentials.new(), _own_module_folders()
        # Dask's own `silence_logs` would end before the last workers have left.
        self._quiet.enter_context(silence_logging_cmgr(logging.ERROR))
        super().__init__(
            scheduler={"cls": GpuScheduler, "options": {"credentials": credentials, "gpus": count}},
            security=credentials.security(),
        )
        question = {
            "task": "workers",
            "credentials": credentials,
            "scheduler": self.scheduler_address,
            "gpus": count,
            "words": words,
            "folder": os.getcwd(),
            "modules": modules,
        }
        for host in names:
            serve, tell = (functools.partial(each, host) for each in (self._serve, _tell))
            arguments = (host, question | {"host": host}, serve, tell, self._stop)
            self._links.append(threading.Thread(target=stay_connected, args=arguments, daemon=True))
            self._links[-1].start()

    def _serve(self, host: str, session: Session, _answer: object) -> None:
        """Show what the workers print. A stderr that blocks must not hold up the counts."""
        has_ended = threading.Event()
        counter = threading.Thread(target=self._count, args=[session, has_ended], daemon=True)
        counter.start()
        try:
            while not self._stop.is_set():
                if line := session.read_line(_SECONDS_BETWEEN_COUNTS):
                    write_stderr(f"{host}: {printable(line)}\n")
        finally:
            has_ended.set()
            counter.join(_SECONDS_TO_CLOSE)

    def _count(self, session: Session, has_ended: threading.Event) -> None:
        """The counts also show the host that this process is alive."""
        while not has_ended.wait(_SECONDS_BETWEEN_COUNTS):
            session.send(str(len(self.scheduler.queued)))

    def scale(self, n: int = 0, memory: object = None, cores: object = None) -> Any:
        # Dask itself asks for 0 as the cluster closes.
        return self.adapt() if n or memory or cores else super().scale(0)

    def adapt(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise UsageError("a GpuCluster grows and shrinks with its work; just submit the tasks")

    async def _close(self) -> None:
        await super()._close()
        self._stop.set()
        # Once a session has ended, its host has given all GPUs back.
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while any(each.is_alive() for each in self._links) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        self._quiet.close()


def _own_module_folders() -> list[str]:
    """Such as the folder of the caller's script. Each host has its own installed packages."""
    installed = (sys.prefix, sys.base_prefix, site.getuserbase())
    folders = map(Path, map(os.path.abspath, sys.path))
    return [str(each) for each in folders if not any(map(each.is_relative_to, installed))]


def _tell(host: str, trouble: str) -> None:
    say_once(f"{host} is not used for now: {trouble}")
