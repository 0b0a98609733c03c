"""Getting GPUs for a submission's jobs, one job after another, from one place in the queue."""

import bisect
import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuselect._base import proc
from gpuselect._base.config import CLAIM_VARIABLE, load_settings, load_usable_settings
from gpuselect._base.errors import GpuSelectError, NoSuchGpuError, UsageError, WithdrawnError
from gpuselect._base.records import Command, Sweep
from gpuselect._base.settings import Settings
from gpuselect._base.units import parse_duration
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.granting import claim_no_gpu
from gpuselect._claims.place import Place, ticket_at
from gpuselect._claims.site import Site
from gpuselect._devices.backend import find_backend
from gpuselect._scheduling.request import Request, parse_request
from gpuselect._sweeps import failures
from gpuselect._sweeps.attempts import mps_group, uses_mps
from gpuselect._sweeps.context import obstacle_to_starting
from gpuselect._sweeps.failures import messages_to, report_if_bug
from gpuselect._sweeps.job import JOB_VARIABLE, Job, Order
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.launching import GrantedJob, Supervisors
from gpuselect._sweeps.lessons import HostCapacity, HostUse, processor_quota
from gpuselect._sweeps.lines import program_of

# Every waiter costs all the others time. So only the first few submissions stand in the queue,
# and beyond those the first of each different request, which may fit where the others do not.
FIRST_IN_QUEUE = 16
_MOST_REQUESTS = 64
# Submissions enter the queue in order: the next waits until this one stands in it, or has started
# this many jobs without having to, or has taken this many seconds.
_STARTS_BEFORE_NEXT = 16
_SECONDS_BEFORE_NEXT = 2.0
_SECONDS_AFTER_TROUBLE = (0.1, 1.0, 5.0)
_SECONDS_BETWEEN_HOST_CHECKS = 0.25
_SECONDS_FOR_AN_END = 1.0
_LONGEST_DELAY = 60.0
# The first two do not change which GPUs fit, and `update` can change the other two.
_LEFT_OUT_OF_KEY = ("label", "priority", "memory", "time")


class NextJob(NamedTuple):
    """What a submission wants from the queue now."""

    id: str
    revision: int
    # The flags of its request. For --memory auto, they have the budget that was chosen.
    words: dict[str, Any]
    priority: int
    queued: int
    # Its place in the order of arrival, which is the same for every dispatcher that serves it.
    ticket: int
    # By UUID, the GPUs that it keeps off, and those that it takes last.
    set_aside: frozenset[str]
    last_choice: frozenset[str]


def next_job(submission: Submission) -> NextJob | None:
    with submission.lock:
        job, running = submission.first_ready(), len(submission.running)
        if job is None or running >= (submission.most_at_once or running + 1):
            return None
        words = job.words
        if job.is_measured():
            words = words | {"memory": submission.peaks.budget(job.outgrown)}
        ready, ticket = len(submission.ready), ticket_at(job.queued_at)
        avoided = submission.gpu_results.avoided_by(job, submission.running.values())
        last = submission.gpu_results.last_choice(job) - avoided
        return NextJob(job.id, job.revision, words, job.priority(), ready, ticket, avoided, last)


def sweep_of(submission: Submission, wanted: NextJob) -> Sweep | None:
    return Sweep(submission.id, wanted.queued) if len(submission.jobs) > 1 else None


def program_name(job: Job, order: Order) -> str:
    is_line = isinstance(job.command, str)
    return (program_of(job.command_line()) or order.shell) if is_line else job.command[0]


def choose_entries(entries: Sequence["QueueEntry"]) -> list["QueueEntry"]:
    """Those that are to start jobs now, in the order in which they are served."""
    jobs = {each: job for each in entries if (job := next_job(each.submission))}
    wanting = sorted(jobs, key=lambda each: (-jobs[each].priority, jobs[each].ticket))
    # Of the submissions that share the processors, only the first starts jobs.
    without_gpus: dict[Hashable, QueueEntry] = {}
    for each in reversed(wanting):
        if not each.submission.order.needs_gpus:
            group = group_of(each.submission)
            without_gpus[each if group is None else group] = each
    with_gpus = {each: jobs[each] for each in wanting if each.submission.order.needs_gpus}
    return [*filter(QueueEntry.has_room, without_gpus.values()), *_choose_waiters(with_gpus)]


def _choose_waiters(jobs: Mapping["QueueEntry", NextJob]) -> list["QueueEntry"]:
    wanting = list(jobs)
    if len(wanting) <= FIRST_IN_QUEUE:
        return wanting
    # Each claim has a queue of its own, and the job that holds it may be waiting for that queue.
    live = _live_claim_ids() if any(each.outer for each in wanting) else set()
    queues: dict[str | None, list[QueueEntry]] = {}
    for each in wanting:
        queues.setdefault(each.outer if each.outer in live else None, []).append(each)
    chosen: set[QueueEntry] = set()
    for queue in queues.values():
        first_of_each_request: dict[Hashable, QueueEntry] = {}
        for each in queue:
            first_of_each_request.setdefault(_request_of(each, jobs[each]), each)
        chosen.update(queue[:FIRST_IN_QUEUE])
        chosen.update(list(first_of_each_request.values())[:_MOST_REQUESTS])
    return [each for each in wanting if each in chosen]


