"""Locks that say "this claim is on this GPU" and outlive the deletion of any file.

A mark is a read lock on one byte of a directory; the byte's offset encodes the GPU and the claim.
Holders mark the claims folder and its parent. So if a temporary-file cleaner deletes the records,
or the whole folder, the GPUs stay claimed. Marks can also be seen from other PID namespaces, where
a holder's PID means nothing.
"""

import contextlib
import fcntl
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_FLOCK = struct.Struct("hhqqi4x")
_END = 2**62


class Marked(NamedTuple):
    """A directory that carries marks."""

    descriptor: int
    # Keeps apart the marks of several claims folders that have one parent.
    salt: str


def place(directories: Iterable[Marked], claim_id: str, uuids: Iterable[str]) -> None:
    # A few file systems refuse these locks. The claim's record still protects its GPUs there.
    with contextlib.suppress(OSError):
        for descriptor, salt in directories:
            for uuid in uuids:
                offset = _gpu_code(salt, uuid) << 32 | int(claim_id, 16)
                _control(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, offset, 1)


def clear(descriptor: int) -> None:
    """Drop the marks made through this descriptor, in forked children too."""
    with contextlib.suppress(OSError):
        _control(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)


def read(directories: Iterable[Marked], uuids: Iterable[str]) -> dict[str, set[str]]:
    """For each marked claim, those of these GPUs that it is on."""
    claims: dict[str, set[str]] = {}
    with contextlib.suppress(OSError):
        for descriptor, salt in directories:
            gpus = {_gpu_code(salt, uuid): uuid for uuid in uuids}
            for offset in _locked_bytes(descriptor):
                marked = claims.setdefault(f"{offset & 0xFFFFFFFF:08x}", set())
                if offset >> 32 in gpus:
                    marked.add(gpus[offset >> 32])
    return claims


def _gpu_code(salt: str, uuid: str) -> int:
    return zlib.crc32(os.fsencode(salt + uuid)) >> 2


def _locked_bytes(descriptor: int) -> Iterator[int]:
    # The kernel names one lock in a range, so search again on both sides of it.
    ranges = [(0, _END)]
    while ranges:
        low, high = ranges.pop()
        if low >= high:
            continue
        kind, start, length = _control(
            descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, low, high - low
        )
        if kind != fcntl.F_UNLCK:
            if length == 1:
                yield start
            ranges += [(low, start), (start + (length or _END), high)]


def _control(descriptor: int, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
    answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    kind, _, start, length, _ = _FLOCK.unpack(answer)
    return kind, start, length
