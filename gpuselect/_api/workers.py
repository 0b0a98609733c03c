"""Pinning the workers of other libraries' pools."""

import os
import threading
import weakref
from typing import Unpack

from gpuselect._api.claim import claim_gpus
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._errors import UsageError
from gpuselect._pinning.process import on_main_thread
from gpuselect._selection.request import RequestOptions

_this_thread = threading.local()


class _Pinned:
    def __init__(self, gpu: ClaimedGpu) -> None:
        self.gpu = gpu
        self.pid = os.getpid()


def pin_worker(
    initarg: None = None, /, *, optional: bool = False, **request: Unpack[RequestOptions]
) -> ClaimedGpu:
    """Claim a GPU for the rest of this worker's life, be it a process or a thread.

    Calling it again returns the same GPU, so a task may call it where a pool has no initializer.
    """
    if initarg is not None:
        raise UsageError(
            "pin_worker takes keywords only; "
            'give initializer=functools.partial(pin_worker, memory="10G") and no initargs'
        )
    claim = claim_gpus(1, optional=optional, **request)
    pinned: _Pinned | None = getattr(_this_thread, "pinned", None)
    if pinned is None or pinned.pid != os.getpid():
        pinned = _this_thread.pinned = _Pinned(claim.acquire()[0])
        if not on_main_thread():
            # A thread's locals are dropped as it ends.
            weakref.finalize(pinned, claim.release).atexit = False
    return pinned.gpu