def _request_of(entry: "QueueEntry", job: NextJob) -> Hashable:
    return entry.request_key, job.words.get("memory"), job.words.get("time")


class Backlog:
    """Submissions that have a job ready, but whose turn is still far off. They are kept sorted."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, list[tuple[int, int, str]]] = {}
        self._places: dict[str, tuple[Hashable, tuple[int, int, str]]] = {}

    def add(self, entry: "QueueEntry", job: NextJob) -> None:
        submission = entry.submission
        kind = (entry.outer, group_of(submission), _request_of(entry, job))
        place = (-job.priority, job.ticket, submission.name)
        bisect.insort(self._queues.setdefault(kind, []), place)
        self._places[submission.name] = kind, place

    def remove(self, name: str) -> None:
        if name in self._places:
            kind, place = self._places.pop(name)
            del self._queues[kind][bisect.bisect_left(self._queues[kind], place)]
            if not self._queues[kind]:
                del self._queues[kind]

    def first(self) -> list[str]:
        """The names of all that `choose_entries` might choose."""
        return [name for queue in self._queues.values() for *_, name in queue[:FIRST_IN_QUEUE]]


def _live_claim_ids() -> set[str]:
    with contextlib.suppress(GpuSelectError), Site.of(load_usable_settings()).visit() as (_, found):
        return {claim.id for claim in found.claims}
    return set()


class Processors:
    """Keeps a dispatcher's jobs without GPUs to one for each processor, unless they have --jobs."""

    def __init__(self, submissions: Callable[[], Iterable[Submission]]) -> None:
        self._submissions = submissions
        self._quota = max(1.0, processor_quota())
        # Held from `has_room` until the job has started.
        self.lock = threading.Lock()

    def has_room(self, submission: Submission) -> bool:
        if (group := group_of(submission)) is None:
            return True
        rivals = (each for each in self._submissions() if each.running and group_of(each) == group)
        most = min(len(submission.order.inheritance["cpus"]), self._quota)
        return sum(len(each.running) for each in rivals) < most


