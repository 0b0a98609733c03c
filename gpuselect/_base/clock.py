"""The present moment, as records store it."""

import time

from gpuselect._base import proc
from gpuselect._base.records import ClaimRecord, Moment


def now() -> Moment:
    return Moment(proc.boot_id(), time.clock_gettime(time.CLOCK_BOOTTIME), time.time())


def seconds_until(moment: Moment) -> float:
    return now().seconds_until(moment)


def time_of(claim: ClaimRecord) -> float:
    """The present, by which a claim's pauses, limit and end are timed."""
    return claim.clock(now())
