"""What a request does between two looks. One that starts at once never imports this."""

import contextlib
import errno
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from gpuselect._base import features, proc
from gpuselect._base.errors import DriverError, GpuBusyError, Problem
from gpuselect._base.features import preload
from gpuselect._base.interrupts import interruptible
from gpuselect._base.messages import plural, printable, say, write_stderr
from gpuselect._base.records import ClaimRecord, Pool, Waiter
from gpuselect._base.units import format_duration
from gpuselect._claims import wording
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.granting import LOCK_PATIENCE, clear_ended
from gpuselect._claims.matching import Match
from gpuselect._claims.place import Place, ticket_at
from gpuselect._claims.site import read_contents
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import Gpu, capacity, with_readings
from gpuselect._scheduling.forecast import what_to_watch
from gpuselect._scheduling.load import Snapshot, is_beyond_context, outer_claim
from gpuselect._scheduling.plan import Plan, Start, make_plan
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents

# A running process gives the folder's lock back soon, even on a machine with no idle core.
_LOCK_GRACE = 10.0
_LONGEST_LOCK_WAIT = 3.0
_LOCK_POLL = 0.05
_STANDBY_PAUSE = 0.5


class Waiting:
    """`deadline` is by time.monotonic(), and `timeout` is what the user gave for it."""

    def __init__(self, place: Place | None, deadline: float, timeout: float | None) -> None:
        self.place = place or Place()
        self.notice = Notice(self.place.on_wait)
        # The UUIDs of the GPUs whose readings are from an earlier look.
        self.reused: frozenset[str] = frozenset()
        # After a sleep, the waiter as it stood and how much to read. Otherwise, all is read.
        self.slept: tuple[Waiter, Literal["candidates", "none"]] | None = None
        self._deadline = deadline
        self._timeout = timeout
        self._began = time.monotonic()
        # Whether something has happened that the waiters at the front may not know of.
        self._has_news = True

    def read_again(self, earlier: Machine, claims: Sequence[ClaimRecord]) -> Machine:
        """Read only the GPUs that the waiter might get. Each takes 10 ms on real hardware."""
        slept, self.slept = self.slept, None
        wanted = {gpu.uuid for gpu in earlier.gpus} if slept is None else set()
        if slept and slept[1] == "candidates":
            unshared = (each for each in claims if not (each.budgets or each.sweep_budget))
            exclusive = (each for each in unshared if not (each.pause or slept[0].outer))
            wanted = set(slept[0].requires.gpus).difference(*(claim.gpus for claim in exclusive))
        self.reused = frozenset(gpu.uuid for gpu in earlier.gpus) - wanted
        if not (slept and wanted):
            return earlier
        with interruptible():
            return earlier.backend.read_some(earlier, wanted, self._time_left())

    def refuse_if_endless(self, plan: Plan, waiter: Waiter, claimant: Claimant) -> None:
        if not self.place.fault and (why := why_endless(plan.snapshot, waiter, claimant)):
            raise GpuBusyError(f"this request would wait for ever, because {why.cause}", why.remedy)

    def wait(
        self,
        folder: Folder,
        contents: Contents,
        match: Match,
        plan: Plan,
        before_queueing: Callable[[], None],
    ) -> None:
        place, waiter = self.place, match.waiter
        watch = what_to_watch(plan, waiter)
        if not self._has_news and self.reused and (watch.is_front or plan.starting()):
            return
        remarks = wording.remarks(plan, waiter, match.hidden_by_mask(), match.mask_name())
        self._give_up_if_late(lambda: [place.fault or wording.why_waiting(plan, waiter), *remarks])
        before_queueing()
        features.attaching.restart_supervisors(folder, watch.claims, match.machine.backend)
        if not place.is_queued(waiter) and not self._enqueue(folder, contents, match):
            return
        if waiter.id in plan.kept_idle_for:
            place.note_idle_gpus()
        place.planner.wake_others(folder, plan, waiter, self._has_news)
        if not self._has_news and place.planner.queue.check_oldest(folder):
            return
        place.drain = wording.blocking_drains(plan, waiter)
        if message := wording.waiting_message(plan, waiter, watch.place, place.fault):
            self.notice.show(message, remarks)
        was_woken = place.sleep(folder, watch, match.machine, self._deadline)
        self._has_news = was_woken or watch.is_front
        if self._time_left() <= 0 or place.fault or (watch.is_front and not was_woken):
            return
        # A routine look from far back in the queue leaves the driver alone.
        self.slept = (waiter, "candidates" if was_woken else "none")

    def _enqueue(self, folder: Folder, contents: Contents, match: Match) -> bool:
        """Returns whether the queue is otherwise still as it was planned."""
        preload()
        with folder.lock(LOCK_PATIENCE):
            latest = read_contents(folder, match.machine)
            clear_ended(folder, latest, self.reused)
            missed_a_waiter = self.place.planner.queue.remove_dead(folder)
            ticket = max(latest.next_ticket(), ticket_at(time.time()))
            self.place.enqueue(folder, match.waiter._replace(ticket=ticket))
        return latest.queue == contents.queue and not missed_a_waiter

    def for_lock(self, folder: Folder) -> None:
        who, remedy, is_stopped = wording.lock_holder(folder)
        late_by = -self._time_left()
        if late_by > 0 and (is_stopped or late_by > _LOCK_GRACE):
            raise GpuBusyError(f"{who} holds the lock on {folder.path}", remedy)
        if is_stopped or time.monotonic() - self._began > _LOCK_GRACE:
            self.notice.show(f"waiting for {who}, which holds the lock on {folder.path}")
        # If a crowd of ranks kept looking, they would take the cores from the lock's holder.
        next_look = min(time.monotonic() + _LONGEST_LOCK_WAIT, self._deadline)
        while not is_stopped and time.monotonic() < next_look and folder.is_locked():
            with interruptible():
                time.sleep(_LOCK_POLL)

    def for_driver(self, error: DriverError) -> None:
        """A driver that is being reloaded or upgraded costs nobody their place."""
        if not self.place.ticket or self._time_left() <= 0:
            raise error
        self.place.fault, self.slept = str(error), None
        self.notice.show(f"still waiting, because {error}")
        self.place.stand_by(min(_STANDBY_PAUSE, self._time_left()))

    def for_disk(self, error: OSError, folder: Folder) -> None:
        """Neither does a full disk."""
        if not self.place.ticket or error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise error
        why = f"the disk of {folder.path} is full, so no claim can be recorded"
        self._give_up_if_late(lambda: [why])
        self.notice.show(f"still waiting, because {why}; free some space on it")
        self.place.stand_by(min(_STANDBY_PAUSE, self._time_left()))

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()

    def _give_up_if_late(self, why: Callable[[], list[str]]) -> None:
        if self._time_left() <= 0:
            raise wording.timeout_error(self._timeout, why())


