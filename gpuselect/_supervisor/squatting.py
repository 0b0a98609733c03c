"""Releasing a shell's claim or a reservation that holds no GPU memory while somebody waits."""

import contextlib
import math
import time
from collections.abc import Sequence

from gpuselect._claims.planning import read_contents, read_plan, read_waiters
from gpuselect._claims.release import release
from gpuselect._claims.wording import name_holder
from gpuselect._devices.backend import Backend
from gpuselect._errors import GpuSelectError
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._scheduling.load import may_hold_memory
from gpuselect._scheduling.plan import Plan, Wait
from gpuselect._settings import Settings
from gpuselect._store.folder import Folder, FolderLockedError
from gpuselect._store.scan import Contents, scan
from gpuselect._supervisor.telling import released_message
from gpuselect._units import format_duration

_SECONDS_BETWEEN_CHECKS = 1.0
_LOCK_PATIENCE = 1.0


def seconds_to_next_check(empty_since: float | None, settings: Settings) -> float:
    idle = settings.limits.idle
    if idle is None or empty_since is None:
        return max(idle or math.inf, _SECONDS_BETWEEN_CHECKS)
    left = empty_since + idle - time.monotonic()
    return left if left > 0 else _SECONDS_BETWEEN_CHECKS


def release_if_in_the_way(
    claim: ClaimRecord,
    empty_since: float | None,
    folder: Folder,
    backend: Backend,
    settings: Settings,
) -> str | None:
    """Returns what to tell its owner, if it was released."""
    idle = settings.limits.idle
    if idle is None or empty_since is None or time.monotonic() - empty_since < idle:
        return None
    with contextlib.suppress(GpuSelectError, FolderLockedError, OSError):
        waiters = read_waiters(folder, scan(folder))
        if all(set(claim.gpus).isdisjoint(each.requires.gpus) for each in waiters):
            return None
        machine = backend.read()
        # Under the lock, two idle claims do not both make way for one waiter.
        with folder.lock(_LOCK_PATIENCE):
            contents = read_contents(folder, machine)
            plan = read_plan(machine, settings, folder, contents)
            if _is_unused(claim, contents, plan) and (waiter := _kept_waiting(claim, plan)):
                release(folder, contents, claim, "idle")
                return released_message(
                    claim,
                    f"released for {name_holder(waiter)}, because it was idle for "
                    f"{format_duration(idle)} (idle in {settings.file})",
                )
    return None


def _is_unused(claim: ClaimRecord, contents: Contents, plan: Plan) -> bool:
    snapshot = plan.snapshot
    requests: Sequence[ClaimRecord | Waiter]
    requests = [*contents.claims, *contents.paused, *snapshot.waiters]
    gpus = [gpu for gpu in snapshot.machine.gpus if gpu.uuid in claim.gpus]
    return (
        any(each.id == claim.id for each in contents.claims)
        and not any(claim.id in each.outer for each in requests)
        and not (
            snapshot.machine.backend.is_real
            and any(may_hold_memory(claim, gpu, snapshot.owners) for gpu in gpus)
        )
    )


def _kept_waiting(claim: ClaimRecord, plan: Plan) -> Waiter | None:
    """A waiter in whose way the claim stands, or a reservation around it."""
    reservations = (each for each in plan.snapshot.claims if each.is_reservation)
    ids = {claim.id, *(each.id for each in reservations if each.id in claim.outer)}
    for waiter in plan.snapshot.waiters:
        verdict = plan.verdicts[waiter.id]
        # A preemptible request takes only GPUs that nobody else wants.
        if isinstance(verdict, Wait) and not (waiter.is_stopped or waiter.terms.preemptible):
            obstacles = (verdict.obstacles.get(uuid) for uuid in claim.gpus)
            if any(holder.id in ids for each in obstacles if each for holder in each.holders):
                return waiter
    return None
