"""How each policy values GPUs one by one. Lower is better throughout."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuselect._devices.gpu import Gpu
from gpuselect._errors import UsageError
from gpuselect._records import Policy
from gpuselect._units import MIB

# Amounts of free memory that differ by no more than this count as equal.
_MEMORY_TIE = 512 * MIB
# The score of a value that the driver does not give. It sorts last.
_UNKNOWN = 10**6


class Candidate(NamedTuple):
    """A GPU that could be claimed now."""

    gpu: Gpu
    # The memory that the request could use: what is free or already its own, less others' budgets.
    room: int | None = None
    others_compute: bool = False


class Merit(NamedTuple):
    # What the policy cares about most. A GPU of a worse tier loses, however well it is linked.
    tier: tuple[int, ...]
    # Breaks ties within a tier. For a set of GPUs, their links count for more than this.
    detail: tuple[int, ...]


def merits(candidates: Sequence[Candidate], policy: Policy) -> list[Merit]:
    memory_classes = _memory_classes(candidates, tightest_first=policy == "pack")
    key_places = _key_places(candidates, policy)
    result = []
    for (gpu, room, others_compute), key_place in zip(candidates, key_places, strict=True):
        memory = memory_classes.get(room, _UNKNOWN)
        capability = gpu.compute_capability
        newest = _UNKNOWN if capability is None else -(10 * capability.major + capability.minor)
        load = _UNKNOWN if gpu.utilization is None else gpu.utilization
        if policy == "capability":
            merit = Merit((newest, others_compute), (memory, load))
        elif policy == "pack":
            merit = Merit((memory,), (not others_compute, abs(newest), load))
        else:
            merit = Merit((key_place, others_compute), (memory, newest, load))
        result.append(merit._replace(tier=(gpu._has_had_errors, *merit.tier)))
    return result


def _memory_classes(candidates: Sequence[Candidate], tightest_first: bool) -> dict[int | None, int]:
    """Group the amounts of room into classes, best first. Nearly equal amounts share a class."""
    rooms = {candidate.room for candidate in candidates if candidate.room is not None}
    classes: dict[int | None, int] = {}
    leaders: list[int] = []
    for room in sorted(rooms, reverse=not tightest_first):
        if not leaders or abs(room - leaders[-1]) > _MEMORY_TIE:
            leaders.append(room)
        classes[room] = len(leaders)
    return classes


def _key_places(candidates: Sequence[Candidate], policy: Policy) -> list[int]:
    if isinstance(policy, str):
        return [0] * len(candidates)
    keys = [policy(candidate.gpu) for candidate in candidates]
    try:
        order = sorted(key for key in keys if key is not None)
    except TypeError as error:
        raise UsageError(
            f"the policy's keys cannot be sorted ({error})", "return numbers"
        ) from None
    return [_UNKNOWN if key is None else order.index(key) for key in keys]
