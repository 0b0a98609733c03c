"""Dask's own parts of a cluster: its connections, its scheduler and its workers."""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import os
import socket
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, cast

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from distributed import Scheduler, Security, Worker
from distributed.comm.addressing import unparse_host_port
from distributed.comm.core import Comm, connect, listen
from distributed.core import Status
from distributed.scheduler import TaskState
from tornado.ioloop import PeriodicCallback

from gpuselect._base.errors import NoSuchGpuError
from gpuselect._hosts.agents import WithoutHttp

# A cluster's own connections: their credentials, their addresses, and whether they get through.

_SECONDS_TO_CONNECT = 5.0


class Credentials(NamedTuple):
    """With these, both ends of every connection prove that they belong to this run."""

    certificate: str
    key: str

    @classmethod
    def new(cls) -> "Credentials":
        """Dask's own would be valid from this very second, so a slow clock would refuse them."""
        key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=gpu")
        begin, end = (datetime.now(UTC) + timedelta(days) for days in (-365, 3650))
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, begin, end)
        return cls(
            builder.sign(key, SHA256()).public_bytes(Encoding.PEM).decode(),
            key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        )

    def security(self) -> Security:
        parts = {"cert": self.certificate, "key": self.key}
        roles = ("client", "scheduler", "worker")
        own = {f"tls_{role}_{part}": text for role in roles for part, text in parts.items()}
        return Security(require_encryption=True, tls_ca_file=self.certificate, **own)


def own_address(others: Iterable[str]) -> str:
    """The address from which this machine reaches most of them. Loopback comes last."""
    found = []
    for other in others:
        with contextlib.suppress(OSError):
            family, *_, target = socket.getaddrinfo(other, 1, type=socket.SOCK_DGRAM)[0]
            # This sends nothing. It only makes the kernel choose a route.
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                found.append(str(probe.getsockname()[0]))
    if not found:
        raise NoSuchGpuError(
            "a cluster's machines must reach each other without ssh, and no route leads there",
            "run this program on one of the hosts, or use `gpuselect submit --hosts`",
        )
    return max(found, key=lambda e: (not ipaddress.ip_address(e).is_loopback, found.count(e)))


async def connect_to(address: str, security: Security) -> Comm:
    arguments = security.get_connection_args("worker")
    return cast(Comm, await connect(address, _SECONDS_TO_CONNECT, **arguments))


async def reaches(route: Sequence[str], security: Security) -> bool:
    """Whether this process reaches the first of these probes, and that probe the next."""
    with contextlib.suppress(OSError):
        connection = await connect_to(route[0], security)
        try:
            await connection.write(route[1:])
            return bool(await asyncio.wait_for(connection.read(), 3 * _SECONDS_TO_CONNECT))
        finally:
            connection.abort()
    return False


def probe(address: str, security: Security) -> Any:
    """It stands for this host's workers, which start only later."""

    async def answer(connection: Comm) -> None:
        rest = await connection.read()
        await connection.write(not rest or await reaches(rest, security))
        await connection.close()

    arguments = security.get_listen_args("worker")
    return listen(f"tls://{unparse_host_port(address, 0)}", answer, **arguments)


# Dask's scheduler, for workers that come and go, and the keeper of what they leave behind.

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
                self._keeper = self._keeper or await _ResultKeeper(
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


class _ResultKeeper(PlainWorker):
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


# A Dask worker that leaves between tasks, when its turn is over or no work is left.

# A program that submits its tasks one by one needs a moment for the next.
_SECONDS_IDLE = 2.0
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_JOIN = 20.0


class _TurnTaker(PlainWorker):
    def __init__(self, brief: Mapping[str, Any], is_turn_over: Callable[[], bool]) -> None:
        super().__init__(
            brief["scheduler"],
            host=brief["address"],
            name=f"{brief['host']}-{os.getpid()}",
            security=Credentials(*brief["credentials"]).security(),
            resources={GPU_RESOURCE: brief["gpus"]},
            death_timeout=_SECONDS_TO_JOIN,
        )
        self._is_turn_over = is_turn_over
        self._busy_at = time.monotonic()
        self._has_worked = False
        # Its results, when some of them were last found not to be movable.
        self._stays_for: set[Any] | None = None

    async def execute(self, *arguments: Any, **keywords: Any) -> Any:
        """Dask starts the next task only after this has returned."""
        event = await super().execute(*arguments, **keywords)
        self._busy_at, self._has_worked = time.monotonic(), True
        # A task that waits for other tasks, or an actor, could not finish on a paused worker.
        is_alone = len(self.state.all_running_tasks) <= 1 and not self.state.actors
        if is_alone and self.status == Status.running and self._is_turn_over():
            self.status = Status.paused
        return event

    async def close(self, *_arguments: Any, **keywords: Any) -> Any:
        """A task whose scheduler is gone may run elsewhere now, so it is not waited for."""
        keywords["executor_wait"] = False
        return await super().close(**keywords)

    async def serve(self) -> None:
        while self.status in (Status.running, Status.paused):
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            if self.state.all_running_tasks or self.state.actors or self._awaits_inputs():
                self._busy_at = time.monotonic()
                continue
            must_leave = self.status == Status.paused or (self._has_worked and self._is_turn_over())
            is_idle = time.monotonic() > self._busy_at + _SECONDS_IDLE
            if must_leave or (is_idle and set(self.data) != self._stays_for):
                self.status = Status.paused
                if await self._hand_over(must_leave):
                    return
                self.status, self._stays_for = Status.running, set(self.data)

    async def _hand_over(self, must_leave: bool) -> Any:
        ended = [key for key, task in self.state.tasks.items() if task.state in ("memory", "error")]
        return await self.scheduler.hand_over(
            address=self.address, ended=ended, must_leave=must_leave
        )

    def _awaits_inputs(self) -> bool:
        return self.status == Status.running and bool(self.state.waiting or self.state.ready)


def work(
    brief: Mapping[str, Any], is_turn_over: Callable[[], bool], on_joining: Callable[[], object]
) -> bool:
    """Returns whether it has left with no task running."""

    async def run() -> bool:
        worker = await _TurnTaker(brief, is_turn_over)
        on_joining()
        await worker.serve()
        return not worker.active_threads

    logging.getLogger("distributed").setLevel(logging.WARNING)
    # `asyncio.run` would wait for all that Dask has started.
    return asyncio.new_event_loop().run_until_complete(run())
