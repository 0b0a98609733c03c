"""Which claims break the site's limits, whichever site file their owners have read."""

from collections.abc import Iterator

from gpuselect._config import limits_of
from gpuselect._records import ClaimRecord, Moment
from gpuselect._scheduling.availability import Availability
from gpuselect._scheduling.limits import counts_towards_limits, gpus_held
from gpuselect._scheduling.snapshot import Snapshot
from gpuselect._settings import Limits
from gpuselect._units import format_duration

# A record's times are rounded, and are not all read in one instant.
_SLACK = 1.0


def limits_for(claim: ClaimRecord, snapshot: Snapshot) -> Limits:
    """No limits for a claim that makes way for others, or whose owner is not known."""
    is_free = claim.is_member or not counts_towards_limits(claim)
    return (
        Limits() if is_free or claim.uid is None else limits_of(claim.uid, snapshot.settings.rules)
    )


def seconds_overdue(claim: ClaimRecord, limits: Limits, now: Moment) -> float:
    """By its own time limit or by the site's. Zero if it is within both."""
    late = [0.0, -now.seconds_until(claim.ends_by) if claim.ends_by else 0.0]
    # Only its supervisor knows for how long a preemptible job has been unable to give way.
    if limits.time and not (claim.preemptible or claim.is_reservation):
        late.append(claim.running_time(claim.clock(now)) - limits.time)
    return max(late)


def broken_limits(claim: ClaimRecord, limits: Limits, machine: Availability) -> Iterator[str]:
    """Each one in words."""
    now, length = machine.snapshot.now, claim.running_time(claim.clock(machine.snapshot.now))
    is_outermost = claim in machine.rivals or claim.seat is not None
    if limits.gpus_per_user and claim.uid is not None and is_outermost:
        held = round(gpus_held(machine)[claim.uid], 6)
        if held > limits.gpus_per_user:
            yield f"its user holds {held:g} GPUs, but gpus_per_user is {limits.gpus_per_user:g}"
    left = now.seconds_until(claim.ends_by) if claim.ends_by else 0.0
    if claim.is_reservation:
        times = {"reservation": left, "reservation_total": length + left}
    else:
        times = {} if claim.preemptible else {"time": length + left}
    for key, seconds in times.items():
        most = getattr(limits, key)
        if most is not None and seconds > most + _SLACK * bool(claim.ends_by):
            yield f"it lasts {format_duration(seconds)}, but {key} is {format_duration(most)}"
