"""A place in the queue: keeping it, sleeping in it, and giving up."""

import time
from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._claims.gang import find_gang
from gpuselect._claims.look import Look, place_in_queue
from gpuselect._claims.notice import Notice
from gpuselect._claims.wording import summarize
from gpuselect._errors import GpuBusyError
from gpuselect._messages import plural
from gpuselect._store.folder import Folder
from gpuselect._store.lease import Lease
from gpuselect._store.record import Record, new_id
from gpuselect._store.scan import LONGEST_NAP, Scan
from gpuselect._store.wakeup import Wakeup
from gpuselect._units import MIB, format_duration

# The driver takes 110 to 150 ms to free a killed job's memory, and longer for a large one.
_SETTLING_TIME = 1.0
_NOTABLE_MEMORY = 64 * MIB
# A running process gives the folder's lock back soon, even on a machine with no idle core.
_LOCK_GRACE = 10.0


class Wait:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self._lease: Lease | None = None
        self._ticket: int | None = None
        self._notice = Notice()
        self._wakeup = Wakeup()
        self._claims: tuple[Record, ...] | None = None
        self._settled_at: dict[str, float] = {}

    def place(self) -> Record | None:
        return self._lease.record if self._lease else None

    def settling(self, found: Scan, uuids: Sequence[str]) -> frozenset[str]:
        """The GPUs on which a claim may have ended so lately that its memory is still in use."""
        now = time.monotonic()
        if self._claims is None:
            # A newcomer has seen no claim end, and must not slip past waiters who have.
            ended = uuids if found.queue else ()
        else:
            alive = {claim.id for claim in found.claims}
            ended = [uuid for claim in self._claims if claim.id not in alive for uuid in claim.gpus]
        self._claims = found.claims
        self._settled_at |= dict.fromkeys(ended, min(now + _SETTLING_TIME, self._deadline))
        return frozenset(uuid for uuid, moment in self._settled_at.items() if moment > now)

    def is_queued(self) -> bool:
        return self._lease is not None and self._lease.promise_next_look(0)

    def enqueue(self, folder: Folder, found: Scan, record: Record) -> None:
        """Call under the folder's lock. A waiter whose file was deleted gets its place back."""
        self._release()
        last = max((ticket for ticket, _ in found.queue if ticket < 10**17), default=0)
        self._ticket = self._ticket or last + 1
        self._lease = Lease(folder, record._replace(id=new_id(), ticket=self._ticket))

    def sleep(self, folder: Folder, look: Look) -> None:
        place = place_in_queue(folder, look, self.place())
        awaited = look.admission.awaited
        if gang := find_gang(look.petition, look.situation.claims):
            awaited = [claim for claim in look.situation.claims if gang.id in claim.outer]
        follows_its_gang = any(
            each.gang and each.gang == look.petition.record.gang for each in awaited
        )
        if not follows_its_gang:
            count = plural(look.petition.need.gpu_count, "GPU")
            self._notice.show(f"waiting for {count}, place {place} in the queue: {_why(look)}")

        # Events do the waking. This is for what has none, such as Ctrl-Z on the waiter ahead.
        now = time.monotonic()
        nap = min(2.0 if place == 1 else 1.0 + place / 20, LONGEST_NAP)
        moments = [moment for moment in self._settled_at.values() if moment > look.taken]
        seconds = min([nap, self._deadline - now, *(moment - now for moment in moments)])
        if self._lease:
            self._lease.promise_next_look(nap)
        short = look.admission.short_of_memory
        owners = (
            look.situation.owners.get(each.pid) for gpu in short for each in gpu.processes or ()
        )
        strangers = [each.process for each in owners if each and each.process and not each.claims]

        def memory_was_freed() -> bool:
            gains = (
                (look.machine.backend.free_memory(gpu) or 0) - (gpu.memory_free or 0)
                for gpu in short
            )
            return any(gain > _NOTABLE_MEMORY for gain in gains)

        self._wakeup.sleep(folder, awaited, seconds, strangers, memory_was_freed if short else None)

    def give_up_if_late(self, look: Look) -> None:
        if look.taken >= self._deadline:
            waited = (
                f"still busy after {format_duration(self._timeout)}" if self._timeout else "busy"
            )
            raise GpuBusyError(f"{waited} ({_why(look)}); allow a longer timeout, or ask for less")

    def for_lock(self, folder: Folder) -> None:
        holder = folder.lock_holder()
        stopped = holder is not None and _processes.is_stopped(holder)
        who, remedy = "another process", "find it with `lslocks`, and end it"
        if holder:
            user = _processes.user_name(_processes.owner(holder.pid) or 0)
            who = f"{'the stopped ' if stopped else ''}process {holder.pid} of {user}"
            remedy = f"have it resumed with `kill -CONT {holder.pid}`, or ended"
        late = time.monotonic() - self._deadline
        if late > 0 and (stopped or late > _LOCK_GRACE):
            raise GpuBusyError(f"{who} holds the lock on {folder.path}; {remedy}")
        if stopped:
            self._notice.show(f"waiting for {who}, which holds the lock on {folder.path}")

    def leave(self) -> None:
        self._release()
        self._notice.clear()

    def _release(self) -> None:
        if self._lease:
            self._lease.release()
            self._lease = None


def _why(look: Look) -> str:
    return summarize(look.reasons().items()) or "this rank's GPU is held by another of its workers"
