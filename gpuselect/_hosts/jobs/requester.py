"""On a host: standing in its queue for a submission of another machine."""

import threading
import time
from collections.abc import Callable

from gpuselect import _processes
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.place import Place
from gpuselect._config import load_settings
from gpuselect._devices.backend import find_backend
from gpuselect._errors import GpuSelectError, WithdrawnError
from gpuselect._hosts.checks import require_folder
from gpuselect._hosts.environment import without_login
from gpuselect._hosts.jobs.exchange import Offer, Standing, Want
from gpuselect._hosts.ssh import MissingFolderError
from gpuselect._jobs.become import users_environment
from gpuselect._jobs.job import context_variables
from gpuselect._records import Command
from gpuselect._scheduling.request import Request, parse_request
from gpuselect._settings import Settings
from gpuselect._sweeps import failures
from gpuselect._sweeps.messages import report_if_bug
from gpuselect._sweeps.start import details_of

_SECONDS_AFTER_TROUBLE = 2.0
# The number of queued jobs that `status` shows is brought up to date this often.
_SECONDS_BETWEEN_COUNTS = 5.0


class Requester:
    """It keeps one place in the queue from job to job. A thread does the waiting."""

    def __init__(self, want: Want, on_news: Callable[[], None]) -> None:
        self.want = want
        self.standing = Standing(want.order.request)
        self._on_news = on_news
        self._place = Place(on_wait=self._on_wait)
        self._thread: threading.Thread | None = None
        self._granted: tuple[Grant, Request, Settings] | None = None
        self._asked_at = self._ask_again_at = 0.0

    def ask(self, want: Want) -> None:
        """Make sure that this request is waiting, or has been granted."""
        is_recounted = want != self.want and self.standing.is_waiting
        is_recounted &= time.monotonic() > self._asked_at + _SECONDS_BETWEEN_COUNTS
        if (want.order, want.set_aside) != (self.want.order, self.want.set_aside) or is_recounted:
            self.withdraw()
            self.standing = Standing(want.order.request)
        is_asking = self._thread and self._thread.is_alive()
        if not (is_asking or self._granted) and time.monotonic() >= self._ask_again_at:
            self.want, self._asked_at = want, time.monotonic()
            self._thread = threading.Thread(target=self._wait, daemon=True)
            self._thread.start()

    def take(self) -> tuple[Grant, Request, Settings]:
        """The offered GPUs are the caller's from now on."""
        assert self._granted and self._thread
        self._thread.join()
        granted, self._granted, self.standing = self._granted, None, Standing(self.standing.words)
        self._place.keep_driver_until = time.monotonic() + 1
        return granted

    def withdraw(self) -> None:
        self._place.withdraw()
        if self._thread:
            self._thread.join()
        self._place.leave()
        self._place.undo_withdrawal()
        self._ask_again_at = 0.0
        if self._granted:
            self.take()[0].files.release()

    def stand_back(self, error: Exception) -> None:
        """Leave the queue for a while, so that no GPU is held back for a job that cannot start."""
        self._place.leave()
        refusal, seconds = None, _SECONDS_AFTER_TROUBLE
        if isinstance(error, MissingFolderError | WithdrawnError) or not failures.may_pass(error):
            refusal = error._exit_status if isinstance(error, GpuSelectError) else 126
        if isinstance(error, WithdrawnError):
            # Somebody on this host has cancelled the request.
            seconds = float("inf")
        self.standing = Standing(
            self.standing.words, None, False, failures.describe(error), refusal
        )
        self._ask_again_at = time.monotonic() + seconds

    def _on_wait(self, _message: str) -> None:
        self.standing = Standing(self.standing.words, is_waiting=True, trouble=self._place.fault)

    def _wait(self) -> None:
        try:
            self._granted = self._acquire()
        except Exception as error:
            report_if_bug(error)
            self.stand_back(error)
        else:
            grant = self._granted[0]
            self.standing = Standing(self.standing.words, Offer(grant.record.id, details_of(grant)))
            self._on_news()

    def _acquire(self) -> tuple[Grant, Request, Settings]:
        order, settings = self.want.order, load_settings()
        require_folder(order.directory)
        # Only the dispatcher knows whether all hosts have kept the job waiting for too long.
        request = parse_request(order.gpus, order.request, settings)._replace(timeout=None)
        environment = without_login(users_environment()) | order.environment
        environment |= context_variables(find_backend(request.backend, settings.machine), settings)
        claimant = Claimant(
            Command,
            _processes.this_process(),
            environment,
            sweep=self.want.sweep,
            starts_process=True,
            program=self.want.program,
            may_requeue=order.requeue,
            is_submitted=True,
            mps_group=self.want.sweep.id if self.want.sweep and order.mps else None,
            set_aside=self.want.set_aside,
            last_choice=self.want.last_choice,
        )
        return acquire(request, claimant, settings, self._place), request, settings
