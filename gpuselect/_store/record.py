"""What the folder stores about a claim or a waiter. docs/design.md gives the format."""

import json
import os
import time
from typing import Any, NamedTuple, TypeVar, cast

from gpuselect import _processes
from gpuselect._processes import Process
from gpuselect._scheduling.rank_map import Seat
from gpuselect._units import Percent, Size

FORMAT = 1
_T = TypeVar("_T")


class Expiry(NamedTuple):
    """A moment that a change of the clock does not move."""

    boot: str
    uptime: float
    wall: float

    @staticmethod
    def after(seconds: float) -> "Expiry":
        uptime = time.clock_gettime(time.CLOCK_BOOTTIME)
        return Expiry(_processes.boot_id(), uptime + seconds, time.time() + seconds)

    def remaining(self) -> float:
        if self.boot == _processes.boot_id():
            return self.uptime - time.clock_gettime(time.CLOCK_BOOTTIME)
        return self.wall - time.time()


class Need(NamedTuple):
    """A request as others must know it, to tell which GPUs a waiter could use."""

    gpu_count: int
    gpus: tuple[str, ...]
    memory: Size | None = None
    min_free: Size | None = None
    threshold: Size | None = None
    idle: bool = False


class Record(NamedTuple):
    id: str
    # The owner of the file, as the kernel reports it; never read from the file.
    uid: int | None
    # python, run, hook, reservation, pool, gang, waiter, or unknown. A "member" shares its
    # outer claim, instead of competing inside it.
    kind: str
    gpus: tuple[str, ...]
    # One for each GPU; None for an exclusive claim.
    budgets: tuple[int, ...] | None = None
    process: Process | None = None
    # None for the main thread.
    thread: int | None = None
    # The claims that this one lies inside, nearest first.
    outer: tuple[str, ...] = ()
    label: str | None = None
    requested: float | None = None
    started: float | None = None
    expires: Expiry | None = None
    # The launch and the local rank of the process that asked, if it is a rank.
    launch: str | None = None
    local_rank: int | None = None
    # What the ranks of one gang know it by.
    gang: str | None = None
    seats: tuple[Seat, ...] = ()
    # The seats that have been taken, whether or not their ranks still run.
    seated: frozenset[int] = frozenset()
    # The seat of its gang that a rank sits in.
    seat: int | None = None
    need: Need | None = None
    ticket: int | None = None

    def budget(self, uuid: str) -> int | None:
        return None if self.budgets is None else self.budgets[self.gpus.index(uuid)]

    def largest_budget(self) -> int | None:
        return max(self.budgets) if self.budgets else None

    def with_gpus(self, uuids: tuple[str, ...]) -> "Record":
        """Some of its GPUs, or the same in another order, each with its budget."""
        budgets = self.budgets and tuple(self.budget(uuid) or 0 for uuid in uuids)
        return self._replace(gpus=uuids, budgets=budgets)


def new_id() -> str:
    return os.urandom(4).hex()


def encode(record: Record) -> bytes:
    """The first line of a record. A gang's later lines each name a seat that was taken."""
    fields = {key: value for key, value in record._asdict().items() if value not in (None, ())}
    for key in ("id", "uid", "seated", "ticket"):
        fields.pop(key, None)
    for key in ("process", "expires", "need"):
        if key in fields:
            fields[key] = {name: _plain(value) for name, value in fields[key]._asdict().items()}
    return json.dumps({"format": FORMAT, **fields}).encode() + b"\n"


def decode(content: bytes, claim_id: str, uid: int) -> Record | None:
    """None if the content is damaged. Anyone can write it, so every type is checked."""
    first, *seated = content.split(b"\n")
    try:
        fields = json.loads(first)
        known_to_all = _decode_lasting_fields(fields, claim_id, uid)
        if fields["format"] != FORMAT:
            return known_to_all
        record = known_to_all._replace(
            kind=typed(fields["kind"], str),
            budgets=tuple_of(fields["budgets"], int) if "budgets" in fields else None,
            thread=optional(fields.get("thread"), int),
            outer=tuple_of(fields.get("outer", []), str),
            requested=optional(fields.get("requested"), float),
            started=optional(fields.get("started"), float),
            launch=optional(fields.get("launch"), str),
            local_rank=optional(fields.get("local_rank"), int),
            gang=optional(fields.get("gang"), str),
            seats=tuple(
                Seat(tuple_of(gpus, str), typed(part, int), typed(parts, int))
                for gpus, part, parts in fields.get("seats", [])
            ),
            # The last piece is empty, or a line still being written.
            seated=frozenset(int(line) for line in seated[:-1] if line.isdigit()),
            seat=optional(fields.get("seat"), int),
            need=_decode_need(fields["need"]) if "need" in fields else None,
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return record if record.budgets is None or len(record.budgets) == len(record.gpus) else None


def _decode_lasting_fields(fields: dict[str, Any], claim_id: str, uid: int) -> Record:
    """The fields that every format keeps. Alone, they make an exclusive claim."""
    process, expires = fields.get("process"), fields.get("expires")
    return Record(
        claim_id,
        uid,
        "unknown",
        tuple_of(fields.get("gpus", []), str),
        label=optional(fields.get("label"), str),
        process=None if process is None else _decode_process(process),
        expires=None if expires is None else _decode_expiry(expires),
    )


def _decode_process(fields: dict[str, Any]) -> Process:
    pid, start = typed(fields["pid"], int), typed(fields["start"], int)
    return Process(pid, start, typed(fields["space"], str))


def _decode_expiry(fields: dict[str, Any]) -> Expiry:
    uptime, wall = typed(fields["uptime"], float), typed(fields["wall"], float)
    return Expiry(typed(fields["boot"], str), uptime, wall)


def _decode_need(fields: dict[str, Any]) -> Need:
    def size(key: str) -> Size | None:
        value = fields[key]
        if isinstance(value, dict):
            return Percent(typed(value["percent"], float))
        return optional(value, int)

    count, gpus = typed(fields["gpu_count"], int), tuple_of(fields["gpus"], str)
    return Need(
        count, gpus, size("memory"), size("min_free"), size("threshold"), bool(fields["idle"])
    )


def _plain(value: object) -> object:
    return {"percent": float(value.value)} if isinstance(value, Percent) else value


def typed(value: Any, kind: type[_T]) -> _T:
    accepted = (int, float) if kind is float else (kind,)
    if type(value) not in accepted or not (kind is str or 0 <= value < 2**62):
        raise TypeError(value)
    return cast(_T, value)


def optional(value: Any, kind: type[_T]) -> _T | None:
    return None if value is None else typed(value, kind)


def tuple_of(values: Any, kind: type[_T]) -> tuple[_T, ...]:
    if not isinstance(values, list):
        raise TypeError(values)
    return tuple(typed(value, kind) for value in values)