# The waiting message: one live line on a terminal, and a new line for each change in a log.

_CLEAR_LINE = "\r\x1b[K"


class Notice:
    def __init__(self, listener: Callable[[str], None] | None = None) -> None:
        self._listener = listener
        self._began = time.monotonic()
        self._last: str | None = None
        self._remarks: Sequence[str] = ()
        self._drawn = False

    def show(self, text: str, remarks: Sequence[str] = ()) -> None:
        if self._listener is None and (width := _terminal_width()):
            # The live line is cut to the terminal's width, so remarks get lines of their own.
            for remark in (each for each in remarks if each not in self._remarks):
                self.clear()
                say(remark)
            self._remarks = remarks
            line = f"gpuselect: [{format_duration(time.monotonic() - self._began)}] {text}"
            write_stderr(_CLEAR_LINE + printable(line)[: width - 1])
            self._drawn = True
            return
        text = "; ".join([text, *remarks])
        # Other jobs' memory changes all the time, and that alone does not deserve a new line.
        gist = re.sub(r"[\d.]+ [KMG]?i?B", "", text)
        if gist != self._last:
            self._last = gist
            (self._listener or say)(text)

    def clear(self) -> None:
        if self._drawn:
            self._drawn = False
            write_stderr(_CLEAR_LINE)


def _terminal_width() -> int | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        descriptor = sys.stderr.fileno()
        # A job in the background would draw over the shell's prompt.
        if os.environ.get("TERM") != "dumb" and os.tcgetpgrp(descriptor) == os.getpgrp():
            return os.get_terminal_size(descriptor).columns or 80
    return None


# Recognising a wait that only the waiter's own job could end, and never will.

