"""The agents of some hosts, as one Dask cluster. Lists and `GpuCluster` both work through it.

Each agent is a Dask worker that has no GPU, and each task is meant for one host. Dask runs a task
again when its host has come back, so a task begins by asking what is left to do.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import struct
import sys
import time
import warnings
from collections.abc import Awaitable, Callable, Hashable, Mapping
from operator import methodcaller
from pickle import dumps, loads
from typing import Any, cast
from urllib.parse import quote

import dask.config
from distributed import Client, Scheduler, SpecCluster, Worker, get_worker
from distributed.comm.core import Comm, CommClosedError, Connector
from distributed.comm.inproc import InProcBackend
from distributed.comm.registry import backends
from distributed.comm.utils import from_frames, to_frames
from distributed.protocol.utils import pack_frames, unpack_frames
from distributed.utils import silence_logging_cmgr, sync
from tornado.iostream import PipeIOStream

from gpuselect._base.messages import printable, write_stderr
from gpuselect._hosts.ssh import ANSWER, HostError, session

_SECONDS_TO_ANSWER = 20.0
_SECONDS_BEFORE_LOST = 20.0
_SECONDS_AFTER_ERROR = 2.0
_SECONDS_TO_CLOSE = 4.0
_LONGEST_DELAY = 60.0
_MOST_TASKS = 10_000
_Task = Callable[[], object]
_OnError = Callable[[BaseException], None]

# Dask looks for this machine's address even to name a connection inside one process.
warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address", RuntimeWarning)


class WithoutHttp:
    """For a scheduler or a worker. Even with no dashboard, it would serve its logs to anyone."""

    def start_http_server(self, *_arguments: Any, **_keywords: Any) -> None:
        pass


class _WithoutScratchImports(WithoutHttp):
    """Dask puts a folder in /tmp on the search path, and another account may own its parent."""

    local_directory: str

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        sys.path.remove(self.local_directory)


class _Scheduler(_WithoutScratchImports, Scheduler):
    pass


class _Agent(_WithoutScratchImports, Worker):
    pass


class Agents:
    """`owner` has the methods that tasks reach with `call`. `on_news` is told of each change."""

    def __init__(self, question: Mapping[str, Any], owner: object, on_news: Callable[[], None]):
        self._question: dict[str, Any] = {"task": "serve", **question}
        self._on_news = on_news
        # By host, why it cannot be reached.
        self.troubles: dict[str, HostError] = {}
        # The hosts that have not answered for so long that their running jobs count as lost.
        self.silent: set[str] = set()
        self._links: dict[str, asyncio.Task[None]] = {}
        self._tasks: dict[tuple[str, Hashable], asyncio.Task[None]] = {}
        options = {"protocol": "inproc", "dashboard": False, "allowed_failures": sys.maxsize}
        self._cluster: Any = SpecCluster(
            scheduler={"cls": _Scheduler, "options": options}, shutdown_on_close=False
        )
        self._scheduler = cast(Any, self._cluster.scheduler)
        self._client = Client(self._cluster, set_as_default=False)
        self._scheduler.handlers["call"] = lambda message: dumps(loads(message)(owner))

    def run(self, host: str, key: Hashable, task: _Task, on_error: _OnError) -> None:
        """Have the host run this task once, unless one with this key is under way."""

        def begin() -> None:
            if host not in self._links:
                self._links[host] = asyncio.create_task(self._stay_connected(host))
            if (host, key) not in self._tasks:
                self._tasks[host, key] = asyncio.create_task(self._run(host, key, task, on_error))

        self._cluster.loop.add_callback(begin)

    def close(self) -> None:
        """The tasks have a moment to clear up. Each agent then ends with its session."""

        async def end_all() -> None:
            tasks = [run for (host, _), run in self._tasks.items() if host not in self.troubles]
            if tasks:
                await asyncio.wait(tasks, timeout=_SECONDS_TO_CLOSE)
            for each in (everything := [*self._tasks.values(), *self._links.values()]):
                each.cancel()
            await asyncio.gather(*everything, return_exceptions=True)

        with closing_quietly():
            sync(self._cluster.loop, end_all)
            self._client.close()
            self._cluster.close()

    async def _run(self, host: str, key: Hashable, task: _Task, on_error: _OnError) -> None:
        future = self._client.submit(task, workers=[_address(host)], pure=False)
        if error := await future.exception():
            on_error(error)
            self._on_news()
            await asyncio.sleep(_SECONDS_AFTER_ERROR)
        del self._tasks[host, key]
        self._on_news()

    async def _stay_connected(self, host: str) -> None:
        """The longer a host is away, the less often it is tried."""
        away_since, failures = time.monotonic(), 0
        while True:
            try:
                await self._serve(host)
                away_since, failures = time.monotonic(), 0
                raise HostError("the connection was lost", "it is being made again")
            except HostError as error:
                self.troubles[host], failures = error, failures + 1
            away = time.monotonic() - away_since
            # The first failure may only mean that this machine has been stopped for a while.
            if failures > 1 and away > _SECONDS_BEFORE_LOST:
                self.silent.add(host)
            self._on_news()
            await asyncio.sleep(min(1 + away / 8, _LONGEST_DELAY))

    async def _serve(self, host: str) -> None:
        question = self._question | {"address": _address(host)}
        async with session(host, question, _SECONDS_TO_ANSWER) as (_, ssh):
            assert ssh.stdin and ssh.stdout and ssh.stderr
            self.silent.discard(host)
            self.troubles.pop(host, None)
            tunnel = Tunnel(ssh.stdout.readexactly, ssh.stdin.write)
            showing = asyncio.create_task(_show_output(host, ssh.stderr))
            await tunnel.run(self._question["silence"], self._accept)
            showing.cancel()

    def _accept(self, channel: Comm) -> None:
        async def greet() -> None:
            with contextlib.suppress(OSError):
                await self._scheduler.listener.on_connection(channel)
                await self._scheduler.handle_comm(channel)

        self._cluster.loop.add_callback(greet)


def closing_quietly() -> contextlib.AbstractContextManager[None]:
    """Dask logs an error for all that its closing cuts off, such as a worker that is joining."""
    return silence_logging_cmgr(logging.CRITICAL)


def _address(host: str) -> str:
    return f"ssh://{quote(host, safe='')}"


async def _show_output(host: str, stderr: asyncio.StreamReader) -> None:
    with contextlib.suppress(EOFError):
        # What comes before the answer is from login scripts.
        await stderr.readuntil(f"{ANSWER}\n".encode())
    while not stderr.at_eof():
        # A progress bar that never ends its line is dropped, once it is too long to keep.
        with contextlib.suppress(ValueError):
            if line := await stderr.readline():
                write_stderr(f"{host}: {printable(line.decode(errors='replace').rstrip())}\n")


def call(method: str, *arguments: object) -> Any:
    """In a task, call a method of the owner of `Agents`."""
    worker, message = get_worker(), dumps(methodcaller(method, *arguments))
    return loads(sync(worker.loop, worker.scheduler.call, message=message))


async def serve(question: Mapping[str, Any]) -> None:
    """The agent's process, once it has answered. It ends here."""

    async def work() -> None:
        await (await agent).finished()

    # Nothing else may read or write the tunnel.
    stdin, stdout = PipeIOStream(os.dup(0)), PipeIOStream(os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tunnel = Tunnel(stdin.read_bytes, stdout.write)
    backends["ssh"] = TunnelBackend(tunnel)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    # Only the tunnel judges whether the scheduler is gone.
    dask.config.set({"distributed.comm.timeouts.connect": "7d"})
    dask.config.set({"distributed.worker.profile.enabled": False})
    options: dict[str, Any] = {"protocol": "inproc", "nthreads": _MOST_TASKS, "memory_limit": 0}
    agent = _Agent("ssh://scheduler", contact_address=question["address"], **options)
    both = map(asyncio.create_task, (tunnel.run(question["silence"], None), work()))
    await asyncio.wait(list(both), return_when=asyncio.FIRST_COMPLETED)
    # Closing lets the tasks that are coroutines clear up. Those in threads cannot be stopped.
    await asyncio.wait([asyncio.create_task(agent.close(executor_wait=False))], timeout=3)
    os._exit(0)


# Dask's connections from an agent to its scheduler, carried on ssh's stdin and stdout.
#
# So neither end opens a port, and only the account that ssh has let in can use them.

# The connection's number, and the size of the message. A size of 0 closes the connection.
_HEADER = struct.Struct("!II")


class Tunnel(Connector):
    """One end. `read` waits for a given number of bytes."""

    def __init__(
        self, read: Callable[[int], Awaitable[bytes]], write: Callable[[bytes], object]
    ) -> None:
        self._read, self._write = read, write
        self._numbers = itertools.count(1)
        self.channels: dict[int, _Channel] = {}

    async def connect(self, address: str, deserialize: bool = True, **_options: Any) -> Comm:
        return _Channel(self, next(self._numbers))

    def send(self, number: int, message: bytes) -> None:
        self._write(_HEADER.pack(number, len(message)) + message)

    async def run(self, silence: float, accept: Callable[[Comm], object] | None) -> None:
        """Deliver messages until the other end is gone, or has been silent for so many seconds."""
        newest = 0
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    async with asyncio.timeout(silence):
                        number, size = _HEADER.unpack(await self._read(_HEADER.size))
                        message = await self._read(size) if size else b""
                    if accept and number > newest:
                        accept(_Channel(self, newest := number))
                    if channel := self.channels.get(number):
                        channel.inbox.put_nowait(message)
        finally:
            while self.channels:
                self.channels.popitem()[1].inbox.put_nowait(b"")


class _Channel(Comm):
    same_host = False
    local_address = peer_address = _local_addr = _peer_addr = "ssh://"

    def __init__(self, tunnel: Tunnel, number: int) -> None:
        super().__init__()
        self._tunnel, self._number = tunnel, number
        self.inbox: asyncio.Queue[bytes] = asyncio.Queue()
        tunnel.channels[number] = self

    async def read(self, deserializers: Any = None) -> Any:
        if self.closed() or not (message := await self.inbox.get()):
            self.abort()
            raise CommClosedError("the ssh session has ended")
        return await from_frames(unpack_frames(message), True, deserializers, False)

    async def write(self, msg: Any, serializers: Any = None, on_error: Any = "message") -> int:
        frames = await to_frames(msg, False, serializers=serializers, on_error=on_error)
        if self.closed():
            raise CommClosedError("the ssh session has ended")
        self._tunnel.send(self._number, message := pack_frames(frames))
        return len(message)

    async def close(self) -> None:
        self.abort()

    def abort(self) -> None:
        if self._tunnel.channels.pop(self._number, None):
            self.inbox.put_nowait(b"")
            with contextlib.suppress(OSError):
                self._tunnel.send(self._number, b"")

    def closed(self) -> bool:
        return self._number not in self._tunnel.channels


class TunnelBackend(InProcBackend):
    """For addresses that begin with ssh://. Only an agent has a tunnel to connect through."""

    def __init__(self, tunnel: Tunnel | None = None) -> None:
        self._tunnel = tunnel

    def get_connector(self) -> Tunnel | None:
        return self._tunnel

    def get_address_host(self, loc: str) -> str:
        return loc


backends["ssh"] = TunnelBackend()
