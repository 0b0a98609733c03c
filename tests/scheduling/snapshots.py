"""Snapshots of a made-up machine, for driving the plan directly."""

from itertools import count

from gpuselect._base.records import (
    ClaimRecord,
    Command,
    Drain,
    Moment,
    Process,
    Requirements,
    Reservation,
    Terms,
    TimeLimit,
    Waiter,
)
from gpuselect._base.settings import Settings
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import Gpu
from gpuselect._scheduling.load import Snapshot
from tests.support import GIB

NOW = Moment("boot", 0.0, 1_000_000.0)
HOUR = 3600
ALICE, BOB, CAROL = 1, 2, 3
_numbers = count(100)


class Unlinked:
    def nvlinks(self, a, b):
        return 0

    def pcie_distance(self, a, b):
        return 0

    def cpus(self, gpu):
        return None


def idle_gpus(uuids):
    sizes = {"memory_total": 80 * GIB, "memory_free": 80 * GIB, "memory_reserved": 0}
    return [Gpu(index=n, uuid=uuid, name="", processes=(), **sizes) for n, uuid in enumerate(uuids)]


def snapshot(gpus, claims=(), waiters=(), **settings):
    """`gpus` may be a string, with one letter as the UUID of each idle GPU."""
    gpus = idle_gpus(gpus) if isinstance(gpus, str) else gpus
    machine = Machine(tuple(gpus), Unlinked(), None)
    return Snapshot(machine, list(claims), list(waiters), Settings(**settings), NOW)


def process():
    return Process(next(_numbers), 0, "")


def claim(uid, gpus, time=None, gib=None, holder=None, **fields):
    limit = None if time is None else TimeLimit(NOW.plus(time), True)
    return ClaimRecord(
        f"claim-{next(_numbers)}",
        uid,
        holder or Command(process()),
        tuple(gpus),
        gib and (gib * GIB,) * len(gpus),
        **{"started": NOW.wall - 1, "time_limit": limit} | fields,
    )


def reservation(uid, gpus, seconds, **fields):
    return claim(uid, gpus, holder=Reservation(NOW.plus(seconds)), **fields)


def drain(gpus, starts_in, seconds):
    return claim(0, gpus, holder=Drain(NOW.plus(starts_in + seconds), NOW.plus(starts_in)))


def waiter(name, uid, gpus, count=1, gib=None, of=None, **terms):
    """Each has a later ticket than the one made before. `of` is a claim whose process asks."""
    requires = Requirements(count, tuple(gpus), gib and gib * GIB)
    asker = of.process if of else process()
    return Waiter(name, uid, next(_numbers), asker, requires, terms=Terms(**terms), requested=1.0)
