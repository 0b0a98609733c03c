"""Counts of the memory that a program says it has allocated, with limits."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuselect._base.errors import MemoryLimitError, UsageError
from gpuselect._base.messages import printable
from gpuselect._base.units import format_size, parse_bytes
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._memory.readings import default_gpu

LIMITS_VARIABLE = "GPUSELECT_LEDGER_LIMITS"
LARGEST_BUFFER_VARIABLE = "GPUSELECT_LEDGER_LARGEST_BUFFER"
HOST, DEVICE = "host", "device"
UNTAGGED = "untagged"

# The garbage collector may free a pool's buffer in any thread, even one that holds a lock. With a
# lock for each ledger, two threads could then deadlock. So all share one reentrant lock.
BOOKS_LOCK = threading.RLock()

# A GPU, its index, "host" or "device". None is the caller's current GPU.
Where = Gpu | int | str | None


@dataclass
class _Count:
    used: int = 0
    peak: int = 0

    def change(self, size: int) -> None:
        self.used += size
        self.peak = max(self.peak, self.used)


@dataclass
class _Account(_Count):
    limit: int | None = None
    tags: dict[str, _Count] = field(default_factory=dict)


class MemoryLedger:
    """Thread-safe counts by GPU, by group and by tag. It allocates nothing itself.

    `where` is a GPU, its index, "host", or None for the caller's current GPU. The group "device"
    is the sum over all GPUs. A limit of None, zero or less is no limit.
    """

    def __init__(
        self,
        # With `Where` as the key type, type checkers would refuse a dict[int, str].
        limits: Mapping[Any, int | str | None] | None = None,
        *,
        largest_buffer: int | str | None = None,
    ) -> None:
        if not isinstance(limits, Mapping | None):
            raise UsageError(f"{limits!r} is not a table of limits", "write it like {0: '1GiB'}")
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._largest_buffer: int | None = None
        self._read_environment()
        for where, size in (limits or {}).items():
            self.set_limit(where, size)
        if largest_buffer is not None:
            self.largest_buffer = largest_buffer

    def add(self, where: Where, size: int | str, tag: str = UNTAGGED) -> None:
        """Count an allocation. Past a limit, this raises MemoryLimitError and counts nothing."""
        places, amount = _booked_places(where), _parse_amount(size)
        with BOOKS_LOCK:
            if refusal := self._refusal(places, amount):
                raise MemoryLimitError(refusal)
            self._book(places, amount, tag)

    def remove(self, where: Where, size: int | str, tag: str = UNTAGGED) -> None:
        places, amount = _booked_places(where), _parse_amount(size)
        with BOOKS_LOCK:
            booked = self._count(places[0], tag).used
            if amount > booked:
                raise UsageError(
                    f"cannot remove {amount} bytes from {_title(places[0])}, where the tag "
                    f"{tag!r} has {booked}",
                    "remove with the same place, size and tag as were added",
                )
            self._book(places, -amount, tag)

    def fits(self, where: Where, size: int | str) -> bool:
        """Whether `add` would succeed now.

        Another thread may add first, so threaded code should call `add` and catch its error.
        """
        places, amount = _booked_places(where), _parse_amount(size)
        with BOOKS_LOCK:
            return self._refusal(places, amount) is None

    def used(self, where: Where = None, tag: str | None = None) -> int:
        place = _place(where)
        with BOOKS_LOCK:
            return self._count(place, tag).used

    def peak(self, where: Where = None, tag: str | None = None) -> int:
        place = _place(where)
        with BOOKS_LOCK:
            return self._count(place, tag).peak

    def limit(self, where: Where = None) -> int | None:
        place = _place(where)
        with BOOKS_LOCK:
            return self._accounts[place].limit

    def set_limit(self, where: Where, size: int | str | None) -> None:
        """If more than the new limit is in use already, it stays, but every `add` is refused."""
        place, limit = _place(where), _parse_limit(size)
        with BOOKS_LOCK:
            self._accounts[place].limit = limit

    @property
    def largest_buffer(self) -> int | None:
        """The largest size that a single `add` accepts."""
        return self._largest_buffer

    @largest_buffer.setter
    def largest_buffer(self, size: int | str | None) -> None:
        self._largest_buffer = _parse_limit(size)

    def report(self) -> str:
        """The use, peak and limit of the host and each GPU as text, broken down by tag."""
        lines = []
        with BOOKS_LOCK:
            for place in sorted(self._accounts, key=_report_order):
                account = self._accounts[place]
                if account.peak or account.limit:
                    lines += _report_lines(place, account)
        return "\n".join(lines) or "nothing is booked"

    def _read_environment(self) -> None:
        variable = LIMITS_VARIABLE
        try:
            for entry in filter(str.strip, os.environ.get(variable, "").split(",")):
                where, equals, size = entry.partition("=")
                if not equals:
                    raise UsageError(f"{entry!r} is not a limit", "write it like 0=1GiB,host=8GiB")
                self.set_limit(where, size)
            variable = LARGEST_BUFFER_VARIABLE
            self.largest_buffer = os.environ.get(variable) or None
        except UsageError as error:
            raise UsageError(f"in {variable}, {error.cause}", error.remedy) from None

    def _count(self, place: str, tag: str | None) -> _Count:
        account = self._accounts[place]
        return account if tag is None else account.tags.get(tag, _Count())

    def _refusal(self, places: tuple[str, ...], amount: int) -> str | None:
        if self._largest_buffer and amount > self._largest_buffer:
            return (
                f"{format_size(amount)} is more than the largest buffer allowed, "
                f"{format_size(self._largest_buffer)}; split it, or raise largest_buffer"
            )
        for place in places:
            account = self._accounts[place]
            if amount and account.limit and account.used + amount > account.limit:
                return (
                    f"{format_size(amount)} does not fit on {_title(place)}, with "
                    f"{format_size(account.used)} in use and a limit of "
                    f"{format_size(account.limit)}; free memory, or raise the limit"
                )
        return None

    def _book(self, places: tuple[str, ...], amount: int, tag: str) -> None:
        for place in places:
            account = self._accounts[place]
            account.tags.setdefault(tag, _Count()).change(amount)
            account.change(amount)


def _place(where: Where) -> str:
    if where is None:
        where = default_gpu()
    if isinstance(where, Gpu):
        return short_name(where)
    text = str(where).strip().lower()
    if not re.fullmatch(rf"{HOST}|{DEVICE}|(0|[1-9][0-9]{{0,4}})(:[0-9]{{1,2}})?", text):
        raise UsageError(f"{where!r} is not a place", "give a GPU, its index, 'host' or 'device'")
    return text


def _booked_places(where: Where) -> tuple[str, ...]:
    """The accounts that an allocation counts in: the host's, or its GPU's and that of all GPUs."""
    place = _place(where)
    if place == DEVICE:
        raise UsageError("'device' is the sum over all GPUs", "give one GPU, its index, or 'host'")
    return (HOST,) if place == HOST else (place, DEVICE)


def _parse_amount(size: int | str) -> int:
    amount = parse_bytes(size)
    if amount < 0:
        raise UsageError(f"the size {size!r} is negative", "give zero or more")
    return amount


def _parse_limit(size: int | str | None) -> int | None:
    limit = 0 if size is None else parse_bytes(size)
    return limit if limit > 0 else None


def _title(place: str) -> str:
    return {HOST: "the host", DEVICE: "all GPUs"}.get(place, f"GPU {place}")


def _report_order(place: str) -> tuple[str, list[int]]:
    return (place, []) if place in (HOST, DEVICE) else ("", [int(n) for n in place.split(":")])


def _report_lines(place: str, account: _Account) -> list[str]:
    limit = f"limit {format_size(account.limit)}" if account.limit else "no limit"
    name = place if place in (HOST, DEVICE) else _title(place)
    lines = [f"{name}: {format_size(account.used)} used, peak {format_size(account.peak)}, {limit}"]
    tags = [(printable(str(tag)), count) for tag, count in account.tags.items()]
    width = max((len(tag) for tag, _ in tags), default=0)
    for tag, count in sorted(tags, key=lambda item: -item[1].used):
        share = count.used / account.used if account.used else 0
        lines.append(
            f"  {tag:<{width}} {format_size(count.used):>10} {share:>6.1%}"
            f"  peak {format_size(count.peak)}"
        )
    return lines
