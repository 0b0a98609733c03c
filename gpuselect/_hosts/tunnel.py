"""Dask's connections from an agent to its scheduler, carried on ssh's stdin and stdout.

So neither end opens a port, and only the account that ssh has let in can use them.
"""

import asyncio
import contextlib
import itertools
import struct
from collections.abc import Awaitable, Callable
from typing import Any

from distributed.comm.core import Comm, CommClosedError, Connector
from distributed.comm.inproc import InProcBackend
from distributed.comm.utils import from_frames, to_frames
from distributed.protocol.utils import pack_frames, unpack_frames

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
