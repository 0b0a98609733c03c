"""The cluster object, which runs the scheduler and has each host's agent supply it with workers."""

import contextlib
import logging
import os
import site
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Unpack

from gpuselect._errors import UsageError
from gpuselect._hosts.checks import check_hosts, leave_out, name_faults, own_versions
from gpuselect._hosts.ssh import parse_hosts
from gpuselect._scheduling.request import Request, RequestOptions, parse_request
from gpuselect._settings import Settings
from gpuselect._sweeps.submitting import refuse_words_of_one_host, storable_words

try:
    from distributed import SpecCluster
    from distributed.utils import silence_logging_cmgr
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "GpuCluster needs Dask; run `pip install distributed cryptography`", name=error.name
    ) from error

from gpuselect._hosts.agents import Agents, closing_quietly
from gpuselect._hosts.cluster.connections import Credentials, own_address
from gpuselect._hosts.cluster.scheduler import GpuScheduler
from gpuselect._hosts.cluster.tasks import keep_workers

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
        for key in (
            each for each in _REFUSED if getattr(parsed, each) is not getattr(Request(), each)
        ):
            raise UsageError(f"{key} has no meaning here, since {_REFUSED[key]}", "leave it out")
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