# Where the kernel has a process sleep while it waits for a child, or for that child's output.
_WAITING_FOR_CHILD = ("do_wait", "pipe_read", "anon_pipe_read", "do_poll", "poll_schedule_timeout")


def why_endless(snapshot: Snapshot, waiter: Waiter, claimant: Claimant) -> Problem | None:
    """None unless the request could not start even after all else had ended."""
    if _is_blocked_by_idle_workers(snapshot, waiter):
        return Problem("the pool's idle workers keep the memory that it needs", "ask for less")
    pools = [each for each in snapshot.claims if each.id in claimant.lasting]
    team = [each for each in snapshot.claims if claimant.team and each.team == claimant.team]
    parents = set() if claimant.starts_process else _blocked_parents(snapshot, waiter, claimant)
    if not (pools or team or parents) or _could_start(snapshot, waiter, [*pools, *team], parents):
        return None
    if not _could_start(snapshot, waiter, (), ()):
        return None
    if team:
        return Problem(
            f"the GPUs are full with {plural(len(team), 'worker')} of this test run, which keep "
            "them until it ends",
            "start fewer workers, or give each a smaller memory",
        )
    if pools:
        return Problem(
            "it needs GPUs that a pool of this thread holds",
            "shut the pool down first, or claim all the GPUs with claim_gpus and make the pool "
            "inside that",
        )
    return Problem(
        f"process {min(parents)} keeps the GPU memory that it needs, and is waiting for it",
        "free that memory first, or ask for less with memory",
    )


def _is_blocked_by_idle_workers(snapshot: Snapshot, waiter: Waiter) -> bool:
    """For a test's claim inside a pool: whether it lacks room even when no other test runs."""
    pool = outer_claim(waiter, snapshot.claims)
    if pool is None or not isinstance(pool.holder, Pool):
        return False
    tests = {each.id for each in snapshot.claims if each.outer[:1] == (pool.id,)}
    tests -= {each.id for each in snapshot.claims if each.is_member}
    lasting = [each for each in snapshot.claims if tests.isdisjoint((each.id, *each.outer))]
    idle = [pid for pid, owner in snapshot.owners.items() if tests.isdisjoint(owner.claims)]
    return not _could_start(snapshot, waiter, lasting, idle)


def _blocked_parents(snapshot: Snapshot, waiter: Waiter, claimant: Claimant) -> set[int]:
    """Those above the claimant that hold GPU memory, and do nothing but wait for it to end."""
    listed = (each for gpu in snapshot.machine.gpus for each in gpu.processes or ())
    owners = (
        (each.pid, snapshot.owners.get(each.pid)) for each in listed if is_beyond_context(each)
    )
    # A claim of another of its threads will end by itself.
    holding = {
        pid
        for pid, owner in owners
        if owner and (owner.former or owner.claims) and owner.claims.issubset(waiter.outer)
    }
    above = (each.pid for each in proc.lineage(claimant.process.pid)) if holding else ()
    return holding & {*itertools.takewhile(_waits_for_only_child, list(above)[1:])}


def _waits_for_only_child(pid: int) -> bool:
    is_waiting = proc.read(pid, "wchan").startswith(_WAITING_FOR_CHILD)
    return is_waiting and len(proc.children(pid)) == 1


def _could_start(
    snapshot: Snapshot, waiter: Waiter, claims: Sequence[ClaimRecord], pids: Collection[int]
) -> bool:
    """Whether it could start beside only these claims and processes, and its outer claims."""

    def emptied(gpu: Gpu) -> Gpu:
        kept = tuple(each for each in gpu.processes or () if each.graphics or each.pid in pids)
        whole, used = capacity(gpu), sum(each.memory or 0 for each in kept if not each.graphics)
        free = None if whole is None or gpu.memory_free is None else whole - used
        return with_readings(gpu, processes=kept, memory_free=free, utilization=0)

    alone = snapshot._replace(
        machine=snapshot.machine._replace(gpus=tuple(map(emptied, snapshot.machine.gpus))),
        claims=[each for each in snapshot.claims if each in claims or each.id in waiter.outer],
        waiters=[waiter._replace(gang=None)],
        drains=(),
        settling=frozenset(),
    )
    return isinstance(make_plan(alone).verdicts[waiter.id], Start)
