"""Waiting for a claim without blocking the asyncio event loop."""

import asyncio
import threading
import weakref
from concurrent.futures import Future

from gpuselect._base.interrupts import uninterrupted
from gpuselect._base.settings import Settings
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.place import Place
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._pinning.process import adopt, from_this_thread
from gpuselect._scheduling.request import Request

# A cancelled wait ends in milliseconds. If the driver hangs, it is left to end by itself.
_CANCELLING_PATIENCE = 1.0
# Each wait in the machine's queue has a thread and open files, and slows the others down. So only
# this many equal requests of one event loop stand there. The rest wait in the loop, in order.
_MOST_QUEUED = 4
_gates: weakref.WeakValueDictionary[object, asyncio.Semaphore] = weakref.WeakValueDictionary()

# The waits under way, each with the event loop whose task it is for.
_waits: dict["_WaitingThread", asyncio.AbstractEventLoop] = {}


async def hold_async(request: Request, claimant: Claimant, settings: Settings) -> PinnedClaim:
    """Claim in a thread, and pin the calling task. If it is cancelled, nothing stays claimed."""
    loop = asyncio.get_running_loop()
    kind = (loop, from_this_thread(claimant).inside, repr(request._replace(label=None)))
    gate = _gates.setdefault(kind, asyncio.Semaphore(_MOST_QUEUED))
    began, has_to_wait = loop.time(), gate.locked()
    # Those ahead have the same timeout and began earlier, so the gate opens in time.
    async with gate:
        if has_to_wait and request.timeout:
            request = request._replace(timeout=max(0.0, request.timeout - (loop.time() - began)))
        return await _hold_in_turn(request, claimant, settings)


async def _hold_in_turn(request: Request, claimant: Claimant, settings: Settings) -> PinnedClaim:
    loop = asyncio.get_running_loop()
    while True:
        asker = from_this_thread(claimant)
        wait = _WaitingThread(request, asker, settings)
        try:
            with uninterrupted():
                _waits[wait] = loop
                wait.start()
            grant = await asyncio.wrap_future(wait.outcome)
            others = [
                each.claimant
                for each, its in list(_waits.items())
                if its is loop and each is not wait
            ]
            if held := adopt(grant, request, asker, settings, waiting=others):
                return held
        except BaseException:
            wait.cancel()
            raise
        finally:
            _waits.pop(wait, None)


class _WaitingThread(threading.Thread):
    """Not a thread of the loop's executor: long waits would use those up, and delay the exit."""

    def __init__(self, request: Request, claimant: Claimant, settings: Settings) -> None:
        super().__init__(name="gpuselect-wait", daemon=True)
        self.outcome: Future[Grant] = Future()
        # A running future cannot be cancelled, so a grant that comes late still reaches it.
        self.outcome.set_running_or_notify_cancel()
        self.claimant = claimant
        self._place = Place()
        self._arguments = (request, claimant, settings, self._place)

    def run(self) -> None:
        try:
            try:
                grant = acquire(*self._arguments)
            finally:
                self._place.leave()
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(grant)

    def cancel(self) -> None:
        with uninterrupted():
            self._place.withdraw()
            self.outcome.add_done_callback(_release_if_granted)
            if self.is_alive():
                self.join(_CANCELLING_PATIENCE)


def _release_if_granted(outcome: Future[Grant]) -> None:
    if outcome.exception() is None:
        outcome.result().files.release()
