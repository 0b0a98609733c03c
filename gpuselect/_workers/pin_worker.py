"""Pinning the workers of other libraries' pools."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Unpack

from gpuselect._base.errors import UsageError
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._pinning.claim import claim_for_worker
from gpuselect._pinning.pinned_claims import as_whole_thread, on_main_thread
from gpuselect._scheduling.request import RequestOptions

_this_thread = threading.local()


class _Pinned:
    def __init__(self, gpu: ClaimedGpu) -> None:
        self.gpu = gpu
        self.pid = os.getpid()


def pin_worker(
    initarg: None = None,
    /,
    *,
    optional: bool = False,
    allow_late: bool = False,
    **request: Unpack[RequestOptions],
) -> ClaimedGpu:
    """Claim a GPU for the rest of this worker's life, be it a process or a thread.

    Calling it again returns the same GPU, so a task may call it where a pool has no initializer.
    """
    if initarg is not None:
        raise UsageError(
            "pin_worker takes keywords only",
            'give initializer=functools.partial(pin_worker, memory="10G") and no initargs',
        )
    claim = claim_for_worker(_test_run(), optional, allow_late, request)
    pinned: _Pinned | None = getattr(_this_thread, "pinned", None)
    if pinned is None or pinned.pid != os.getpid():
        with as_whole_thread():
            pinned = _this_thread.pinned = _Pinned(claim.acquire())
        if not on_main_thread():
            _release_when_dropped(pinned, claim.release)
    return pinned.gpu


def _test_run() -> str | None:
    """The run of pytest-xdist, if this is one of its workers. None of those ends before the rest.

    Other pools do their work with the workers that have got a GPU, so there a worker may wait.
    """
    find_parent = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
    is_worker = "xdist" in sys.modules and on_main_thread() and not (find_parent and find_parent())
    return os.environ.get("PYTEST_XDIST_TESTRUNUID") if is_worker else None


def _release_when_dropped(pinned: _Pinned, release: Callable[[], None]) -> None:
    """Release the claim when the calling thread ends, before a `join` of it returns.

    Python drops a thread's local data at that moment, which runs the finalizer below. By then
    `threading` has forgotten the thread and must not be used from it, so the finalizer has a
    second thread do the release.
    """
    dropped, released, pid = threading.Event(), threading.Event(), pinned.pid

    def stand_by() -> None:
        dropped.wait()
        try:
            release()
        finally:
            released.set()

    def on_drop() -> None:
        # This also runs in a forked child, which must not release its parent's claim.
        if os.getpid() == pid:
            dropped.set()
            released.wait()

    threading.Thread(target=stand_by, name="gpuselect-release", daemon=True).start()
    weakref.finalize(pinned, on_drop).atexit = False
