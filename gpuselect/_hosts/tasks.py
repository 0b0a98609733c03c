"""The Dask tasks of a list, which run on its hosts: starting, following and cancelling jobs.

They keep nothing but a place in the queue. Each job has a journal and a supervisor of its own.
"""

import contextlib
import os
import select
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.config import FROM_OTHER_HOSTS, jobs_path, load_settings, load_usable_settings
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.records import Command, Process, Sweep
from gpuselect._base.settings import Settings
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.place import Place
from gpuselect._claims.site import Site
from gpuselect._commands.job import context_variables, users_environment
from gpuselect._hosts.agents import call
from gpuselect._hosts.ssh import require_place, without_login
from gpuselect._scheduling.request import Request, parse_request
from gpuselect._sweeps.cancelling import cancel
from gpuselect._sweeps.context import read_inheritance
from gpuselect._sweeps.dispatcher import prepare_to_start_jobs
from gpuselect._sweeps.folder import JobsFolder, archive_old, create_private
from gpuselect._sweeps.job import Job, Order, Outcome
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.launching import GrantedJob, Supervisors, details_of
from gpuselect._sweeps.lines import shell_for_lines
from gpuselect._sweeps.selection import Chosen
from gpuselect._sweeps.wake import error_log, refuse_if_killed_at_logout

_SECONDS_BETWEEN_QUESTIONS = 0.5
# The number of queued jobs that `status` shows is brought up to date this often.
_SECONDS_BETWEEN_COUNTS = 5.0
_LONGEST_NAP = 0.2
# A larger message could keep a slow connection silent for too long.
_LONGEST_OUTPUT = 256 * 1024

_folder = JobsFolder(os.path.join(jobs_path(os.environ), FROM_OTHER_HOSTS))
_inheritance = read_inheritance()
_supervisors = Supervisors(lambda: None)
# Held from taking a job until it has started, so that no other task finds it missing.
_lock = threading.Lock()


class Want(NamedTuple):
    """A list asks for the GPUs of its next job."""

    # It has that job's request, and only the variables that travel.
    order: Order
    # What the host must have of the active environment.
    paths: list[str]
    # As `Claimant` has them.
    sweep: Sweep | None
    program: str
    set_aside: frozenset[str]
    last_choice: frozenset[str]


class Progress(NamedTuple):
    # None if the command has not begun.
    process: Process | None = None
    peak: int | None = None
    # None while it runs.
    outcome: Outcome | None = None
    # Its length in seconds. The news of its end may come much later.
    ran: float | None = None


_NEVER_BEGAN = Progress(outcome=Outcome("queued", rerun="never began"))


def prepare() -> None:
    """Call it in the agent's main thread, before any task runs."""
    prepare_to_start_jobs()
    # The supervisors inherit stderr, and must not keep the ssh session open.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(OSError):
        _folder.create()
        os.dup2(create_private(error_log(_folder), os.O_WRONLY | os.O_APPEND), 2)
        archive_old(_folder)


def start_jobs(name: str, host: str) -> None:
    """Keep one place in the queue for this list, for as long as it has jobs for this host."""
    refuse_if_killed_at_logout()
    waits = threading.Event()
    place = Place(on_wait=lambda _: waits.set())
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        stack.callback(place.leave)
        while want := call("want", name, host, None):
            asking = thread.submit(_acquire, want, place)
            is_wanted, recount_at = True, time.monotonic() + _SECONDS_BETWEEN_COUNTS
            try:
                while is_wanted and wait([asking], _SECONDS_BETWEEN_QUESTIONS).not_done:
                    trouble = place.fault or place.drain or ""
                    now = call("want", name, host, trouble if waits.is_set() else None)
                    if now and time.monotonic() < recount_at:
                        now = now._replace(sweep=want.sweep)
                    is_wanted = now == want
            finally:
                place.withdraw()
            if is_wanted or not asking.exception():
                _start(name, host, want.order, *asking.result())
            place.undo_withdrawal()
            place.keep_driver_until = time.monotonic() + 1
            waits.clear()


def _acquire(want: Want, place: Place) -> tuple[Grant, Request, Settings]:
    order, settings = want.order, load_settings()
    require_place(order.directory, want.paths)
    with _folder.explain_failures():
        _folder.create()
        # A host with a full disk must not take jobs that it cannot start.
        with tempfile.TemporaryFile(dir=_folder.path) as probe:
            probe.write(repr(order).encode())
    # Only the dispatcher knows whether all hosts have kept the job waiting for too long.
    request = parse_request(order.gpus, order.request, settings)._replace(timeout=None)
    environment = without_login(users_environment()) | order.environment
    environment |= context_variables(Site.of(settings, request.backend))
    claimant = Claimant(
        Command,
        proc.this_process(),
        environment,
        sweep=want.sweep,
        starts_process=True,
        program=want.program,
        may_requeue=order.requeue,
        is_submitted=True,
        mps_group=want.sweep.id if want.sweep and order.mps else None,
        set_aside=want.set_aside,
        last_choice=want.last_choice,
    )
    return acquire(request, claimant, settings, place), request, settings


