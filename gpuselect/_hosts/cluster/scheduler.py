"""Dask's scheduler, for workers that come and go, and the keeper of what they leave behind."""

import asyncio
import itertools
import time
from collections.abc import Collection
from typing import Any

from distributed import Scheduler, Worker
from distributed.core import Status
from distributed.scheduler import TaskState
from tornado.ioloop import PeriodicCallback

from gpuselect._hosts.agents import WithoutHttp
from gpuselect._hosts.cluster.connections import Credentials, reaches

GPU_RESOURCE = "GPU"
_KEEPER = "results"
_MILLISECONDS_BETWEEN_LOOKS = 1000
_SECONDS_FOR_REPORTS = 10.0


class GpuScheduler(WithoutHttp, Scheduler):
    def __init__(self, address: str, credentials: Credentials, gpus: int) -> None:
        security = credentials.security()
        super().__init__(protocol="tls", host=address, port=0, dashboard=False, security=security)
        # The hosts that may have workers, each with the address at which it can be tried.
        self.members: dict[str, str] = {}
        self._gpus = gpus
        # No task waits behind another on a worker, so it goes to whichever is free first.
        self.WORKER_SATURATION = 1.0
        self._keeper: Worker | None = None
        self._keeper_lock, self._admission_lock = asyncio.Lock(), asyncio.Lock()
        self.handlers["admit"] = self._admit
        self.handlers["count_queued"] = lambda: len(self.queued)
        self.handlers["hand_over"] = self._hand_over
        self.periodic_callbacks["keeper"] = PeriodicCallback(
            self._close_empty_keeper, _MILLISECONDS_BETWEEN_LOOKS
        )

    async def _admit(self, host: str, address: str) -> str | None:
        """Results move between all machines. Returns which of them this host is cut off from."""

        async def is_cut_off(other: str) -> bool:
            routes = ([other], [other, address], [address, other])
            is_up, *ways = await asyncio.gather(*(reaches(each, self.security) for each in routes))
            return is_up and not all(ways)

        self.members.pop(host, None)
        if not await reaches([address], self.security):
            return "this machine"
        # Of two hosts that arrive together, the second must try the first.
        async with self._admission_lock:
            names = list(self.members)
            verdicts = await asyncio.gather(*map(is_cut_off, self.members.values()))
            if not any(verdicts):
                self.members[host] = address
        return ", ".join(itertools.compress(names, verdicts)) or None

    def is_rootish(self, ts: TaskState) -> bool:
        """Dask keeps such tasks in its own queue, whose length tells the hosts to ask for GPUs."""
        resources = (ts.resource_restrictions or {}).items()
        fits = all(name == GPU_RESOURCE and amount <= self._gpus for name, amount in resources)
        return fits and not (ts.worker_restrictions or ts.host_restrictions)

    def handle_worker_status_change(self, status: Any, worker: Any, stimulus_id: str) -> None:
        """The keeper has no GPU, so it must never be given a task."""
        state = self.workers.get(worker) if isinstance(worker, str) else worker
        is_keeper = state is not None and state.name == _KEEPER
        if is_keeper and status in ("running", Status.running):
            status = Status.paused
        super().handle_worker_status_change(status, worker, stimulus_id)

    async def _hand_over(self, address: str, ended: Collection[Any], must_leave: bool) -> bool:
        """Move the results that only this worker has. Returns whether it is to leave."""
        await self._hear_of(address, set(ended))
        async with self._keeper_lock:
            held = self.workers[address].has_what if address in self.workers else ()
            # Another holder may be leaving at the same time, so only the keeper's copies count.
            keys = {ts.key for ts in held if all(w.name != _KEEPER for w in ts.who_has or ())}
            if keys:
                self._keeper = self._keeper or await _Keeper(
                    self.address, host=self.ip, name=_KEEPER, security=self.security
                )
                sources = {key: [address] for key in keys}
                keys = await self.gather_on_worker(self._keeper.address, sources)
            if (
                any(key in self.tasks and self.tasks[key].who_has for key in keys)
                and not must_leave
            ):
                return False
            await self.remove_worker(address, stimulus_id="hand-over", expected=True, close=False)
        return True

    async def _hear_of(self, address: str, ended: set[Any]) -> None:
        """Tasks' ends are reported on another connection. An unreported task would run again."""
        deadline = time.monotonic() + _SECONDS_FOR_REPORTS
        while (worker := self.workers.get(address)) and time.monotonic() < deadline:
            if ended.isdisjoint(task.key for task in worker.processing):
                return
            await asyncio.sleep(0.01)

    async def close(self, *arguments: Any, **keywords: Any) -> None:
        if self._keeper:
            await self._keeper.close()
        await super().close(*arguments, **keywords)

    async def _close_empty_keeper(self) -> None:
        async with self._keeper_lock:
            if self._keeper and not self._keeper.data:
                keeper, self._keeper = self._keeper, None
                await keeper.close()


class PlainWorker(WithoutHttp, Worker):
    """A worker with one thread, no HTTP server, and nothing that changes its status by itself."""

    def __init__(self, scheduler: str, **options: Any) -> None:
        super().__init__(scheduler, nthreads=1, memory_limit=0, protocol="tls", **options)


class _Keeper(PlainWorker):
    """It keeps results as bytes, since unpacking a GPU's array would use a GPU of this machine."""

    def __init__(self, scheduler: str, **options: Any) -> None:
        super().__init__(scheduler, deserialize=False, **options)

    def update_data(self, data: dict[Any, Any], *arguments: Any, **keywords: Any) -> Any:
        whole = {key: each for key, each in data.items() if not _is_error(each.header)}
        return super().update_data(whole, *arguments, **keywords)

    async def gather(self, who_has: dict[Any, list[str]]) -> dict[Any, object]:
        await super().gather(who_has)
        failed = [key for key in who_has if key not in self.data]
        return {"status": "partial-fail", "keys": failed} if failed else {"status": "OK"}


def _is_error(header: dict[str, Any]) -> bool:
    """In place of a result that cannot be pickled, Dask sends the error."""
    return header.get("serializer") == "error" or any(map(_is_error, header.get("sub-headers", ())))
