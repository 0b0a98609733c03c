"""Watching one claim to its end: its memory, its limits, and its entry in the history.

`run` and the hook do this in a watcher process, and a dispatcher in a thread for each job.
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.peak import PeakMeter
from gpuselect._records import ClaimRecord
from gpuselect._store import history, marks, names
from gpuselect._store.claim_files import remove_files, ring_bell, was_released
from gpuselect._store.folder import Folder
from gpuselect._store.scan import read_claim
from gpuselect._store.wakeup import Wakeup

_LONGEST_NAP = 30.0

# Something to do while the claim lasts. It returns the seconds until it wants to be called again.
Duty = Callable[[], float]


class KeptFiles(NamedTuple):
    """The descriptors of a claim that are kept open on the job's behalf.

    The marks show other containers that the claim lasts, even if the job closes its own files.
    """

    marked: Sequence[int] = ()
    bell: int | None = None


def watch_claim(
    claim: ClaimRecord,
    folder: Folder,
    kept: KeptFiles,
    meter: PeakMeter,
    duties: Sequence[Duty],
    on_exit: Callable[[], object] = lambda: None,
) -> None:
    """Return when the claim has ended. `on_exit` is called as soon as its own process has."""
    wakeup = Wakeup()

    def do_duties_while(condition: Callable[[], object]) -> None:
        while condition():
            wakeup.sleep(folder, [claim], min([_LONGEST_NAP, *(duty() for duty in duties)]))

    def runs() -> object:
        is_running = claim.process and _processes.is_running(claim.process)
        return is_running and not was_released(folder, claim.id)

    try:
        do_duties_while(runs)
    finally:
        # The job's children may go on. From here on the bell must hang up when they end.
        if kept.bell is not None:
            os.close(kept.bell)
        on_exit()
    do_duties_while(lambda: _is_locked(folder, claim))

    meter.stop()
    history.append(folder, claim, time.time(), meter.peak)
    # If the record was deleted, the marks are all that shows the claim of the job's children.
    if claim.id + names.CLAIM in folder or was_released(folder, claim.id):
        for descriptor in kept.marked:
            marks.clear(descriptor)
    ring_bell(folder, claim.id)
    remove_files(folder, claim)


def _is_locked(folder: Folder, claim: ClaimRecord) -> bool:
    return any(read_claim(folder, claim.id, suffix)[1] for suffix in (names.CLAIM, names.PAUSED))