def _start(
    name: str, host: str, order: Order, grant: Grant, request: Request, settings: Settings
) -> None:
    """The journal gives each attempt to one taker, and has it on the disk before this goes on."""
    claim_id = grant.record.id
    with _lock, contextlib.ExitStack() as undo:
        undo.callback(grant.files.release)
        if not (taken := call("take", name, host, order.request, claim_id, details_of(grant))):
            return
        command, variables = taken
        order = order._replace(
            environment=dict(grant.environment),
            shell=shell_for_lines(),
            inheritance=_inheritance | order.inheritance,
            job_variables=variables,
        )
        try:
            with _folder.explain_failures():
                submission = _folder.add_as(claim_id, order, command)
        except GpuSelectError:
            call("report", name, claim_id, b"", _NEVER_BEGAN)
            raise
        undo.pop_all()
        job = submission.jobs[claim_id]
        start = GrantedJob(job, job.revision, grant, request, settings)
        if trouble := _supervisors.start(submission, start):
            if job.attempt is None:
                call("report", name, claim_id, b"", _NEVER_BEGAN)
            raise GpuSelectError(trouble)


def follow_job(name: str, claim_id: str) -> None:
    """Report an attempt's output and its end, and then delete its record here."""
    if (offset := call("report", name, claim_id, b"", Progress())) is None:
        return
    if (submission := _open(claim_id)) is None:
        call("report", name, claim_id, b"", _NEVER_BEGAN)
        return
    job, told, nap = submission.jobs[claim_id], Progress(), 0.005
    while not told.outcome:
        with _lock:
            poller = select.poll()
            for pipe in _supervisors.pipes():
                poller.register(pipe, select.POLLIN)
            _supervisors.listen(dict(poller.poll(0)))
            _supervisors.look_after(submission)
        # The state is read before the log, so that an ended job's last output is never missed.
        progress, output = _progress(job), b""
        with contextlib.suppress(FileNotFoundError), open(submission.log(job), "rb") as log:
            output = os.pread(log.fileno(), _LONGEST_OUTPUT, offset)
        if len(output) == _LONGEST_OUTPUT:
            progress, nap = progress._replace(outcome=None), 0.0
        if output or progress != told:
            call("report", name, claim_id, output, told := progress)
            offset += len(output)
        time.sleep(0 if told.outcome else nap)
        nap = min(2 * nap or 0.005, _LONGEST_NAP)
    # What never started here stays forbidden here.
    if job.attempt:
        shutil.rmtree(submission.path, ignore_errors=True)


def _open(claim_id: str) -> Submission | None:
    """An earlier agent may still be about to start this job. After this call, it cannot."""
    with _lock, _folder.explain_failures():
        submission = _folder.open_or_forbid(claim_id)
        if submission and submission.queued and not submission.jobs[claim_id].attempt:
            submission.record("withdraw", jobs=[claim_id])
    return submission


def _progress(job: Job) -> Progress:
    if (attempt := job.attempt) is None:
        refusal = Outcome("failed", job.exit_status, job.reason)
        return Progress(outcome=refusal) if job.state == "failed" else _NEVER_BEGAN
    outcome = Outcome(*attempt.outcome) if attempt.outcome else None
    if outcome and job.state == "cancelled":
        # Somebody on this host has cancelled it, and that counts for more than its exit status.
        outcome = Outcome("cancelled", outcome.exit_status, job.reason or outcome.reason)
    process = attempt.process if attempt.has_begun else None
    ran = attempt.ended and attempt.ended - attempt.started
    return Progress(process, attempt.peak, outcome, ran)


def cancel_job(claim_id: str, reason: str | None) -> None:
    with _lock:
        submission = _folder.open(claim_id)
    if submission and submission.running:
        site = Site.of(load_usable_settings(), submission.order.request["backend"])
        with site.visit() as (folder, _):
            chosen = Chosen(submission, submission.jobs[claim_id])
            cancel([chosen], [], folder, site, reason)
    # The dispatcher asks again as soon as this has returned, until it has heard of the end.
    time.sleep(2 * _LONGEST_NAP)
