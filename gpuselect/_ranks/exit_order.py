"""The order in which the ranks on the wrapper's own host ended.

Each rank's supervisor notes the time at which it sees its rank end. But once one rank has crashed,
MPICH kills the others within a millisecond, and on a busy host their supervisors often wake first.
An epoll set reports events in the order in which they happened, however late it is asked.
"""

import contextlib
import os
import select

from gpuselect import _processes

# Each rank takes an open file, and the wrapper must have some left for its outputs.
_MOST_RANKS = 512


class ExitOrder:
    def __init__(self) -> None:
        self._events = select.epoll()
        self._rank_of: dict[int, int] = {}

    def watch(self, rank: int, pid: int) -> None:
        """A rank that cannot be watched, as on Linux before 5.3, is left out of the order."""
        if len(self._rank_of) < _MOST_RANKS:
            with contextlib.suppress(OSError):
                descriptor = _processes.open_pidfd(pid)
                self._rank_of[descriptor] = rank
                self._events.register(descriptor, select.EPOLLIN)

    def finish(self) -> list[int]:
        """Stop watching, and return the ranks that have ended, the earliest first."""
        with self._events:
            ranks = [self._rank_of[descriptor] for descriptor, _ in self._events.poll(0)]
        for descriptor in self._rank_of:
            os.close(descriptor)
        return ranks
