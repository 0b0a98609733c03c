"""The limits of a Python claim. A thread warns the program, and a supervisor ends it.

The thread's words reach a notebook's cell too. The supervisor works even if the program is stopped,
and is started only where the site ends such programs.
"""

import contextlib
import threading
from collections.abc import Callable

from gpuselect._claims import unsupervised
from gpuselect._claims.claimant import Grant
from gpuselect._config import refreshed
from gpuselect._messages import say
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._settings import Settings
from gpuselect._store import names
from gpuselect._store.claim_files import was_released
from gpuselect._store.scan import with_pauses
from gpuselect._store.wakeup import ring_doorbell
from gpuselect._supervisor.overdue import Overdue

_LONGEST_NAP = 30.0


def attach(held: PinnedClaim, _request: object, settings: Settings, _seat: object) -> None:
    held.undo.append(watch(held.grant, settings))


def watch(grant: Grant, settings: Settings) -> Callable[[], None]:
    """Returns the function to call before the claim is released."""
    # A worker is held to the limits of its pool.
    if grant.record.is_member:
        return lambda: None
    watcher = _Watcher(grant, settings)
    seconds = watcher.look()
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=watcher.run, args=[seconds], daemon=True).start()
    return watcher.stop


class _Watcher:
    def __init__(self, grant: Grant, settings: Settings) -> None:
        self._grant = grant
        self._settings = settings
        self._overdue = Overdue(settings, say)
        self._is_supervised = False
        self._stopped = threading.Event()
        # Keeps the claim's folder open during a look.
        self._lock = threading.Lock()

    def run(self, seconds: float) -> None:
        while not self._stopped.wait(seconds):
            seconds = self.look()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()

    def look(self) -> float:
        """Returns the seconds until the next look."""
        folder, claim = self._grant.files.folder, self._grant.record
        with self._lock, contextlib.suppress(OSError):
            if not (self._stopped.is_set() or was_released(folder, claim.id)):
                self._supervise_if_it_can_be_ended()
                claim = with_pauses(folder, claim)
                self._overdue.warn(claim)
                return min(self._overdue.seconds_to_next_check(claim), _LONGEST_NAP)
        return _LONGEST_NAP

    def _supervise_if_it_can_be_ended(self) -> None:
        grant, limits = self._grant, refreshed(self._settings).limits
        claim, backend = grant.record, grant.machine.backend
        can_be_ended = (claim.time_limit and limits.overdue == "end") or (
            claim.budgets and limits.over_budget == "end"
        )
        folder = grant.files.folder
        if can_be_ended and not (
            self._is_supervised or ring_doorbell(folder, claim.id + names.WATCH)
        ):
            self._is_supervised = True
            # The program must not wait for another Python to start.
            arguments = (folder, claim, backend, "limits")
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=unsupervised.attach, args=arguments, daemon=True).start()