class QueueEntry:
    """Has a thread for as long as its submission wants GPUs. The main thread calls its methods."""

    def __init__(
        self,
        submission: Submission,
        supervisors: Supervisors,
        processors: Processors,
        nudge: Callable[[], None],
    ) -> None:
        self.submission = submission
        order = submission.order
        words = [each for each in order.request.items() if each[0] not in _LEFT_OUT_OF_KEY]
        masks = [each for each in order.environment.items() if "VISIBLE_DEVICES" in each[0]]
        self.request_key = ascii((order.gpus, words, sorted(masks)))
        # The ID of the claim from which the jobs were submitted.
        self.outer = order.environment.get(CLAIM_VARIABLE)
        self._supervisors = supervisors
        self._processors = processors
        self._host = HostCapacity()
        self._nudge = nudge
        self._settings: Settings | None = None
        self._is_in_order = threading.Event()
        self._place = Place(on_wait=self._on_wait)
        # Guards the three below, which the two threads share.
        self._lock = threading.Lock()
        self._is_running = False
        self._is_stopped = False
        self._asked_for: NextJob | None = None

    def has_room(self) -> bool:
        return self._processors.has_room(self.submission)

    def is_at_rest(self) -> bool:
        """Whether its submission can now change only through a command, or an earlier step."""
        with self._lock, self.submission.lock:
            return not (self._is_running or self.submission.running or self.submission.in_doubt)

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
        fault, drain = self._place.fault, self._place.drain
        trouble = fault and f"{fault}; the jobs keep their place until that is mended"
        self._set_trouble(trouble or drain)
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
                if shortage := self._host_shortage(wanted):
                    self._set_trouble(shortage)
                    self._stand_back(_SECONDS_BETWEEN_HOST_CHECKS)
                    continue
                self._serve(wanted)
                starts, troubles = starts + 1, 0
                if starts % _STARTS_BEFORE_NEXT == 0:
                    self._is_in_order.set()
            except Exception as error:
                report_if_bug(error)
                self._set_trouble(str(failures.describe(error)))
                self._stand_back(_SECONDS_AFTER_TROUBLE[troubles])
                troubles = min(troubles + 1, len(_SECONDS_AFTER_TROUBLE) - 1)

    def _delay(self) -> float:
        """The longer that jobs have been failing to begin, the less often the next is tried."""
        if self.submission.false_starts is None:
            return 0.0
        first, last = self.submission.false_starts
        delay = min(max((last - first) / 4, _SECONDS_AFTER_TROUBLE[0]), _LONGEST_DELAY)
        return delay - abs(time.time() - last)

    def _host_shortage(self, wanted: NextJob) -> str | None:
        """Measured budgets can fit more jobs on the GPUs than the rest of the machine can feed."""
        submission, attempts = self.submission, self.submission.running_attempts()
        if not (attempts and submission.jobs[wanted.id].is_measured()):
            return None
        # Jobs that have only just started have not yet taken their part.
        count = 1 + sum(not attempt.has_settled for attempt in attempts)
        need = submission.host_use if submission.peaks.has_first_result else HostUse()
        lacking = self._host.shortage(
            need, count, len(attempts), submission.order.inheritance["cpus"]
        )
        return lacking and (
            f"the host lacks the {lacking} that each of these jobs takes, so the next one waits "
            "for room; with a budget in place of --memory auto, it would not"
        )

    def _stand_back(self, seconds: float) -> None:
        """Leave the queue for a while, so that no GPU is held back for a job that cannot start."""
        self._place.leave()
        self._is_in_order.set()
        time.sleep(seconds)

    def _ask(self) -> NextJob | None:
        """The job to get GPUs for. With None, the thread has left the queue and must end."""
        with self._lock:
            self._place.undo_withdrawal()
            may_start = self.has_room() and not self._is_stopped
            self._asked_for = next_job(self.submission) if may_start else None
            if self._asked_for is None:
                self._place.leave()
                self._is_running = False
                self._is_in_order.set()
            return self._asked_for

    def _serve(self, wanted: NextJob) -> None:
        submission, job = self.submission, self.submission.jobs[wanted.id]
        if obstacle := obstacle_to_starting(submission):
            raise GpuSelectError(obstacle)
        if submission.order.needs_gpus:
            self._serve_gpus(job, wanted)
            return
        with self._lock:
            self._asked_for = None
        with self._processors.lock:
            if self.has_room():
                # The site's limits are about GPUs, so only its folder applies.
                with messages_to(None):
                    settings = Settings(dir=load_usable_settings().dir)
                time_word = wanted.words.get("time")
                seconds = None if time_word is None else parse_duration(time_word)
                grant = claim_no_gpu(self._claimant(job, wanted), seconds, settings)
                self._start(GrantedJob(job, wanted.revision, grant, Request(), settings))

    def _claimant(self, job: Job, wanted: NextJob) -> Claimant:
        submission = self.submission
        return Claimant(
            Command,
            proc.this_process(),
            submission.order.environment,
            id=job.id,
            sweep=sweep_of(submission, wanted),
            starts_process=True,
            may_requeue=submission.order.requeue,
            program=program_name(job, submission.order),
            is_submitted=True,
            mps_group=mps_group(submission) if uses_mps(submission.order, job) else None,
            set_aside=wanted.set_aside,
            last_choice=wanted.last_choice,
        )

    def _serve_gpus(self, job: Job, wanted: NextJob) -> None:
        submission, claimant = self.submission, self._claimant(job, wanted)
        self._place.ticket = wanted.ticket
        try:
            request, settings = self._read_request(job, wanted)
            with messages_to(submission.log(job)):
                grant = self._acquire(request, claimant, settings)
        except Exception as error:
            if failures.may_pass(error):
                raise
            failures.refuse(submission, job, wanted.revision, error)
            return
        # The host may have filled up during the wait.
        if grant and (self._host_shortage(wanted) or self._has_first_budget(job, grant)):
            grant.files.release()
        elif grant:
            self._place.keep_driver_until = time.monotonic() + 1
            self._start(GrantedJob(job, wanted.revision, grant, request, settings))

    def _has_first_budget(self, job: Job, grant: Grant) -> bool:
        """Whether the job that has just left these GPUs has shown that a share will do."""
        submission = self.submission
        if not job.is_measured() or grant.record.budgets:
            return False
        gpus = set(grant.record.gpus)
        leaving = [each for each in submission.running_attempts() if gpus & set(each.gpus)]
        # A job's end is recorded just after its claim has ended.
        deadline = time.monotonic() + _SECONDS_FOR_AN_END
        while any(each.ended is None for each in leaving) and time.monotonic() < deadline:
            time.sleep(0.002)
            submission.refresh()
        return submission.peaks.budget(job.outgrown) is not None

    def _start(self, start: GrantedJob) -> None:
        trouble = self._supervisors.start(self.submission, start)
        if start.job.revision == start.revision:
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
            request = parse_request(order.gpus, wanted.words, settings)
        except UsageError as error:
            raise NoSuchGpuError(error.cause, error.remedy) from None
        if self._settings is None:
            # Notices that are said only once are said here, so that they reach no job's log.
            # `submit` has shown them to the user already.
            find_backend(request.backend, settings.machine).read()
            self._settings = settings
        if request.timeout is not None:
            left = job.ready_at + request.timeout - time.time()
            request = request._replace(timeout=max(0.0, left))
        return request, settings

    def _set_trouble(self, text: str | None) -> None:
        """Note what keeps the jobs from starting, for `jobs` and `wait` to show."""
        if text != self.submission.trouble:
            try:
                self.submission.record("trouble", text=text)
            except OSError:
                self.submission.trouble = text


def group_of(submission: Submission) -> str | None:
    """Submissions of one group count their jobs together. None if this one is not counted.

    What a job submits is a group of its own, since that job may be waiting for it.
    """
    if submission.order.needs_gpus or submission.most_at_once:
        return None
    return submission.order.environment.get(JOB_VARIABLE, "")
