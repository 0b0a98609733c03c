"""How many GPUs each user holds, and the site's limit on that."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gpuselect._records import ClaimRecord, Requirements, Waiter
from gpuselect._scheduling.availability import Availability, fraction_of


def is_over_limit(
    waiter: Waiter, availability: Availability, beside: Iterable[ClaimRecord] | None = None
) -> bool:
    """Whether its user has to hold less first. With `beside`, only those claims count."""
    most = most_gpus(waiter, availability)
    if most == math.inf:
        return False
    claims = availability.rivals if beside is None else beside
    held = gpus_held(availability, map(availability.requester(waiter).view_of, claims))[waiter.uid]
    # A request that is over the limit by itself was refused, unless the limit came later.
    return held > 0 and round(held + gpus_wanted(waiter, availability), 6) > most


def fit_together(first: Waiter, second: Waiter, availability: Availability) -> bool:
    """Whether the limit would still let `first` start once `second` has."""
    most = most_gpus(first, availability)
    if most == math.inf or first.uid != second.uid:
        return True
    wanted = gpus_wanted(first, availability) + gpus_wanted(second, availability)
    return round(gpus_held(availability)[first.uid] + wanted, 6) <= most


def sure_to_stay_within(waiting: Sequence[Waiter], availability: Availability) -> set[str]:
    """The IDs of the waiters that their users' other requests cannot put over the limit."""
    held, sure = gpus_held(availability), set()
    if all(availability.snapshot.limits_of(each.uid).gpus_per_user is None for each in waiting):
        return {waiter.id for waiter in waiting}
    limited = [waiter for waiter in waiting if waiter.terms.is_limited]
    for waiter in limited:
        held[waiter.uid] += gpus_wanted(waiter, availability)
    # Any other request of the user may start first, except a later one that needs just the same.
    behind: dict[tuple[int, Requirements], float] = defaultdict(float)
    for waiter in reversed(limited):
        kind = (waiter.uid, waiter.requires)
        if round(held[waiter.uid] - behind[kind], 6) <= most_gpus(waiter, availability):
            sure.add(waiter.id)
        behind[kind] += gpus_wanted(waiter, availability)
    return sure


def most_gpus(waiter: Waiter, availability: Availability) -> float:
    """The limit that applies to this waiter. Inner claims add nothing to what their user holds."""
    limit = availability.snapshot.limits_of(waiter.uid).gpus_per_user
    if limit is None or availability.outer:
        return math.inf
    # Once one of a user's preemptible jobs cannot give way, the next one probably cannot either.
    own = (each for each in availability.rivals if each.uid == waiter.uid and each.preemptible)
    is_doubtful = not waiter.terms.resumes and any(map(_cannot_be_paused, own))
    return limit if waiter.terms.is_limited or is_doubtful else math.inf


def gpus_held(
    availability: Availability, claims: Iterable[ClaimRecord] | None = None
) -> dict[int, float]:
    """By user ID. A share counts as its fraction of a GPU, and a preemptible claim not at all."""
    held: dict[int, float] = defaultdict(float)
    for claim in availability.rivals if claims is None else claims:
        if claim.uid is not None and counts_towards_limits(claim):
            gpus = (availability.gpus.get(uuid) for uuid in claim.gpus)
            fractions = (fraction_of(gpu, claim.budget(gpu.uuid)) if gpu else 1 for gpu in gpus)
            held[claim.uid] += sum(fractions)
    return held


def gpus_wanted(waiter: Waiter, availability: Availability) -> float:
    requires, gpus = waiter.requires, availability.gpus
    if requires.memory is None:
        return requires.gpu_count
    fractions = (fraction_of(gpus[uuid], requires.memory) for uuid in requires.gpus if uuid in gpus)
    return requires.gpu_count * max(fractions, default=1.0)


def counts_towards_limits(claim: ClaimRecord) -> bool:
    return not claim.preemptible or _cannot_be_paused(claim)


def _cannot_be_paused(claim: ClaimRecord) -> bool:
    return claim.pause is not None and not claim.pause.preemptible
