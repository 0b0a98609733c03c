"""Which GPUs a request may not take, because they are or will be out of service."""

from collections.abc import Iterator

from gpuselect._records import ClaimRecord, Drain, Terms
from gpuselect._scheduling.snapshot import Snapshot


def drains_of(snapshot: Snapshot) -> Iterator[tuple[str, Drain]]:
    """Each GPU's UUID with each of its drains, those that end last at the end."""
    found = [(each.holder, each.gpus) for each in snapshot.drains if isinstance(each.holder, Drain)]
    for drain, uuids in sorted(found, key=lambda each: each[0].expires.wall):
        yield from ((uuid, drain) for uuid in uuids)


def drains_within(snapshot: Snapshot, seconds: float) -> dict[str, Drain]:
    """By UUID, the drains that have begun or will begin in that time."""
    now = snapshot.now
    return {
        uuid: drain
        for uuid, drain in drains_of(snapshot)
        if now.seconds_until(drain.starts) <= seconds and now.seconds_until(drain.expires) > 0
    }


def drains_in_the_way(
    snapshot: Snapshot, terms: Terms, outer: ClaimRecord | None, delay: float = 0.0
) -> dict[str, Drain]:
    """By UUID, the drains that a request would run into if it started after `delay` seconds."""
    # What a running job claims inside its own claim is part of that job.
    if outer and not outer.is_reservation:
        return {}
    length = terms.reserves or terms.time or 0.0
    return drains_within(snapshot, delay + length)
