"""Getting GPUs for a submission's jobs, one job after another, from one place in the queue."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.place import Place, ticket_at
from gpuselect._claims.planning import visit
from gpuselect._config import CLAIM_VARIABLE, load_settings, load_usable_settings
from gpuselect._devices.backend import find_backend
from gpuselect._errors import GpuSelectError, NoSuchGpuError, UsageError, WithdrawnError
from gpuselect._records import Command, Sweep
from gpuselect._scheduling.request import Request, parse_request
from gpuselect._settings import Settings
from gpuselect._sweeps import failures
from gpuselect._sweeps.context import obstacle_to_starting
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.messages import messages_to, report_if_bug
from gpuselect._sweeps.start import Start
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisors import Supervisors

# Every waiter costs all the others time. So only the first few submissions stand in the queue,
# and beyond those the first of each different request, which may fit where the others do not.
_FIRST_IN_QUEUE = 16
_MOST_REQUESTS = 64
# Submissions enter the queue in order: the next waits until this one stands in it, or has started
# this many jobs without having to, or has taken this many seconds.
_STARTS_BEFORE_NEXT = 16
_SECONDS_BEFORE_NEXT = 2.0
_SECONDS_AFTER_TROUBLE = (0.1, 1.0, 5.0)
_LONGEST_DELAY = 60.0


class NextJob(NamedTuple):
    """What a submission wants from the queue now."""

    id: str
    # The budget that --memory auto has chosen, if any.
    budget: int | None
    queued: int
    # Its place in the order of arrival, which is the same for every dispatcher that serves it.
    ticket: int


def next_job(submission: Submission) -> NextJob | None:
    order = submission.order
    with submission.lock:
        job, running = next(iter(submission.queued.values()), None), len(submission.running)
        if job is None or running >= (order.most_at_once or running + 1):
            return None
        if order.auto_memory and running and not submission.peaks.has_first_result:
            return None
        budget = submission.peaks.budget(job.outgrown) if order.auto_memory else None
        return NextJob(job.id, budget, len(submission.queued), ticket_at(job.queued_at))


def choose_starters(starters: Sequence["Starter"]) -> list["Starter"]:
    """Those that are to stand in a queue now, in the order in which they are served."""
    ranks = {
        each: (-each.priority, job.ticket)
        for each in starters
        if (job := next_job(each.submission))
    }
    wanting = sorted(ranks, key=ranks.__getitem__)
    if len(wanting) <= _FIRST_IN_QUEUE:
        return wanting
    # Each claim has a queue of its own, and the job that holds it may be waiting for that queue.
    live = _live_claim_ids() if any(each.outer for each in wanting) else set()
    queues: dict[str | None, list[Starter]] = {}
    for each in wanting:
        queues.setdefault(each.outer if each.outer in live else None, []).append(each)
    chosen: set[Starter] = set()
    for queue in queues.values():
        first_of_each_request = {each.request_key: each for each in reversed(queue)}
        chosen.update(queue[:_FIRST_IN_QUEUE])
        chosen.update(
            sorted(first_of_each_request.values(), key=ranks.__getitem__)[:_MOST_REQUESTS]
        )
    return [each for each in wanting if each in chosen]


def _live_claim_ids() -> set[str]:
    with contextlib.suppress(GpuSelectError):
        settings = load_usable_settings()
        with visit(find_backend(None, settings.machine), settings) as (_, contents):
            return {claim.id for claim in contents.claims}
    return set()


class Starter:
    """Has a thread for as long as its submission wants GPUs. The main thread calls its methods."""

    def __init__(
        self, submission: Submission, supervisors: Supervisors, nudge: Callable[[], None]
    ) -> None:
        self.submission = submission
        order = submission.order
        words = [each for each in order.request.items() if each[0] not in ("label", "priority")]
        masks = [each for each in order.environment.items() if "VISIBLE_DEVICES" in each[0]]
        self.request_key = ascii((order.gpus, words, sorted(masks)))
        self.priority = int(order.request.get("priority") or 0)
        # The ID of the claim from which the jobs were submitted.
        self.outer = order.environment.get(CLAIM_VARIABLE)
        self._supervisors = supervisors
        self._nudge = nudge
        self._settings: Settings | None = None
        self._is_in_order = threading.Event()
        self._place = Place(on_wait=self._on_wait)
        # Guards the three below, which the two threads share.
        self._lock = threading.Lock()
        self._is_running = False
        self._is_stopped = False
        self._asked_for: NextJob | None = None

    def go(self) -> None:
        """Make sure that the queue holds a request for the job that is next now."""
        with self._lock:
            self._is_stopped = False
            if not self._is_running:
                self._is_in_order.clear()
                threading.Thread(target=self._run, daemon=True).start()
                self._is_running = True
            elif self._asked_for and self._asked_for != next_job(self.submission):
                self._interrupt()
            else:
                return
        self._is_in_order.wait(_SECONDS_BEFORE_NEXT)

    def stop(self) -> None:
        """Leave the queue. A later `go` takes the same place in it again."""
        with self._lock:
            self._is_stopped = True
            if not self._asked_for:
                return
            self._interrupt()
        self._is_in_order.wait(_SECONDS_BEFORE_NEXT)

    def _interrupt(self) -> None:
        self._asked_for = None
        self._is_in_order.clear()
        self._place.withdraw()

    def _on_wait(self, _message: str) -> None:
        fault = self._place.fault
        self._set_trouble(fault and f"{fault}; the jobs keep their place until that is mended")
        self._is_in_order.set()

    def _run(self) -> None:
        try:
            self._serve_all()
        except Exception as error:
            # The main thread starts another thread, when it next reads the journals.
            report_if_bug(error)
            with self._lock:
                self._is_running, self._asked_for = False, None
                self._is_in_order.set()
                self._place.leave()
        else:
            self._nudge()

    def _serve_all(self) -> None:
        starts = troubles = 0
        while wanted := self._ask():
            try:
                if (delay := self._delay()) > 0:
                    self._stand_back(min(delay, _SECONDS_AFTER_TROUBLE[1]))
                    continue
                self._serve(wanted)
                starts, troubles = starts + 1, 0
                if starts % _STARTS_BEFORE_NEXT == 0:
                    self._is_in_order.set()
            except Exception as error:
                report_if_bug(error)
                self._set_trouble(failures.describe(error))
                self._stand_back(_SECONDS_AFTER_TROUBLE[troubles])
                troubles = min(troubles + 1, len(_SECONDS_AFTER_TROUBLE) - 1)

    def _delay(self) -> float:
        """The longer that jobs have been failing to begin, the less often the next is tried."""
        if self.submission.false_starts is None:
            return 0.0
        first, last = self.submission.false_starts
        delay = min(max((last - first) / 4, _SECONDS_AFTER_TROUBLE[0]), _LONGEST_DELAY)
        return delay - abs(time.time() - last)

    def _stand_back(self, seconds: float) -> None:
        """Leave the queue for a while, so that no GPU is held back for a job that cannot start."""
        self._place.leave()
        self._is_in_order.set()
        time.sleep(seconds)

    def _ask(self) -> NextJob | None:
        """The job to get GPUs for. With None, the thread has left the queue and must end."""
        with self._lock:
            self._place.undo_withdrawal()
            self._asked_for = None if self._is_stopped else next_job(self.submission)
            if self._asked_for is None:
                self._place.leave()
                self._is_running = False
                self._is_in_order.set()
            return self._asked_for

    def _serve(self, wanted: NextJob) -> None:
        submission, job = self.submission, self.submission.jobs[wanted.id]
        sweep = Sweep(submission.id, wanted.queued) if len(submission.jobs) > 1 else None
        claimant = Claimant(
            Command,
            _processes.this_process(),
            submission.order.environment,
            id=job.id,
            sweep=sweep,
            starts_process=True,
        )
        self._place.ticket = wanted.ticket
        if obstacle := obstacle_to_starting(submission):
            raise GpuSelectError(obstacle)
        try:
            request, settings = self._read_request(job, wanted)
            with messages_to(submission.log(job)):
                grant = self._acquire(request, claimant, settings)
        except Exception as error:
            if failures.may_pass(error):
                raise
            failures.refuse(submission, job, error)
            return
        if grant:
            self._place.keep_driver_until = time.monotonic() + 1
            before = job.attempt
            trouble = self._supervisors.start(submission, Start(job, grant, request, settings))
            if job.state == "queued" and job.attempt is before:
                raise GpuSelectError(trouble or "a job's supervisor ended; see `gpuselect doctor`")

    def _acquire(self, request: Request, claimant: Claimant, settings: Settings) -> Grant | None:
        try:
            return acquire(request, claimant, settings, self._place)
        except WithdrawnError:
            if self._asked_for:
                # It was not the main thread that withdrew it, but `gpuselect release`.
                self._place.leave()
                self.submission.record("cancel", jobs=[claimant.id], by_owner=False)
            return None
        finally:
            with self._lock:
                self._asked_for = None

    def _read_request(self, job: Job, wanted: NextJob) -> tuple[Request, Settings]:
        order = self.submission.order
        # `acquire` itself follows later changes to the site file.
        settings = self._settings or load_settings()
        try:
            request = parse_request(order.gpus, order.request, settings)
        except UsageError as error:
            raise NoSuchGpuError(str(error)) from None
        if self._settings is None:
            # Notices that are said only once are said here, so that they reach no job's log.
            # `submit` has shown them to the user already.
            find_backend(request.backend, settings.machine).read()
            self._settings = settings
        if order.auto_memory:
            request = request._replace(memory=wanted.budget)
        if request.timeout is not None:
            left = job.queued_at + request.timeout - time.time()
            request = request._replace(timeout=max(0.0, left))
        return request, settings

    def _set_trouble(self, text: str | None) -> None:
        """Note what keeps the jobs from starting, for `jobs` and `wait` to show."""
        if text != self.submission.trouble:
            try:
                self.submission.record("trouble", text=text)
            except OSError:
                self.submission.trouble = text
