"""Holders, obstacles and waits, in words."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence

from gpuselect._base import clock, proc
from gpuselect._base.errors import GpuBusyError, Problem
from gpuselect._base.messages import plural
from gpuselect._base.records import ClaimRecord, Drain, Process, Waiter
from gpuselect._base.units import format_duration
from gpuselect._devices.gpu import Gpu, name_gpus, summarize
from gpuselect._scheduling.availability import Obstacle
from gpuselect._scheduling.forecast import circle_of_waits, start_time
from gpuselect._scheduling.plan import Follow, Plan, Wait
from gpuselect._scheduling.queue import LONGEST_LOAN, claims_held_by, is_short
from gpuselect._store.folder import Folder

_MOST_HOLDERS = 2
_LONGEST_LABEL = 40
# Every waiter works out its own estimate at each look, which in a long queue would fill a core.
_LAST_PLACE_ESTIMATED = 100
LOAN = f"{LONGEST_LOAN / 3600:g}h"


def name_holder(request: ClaimRecord | Waiter) -> str:
    if request.uid is None:
        return "a job whose record is missing"
    details = []
    if isinstance(request, ClaimRecord) and request.is_reservation:
        details.append(f"reservation {request.id}")
    elif request.process and proc.is_running(request.process):
        details.append(f"pid {request.process.pid}")
    else:
        # Its first process has ended, or its PID is one of another container.
        details.append(f"ID {request.id}")
    if request.label:
        details.append(request.label[:_LONGEST_LABEL])
    return f"{proc.user_name(request.uid)} ({', '.join(details)})"


def name_holders(requests: Sequence[ClaimRecord | Waiter]) -> str:
    names = [name_holder(each) for each in requests[:_MOST_HOLDERS]]
    if len(requests) > _MOST_HOLDERS:
        names.append(f"{len(requests) - _MOST_HOLDERS} more")
    return " and ".join(names)


def describe_drain(drain: Drain) -> str:
    """Such as "from 18:00 until Mon 04 Jan 09:00 (new fans)"."""
    start = f"from {clock_time(drain.starts.wall)} " * (clock.seconds_until(drain.starts) > 0)
    end = "further notice" if drain.is_open_ended else clock_time(drain.expires.wall)
    return f"{start}until {end}" + (f" ({drain.reason})" if drain.reason else "")


def explain(obstacle: Obstacle) -> str:
    if drain := obstacle.drain:
        is_to_come = clock.seconds_until(drain.starts) > 0
        advice = ", so only a request with a time that ends before then can start" * is_to_come
        return f"{obstacle.reason} {describe_drain(drain)}{advice}"
    return f"{obstacle.reason} {name_holders(obstacle.holders)}".strip()


def busy_reasons(plan: Plan, waiter: Waiter) -> dict[Gpu, str]:
    """Why the waiter cannot have each of its busy GPUs now."""
    verdict, gpus = plan.verdicts[waiter.id], plan.snapshot.gpus()
    if isinstance(verdict, Follow):
        return {}
    if isinstance(verdict, Wait) and verdict.is_over_limit:
        return {gpus[each]: _limit(plan, waiter) for each in waiter.requires.gpus if each in gpus}
    return {gpus[uuid]: explain(each) for uuid, each in verdict.obstacles.items() if uuid in gpus}


def why_waiting(plan: Plan, waiter: Waiter) -> str:
    verdict = plan.verdicts[waiter.id]
    if not waiter.requires.gpus:
        return "it cannot be met until a GPU is back in service, or the site file changes"
    if isinstance(verdict, Follow):
        if verdict.leader:
            return why_waiting(plan, verdict.leader)
        return "this rank's GPU is held by another of its workers"
    if isinstance(verdict, Wait) and verdict.is_over_limit:
        return _limit(plan, waiter)
    if isinstance(verdict, Wait) and verdict.pauses:
        return f"the preemptible work of {name_holders(verdict.pauses)} has to be paused first"
    return summarize(busy_reasons(plan, waiter).items())


def blocking_drains(plan: Plan, waiter: Waiter) -> str | None:
    """None unless they leave it too few GPUs."""
    drains, gpus = plan.queue_of(waiter)[0].drains(waiter), plan.snapshot.gpus()
    here = (uuid for uuid in waiter.requires.gpus if uuid in gpus)
    met = {gpus[uuid]: drains[uuid] for uuid in here if uuid in drains}
    if not met or len(waiter.requires.gpus) - len(met) >= waiter.requires.gpu_count:
        return None
    return summarize((gpu, explain(Obstacle("drained", drain=each))) for gpu, each in met.items())


def _limit(plan: Plan, waiter: Waiter) -> str:
    settings = plan.snapshot.settings
    most = plan.snapshot.limits_of(waiter.uid).gpus_per_user
    return f"its user would be over the limit gpus_per_user = {most:g} in {settings.file}"


def waiting_message(plan: Plan, waiter: Waiter, place: int, fault: str | None) -> str | None:
    """None for a rank whose launch has another rank that says it."""
    verdict = plan.verdicts[waiter.id]
    if isinstance(verdict, Follow) and verdict.leader:
        return None
    details = f"ID {waiter.id}"
    if place <= _LAST_PLACE_ESTIMATED and (starts_by := start_time(plan, waiter)):
        details += f", starts by {clock_time(starts_by)}"
    count = plural(waiter.requires.gpu_count, "GPU")
    why = f"it cannot be met for now ({fault})" if fault else why_waiting(plan, waiter)
    return f"waiting for {count}, place {place} in the queue ({details}): {why}"


def clock_time(moment: float, date: str = "%a %d %b") -> str:
    """The next whole minute, with the date in this form unless it is today."""
    local = time.localtime(math.ceil(moment / 60) * 60)
    return time.strftime("%H:%M" if local[:3] == time.localtime()[:3] else f"{date} %H:%M", local)


def remarks(plan: Plan, waiter: Waiter, hidden_by_mask: Sequence[Gpu], mask: str) -> list[str]:
    """What the user can do something about, beside the plain reason for the wait."""
    found = []
    claimed = {uuid for claim in plan.snapshot.claims for uuid in claim.gpus}
    if unclaimed := [gpu for gpu in hidden_by_mask if gpu.uuid not in claimed]:
        found.append(
            f"nobody has claimed GPU {name_gpus(unclaimed)}, but {mask} hides that from this "
            "request; unset it if it is not meant to"
        )
    verdict, gpus = plan.verdicts[waiter.id], plan.snapshot.gpus()
    obstacles = verdict.obstacles if isinstance(verdict, Wait) else {}
    if shared := {gpus[uuid]: each for uuid, each in obstacles.items() if each.can_be_shared}:
        has_leftovers = all(each.holders for each in shared.values())
        how = "--memory (in Python, memory)"
        if not has_leftovers:
            how = "--min-free or --memory (in Python, min_free or memory)"
        found.append(f"to share GPU {name_gpus(shared)} instead, say what you need with {how}")
    found += _remarks_on_loans(plan, waiter)
    for claim in plan.snapshot.claims:
        if (trouble := pause_trouble(claim)) and set(claim.gpus) & set(waiter.requires.gpus):
            found.append(
                f"claim {claim.id} of {name_holder(claim)}: {trouble.cause}; "
                f"its owner should run `{trouble.remedy}`"
            )
    holds_gpus = claims_held_by(waiter, plan.queue_of(waiter)[0])
    circle = circle_of_waits(plan) if holds_gpus else []
    if any(each.id == waiter.id for each in circle):
        others = name_holders([each for each in circle if each.id != waiter.id])
        found.append(
            (
                f"this is a circle of waits: this process and {others} each hold GPUs and wait "
                "for more"
                if others
                else "this is a circle of waits: the request needs GPUs that its own process holds"
            )
            + "; release what is held, and claim all the GPUs in one request"
        )
    return found


def _remarks_on_loans(plan: Plan, waiter: Waiter) -> Iterator[str]:
    verdict = plan.verdicts[waiter.id]
    if not isinstance(verdict, Wait):
        return
    blocked = {uuid for claim in verdict.open_ended for uuid in claim.gpus}
    if blocked and not blocked.issuperset(verdict.held_back):
        yield (
            f"no end is known for the work of {name_holders(verdict.open_ended)}, so meanwhile "
            f"preemptible jobs and jobs of up to {LOAN} may use the other GPUs"
        )
    lent = sum(each.can_be_borrowed for each in verdict.obstacles.values())
    if (
        lent
        and not is_short(waiter)
        and lent + len(verdict.candidates) >= waiter.requires.gpu_count
    ):
        yield f"a command with --time {LOAN} or less could start now"


def coming_drain(drain: Drain, gpus: Iterable[Gpu]) -> str:
    return (
        f"GPU {name_gpus(gpus)} will be drained {describe_drain(drain)}; this job has no time "
        "limit and is not ended then, but it should be finished or saved by that time"
    )


def without_mps(obstacle: str) -> str:
    return f"going on without a private MPS server, because {obstacle}"


def cannot_be_paused(obstacle: str) -> str:
    return f"this job runs as an ordinary claim, because it cannot be paused: {obstacle}"


def timeout_error(timeout: float | None, reasons: Iterable[str]) -> GpuBusyError:
    waited = f"still busy after {format_duration(timeout)}" if timeout else "busy"
    return GpuBusyError(
        f"{waited} ({'; '.join(reasons)})", "allow a longer timeout, or ask for less"
    )


def lost_record_warning(path: str) -> Problem:
    return Problem(
        f"the record {path} is damaged, and is ignored",
        "if it was a reservation, its GPUs are no longer reserved, and its owner should reserve "
        "them again",
    )


def lock_holder(folder: Folder) -> tuple[str, str, bool]:
    """Who has the folder's lock, what to do about that, and whether that process is stopped."""
    holder = folder.lock_holder()
    if holder is None:
        return "another process", "find it with `lslocks`, and end it", False
    is_stopped = proc.is_stopped(holder)
    user = proc.user_name(proc.owner(holder.pid) or 0)
    who = f"{'the stopped ' if is_stopped else ''}process {holder.pid} of {user}"
    return who, f"have it resumed with `kill -CONT {holder.pid}`, or ended", is_stopped


# Naming a job that will not go on without its owner's help, for `status`, `doctor` and waiters.


def pause_trouble(claim: ClaimRecord) -> Problem | None:
    """Its remedy is the command that mends it."""
    note, resume = claim.pause, f"gpuselect resume {claim.id}"
    if note is None:
        return None
    if note.step == "failed":
        return Problem("its restore failed, and it cannot go on", f"gpuselect cancel {claim.id}")
    if note.step in ("pausing", "resuming") and _has_died(note.worker):
        return Problem(f"{note.step} it was interrupted", resume)
    for process in (note.worker if note.step != "paused" else None, note.keeper):
        if process and proc.is_stopped(process):
            text = f"the process that pauses and resumes it (pid {process.pid}) is stopped"
            return Problem(text, f"kill -CONT {process.pid}")
    if note.step and note.resumed_by == "keeper" and _has_died(note.keeper):
        return Problem("it is paused, and the process that would resume it has died", resume)
    if note.step is None and _has_died(note.keeper):
        return Problem("it is no longer preemptible, because its supervisor has died", resume)
    return None


def _has_died(process: Process | None) -> bool:
    return process is not None and proc.is_running(process) is False
