"""The commands that stop or pause a job: `cancel`, `pause` and `resume`."""

import argparse
import contextlib
import math
import os
import time
from collections.abc import Sequence

from gpuselect._base.errors import GpuSelectError, UsageError
from gpuselect._base.messages import plural, say
from gpuselect._base.records import ClaimRecord, Waiter
from gpuselect._base.units import format_size, parse_duration
from gpuselect._claims.site import Site, matching_id, read_waiters, refuse_if_not_own
from gpuselect._claims.wording import name_holder
from gpuselect._cli import flags
from gpuselect._pausing.job import CannotPauseError, PausableJob, RestoreFailedError, open_job
from gpuselect._pausing.steps import bring_back, pause, resume, take_over
from gpuselect._supervisor.start import supervised
from gpuselect._sweeps.cancelling import cancel, cancellable, withdraw
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.selection import Chosen, JobIndex, all_jobs, split_ids, submissions_elsewhere

_CANCEL_HELP = """\
Withdraw waiting requests, and end running jobs with all their processes.

It works on requests of any kind. Processes get SIGTERM, and SIGKILL 10 s later. A reservation, or
the claim of an interactive shell, is only released. Root may cancel anyone's, by ID or with
--user. Without --user, --label and --all mean the caller's own.

examples:
  gpuselect cancel 3fa91c07 8b2
  gpuselect cancel --label lr-sweep
  gpuselect cancel --queued --label lr-sweep
  gpuselect cancel --all
  gpuselect cancel --user alice --reason "the disk is full"
"""

_Live = ClaimRecord | Waiter


def _add_cancel_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="IDs, or unique prefixes")
    parser.add_argument("--label", metavar="TEXT", help="all your requests with this label")
    parser.add_argument("--all", action="store_true", help="all your requests")
    parser.add_argument("--queued", action="store_true", help="only what has not started")
    parser.add_argument("-u", "--user", metavar="NAME|UID", help="all this user's; for root")
    parser.add_argument("--reason", metavar="TEXT", help="what the owner is told")
    parser.add_argument(
        "--assume-ended",
        action="store_true",
        help="do not wait for a silent host to end a lost job",
    )


def _cancel_command(options: argparse.Namespace) -> int:
    uid, reason = _read_user(options), flags.read_reason(options.reason)
    options.all |= (
        (options.queued or bool(options.user)) and not options.ids and options.label is None
    )
    if bool(options.ids) + (options.label is not None) + options.all != 1:
        raise UsageError("cancel needs to know what to end", "give one of IDs, --label and --all")
    site = flags.read_site(options)
    submissions: list[Submission] = []
    # Under `sudo`, the jobs folder may be another user's. Other requests can still be cancelled.
    if uid == os.geteuid():
        with own_folder() as jobs_folder, contextlib.suppress(OSError):
            submissions = jobs_folder.submissions()
    with site.visit() as (folder, contents):
        live: list[_Live] = [*cancellable(contents), *read_waiters(folder, contents)]
        is_for_anyone = options.ids and os.geteuid() == 0
        allowed = [each for each in live if is_for_anyone or each.uid == uid]
        known = {submission.id for submission in submissions}
        submissions += [
            each for each in submissions_elsewhere(allowed, uid) if each.id not in known
        ]
        if options.ids:
            _refuse_drains(split_ids(options.ids), contents.drains)
            jobs, requests = _named(split_ids(options.ids), submissions, live)
        else:
            jobs = [
                each for each in all_jobs(submissions, options.label) if not each.job.is_finished()
            ]
            requests = [each for each in allowed if options.all or each.label == options.label]
        if options.queued:
            count = withdraw(jobs, requests, folder, reason)
        else:
            count = len({*(each.job.id for each in jobs), *(each.id for each in requests)})
            cancel(jobs, requests, folder, site, reason, options.assume_ended)
    _refuse_to_leave_sweeps(requests, submissions)
    say(f"cancelled {plural(count, 'request')}" if count else "there was nothing to cancel")
    return 0


def _read_user(options: argparse.Namespace) -> int:
    uid = flags.read_user(options)
    if uid is None:
        return os.geteuid()
    if options.ids:
        raise UsageError("--user means all that user's requests", "leave it out, or the IDs")
    if os.geteuid() not in (0, uid):
        raise UsageError("only root can cancel another user's requests", "ask them, or use sudo")
    return uid


def _refuse_drains(ids: Sequence[str], drains: Sequence[ClaimRecord]) -> None:
    for drain in (each for each in drains if each.id in ids):
        raise UsageError(f"{drain.id} is a drain", f"end it with `gpuselect release {drain.id}`")


def _refuse_to_leave_sweeps(requests: Sequence[_Live], submissions: Sequence[Submission]) -> None:
    sweeps = {each.sweep.id for each in requests if each.sweep and each.sweep.queued > 1}
    if left := sweeps - {submission.id for submission in submissions}:
        raise GpuSelectError(
            f"the queued jobs of sweep {', '.join(sorted(left))} cannot be found from here, and "
            "will still run",
            "cancel them from the shell or container that submitted them",
        )


def _named(
    ids: Sequence[str], submissions: Sequence[Submission], live: Sequence[_Live]
) -> tuple[list[Chosen], list[_Live]]:
    """Every ID is checked before anything is cancelled."""
    jobs: list[Chosen] = []
    requests: list[_Live] = []
    others: dict[str, list[_Live]] = {}
    for each in live:
        for name in filter(None, (each.id, each.sweep and each.sweep.id)):
            others.setdefault(name, []).append(each)
    index = JobIndex(submissions)
    for text in ids:
        found = matching_id(text, others, index.ids)
        if found is None:
            raise UsageError(
                f"there is no job, claim or waiting request {text!r}",
                "it may have ended, see `gpuselect status` and `gpuselect jobs`",
            )
        submitted = index.jobs_with(found)
        jobs += (unfinished := [each for each in submitted if not each.job.is_finished()])
        if submitted and not unfinished:
            say(f"{found} has already ended")
        for request in () if submitted else others[found]:
            refuse_if_not_own(request, "cancel")
            requests.append(request)
    return jobs, requests


# gpuselect pause

_PAUSE_HELP = """\
Move a job's GPU memory to host memory, stop the job, and free its GPUs for others.

The job loses no work, and stays paused until `gpuselect resume`. A job that is not known to come
back is left running, and the reason is given.

examples:
  gpuselect pause 3fa91c07
  gpuselect resume 3fa91c07
"""


def _add_pause_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `gpuselect status` shows it, or its start")


def _pause_command(options: argparse.Namespace) -> int:
    site = flags.read_site(options)
    claim = find_own_claim(options.id, "pause", site)
    with open_job(claim, site) as job, supervised(claim, site), take_over(job):
        if job.note.step == "failed":
            raise RestoreFailedError(claim.id)
        if job.is_set_aside and job.note.step is None:
            say(f"claim {claim.id} is paused already, together with claim {claim.outer[-1]}")
            return 0
        if job.note.step and not job.is_set_aside and job.take_back():
            # An earlier pause or resume was cut off, and the simplest way on is to start afresh.
            bring_back(job)
        if not job.is_set_aside:
            _pause(job)
        else:
            is_notebook = job.note.resumed_by == "cell"
            job.write(step="paused", resumed_by="cell" if is_notebook else "owner")
        size = format_size(job.note.host_memory or 0)
    say(f"paused, with {size} in host memory; bring it back with `gpuselect resume {claim.id}`")
    return 0


def _pause(job: PausableJob) -> None:
    is_idle_notebook = job.note.preemptible and not job.claim.preemptible
    try:
        pause(job, "cell" if is_idle_notebook else "owner")
    except CannotPauseError as error:
        if math.isinf(error.lasts):
            job.write(refusal=error.obstacle)
        raise


# gpuselect resume

_RESUME_HELP = """\
Wait for the GPUs that a paused job had, and bring the job back onto them.

If the wait is interrupted, the job stays paused. This also mends a pause or a resume that was cut
off by a kill.

examples:
  gpuselect resume 3fa91c07
  gpuselect resume 3fa9 --timeout 10m
"""


def _add_resume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `gpuselect status` shows it, or its start")
    parser.add_argument(
        "--timeout", metavar="TIME", help="longest wait: 30s, 10m; 0 never waits (default: wait)"
    )


def _resume_command(options: argparse.Namespace) -> int:
    site = flags.read_site(options)
    timeout = None if options.timeout is None else parse_duration(options.timeout)
    claim = find_own_claim(options.id, "resume", site)
    with open_job(claim, site) as job, supervised(claim, site), take_over(job, timeout):
        if job.is_set_aside and job.note.step is None:
            outer = claim.outer[-1]
            raise UsageError(f"claim {claim.id} is paused with claim {outer}", "resume that one")
        if job.note.step is None:
            say(f"claim {claim.id} is not paused")
            return 0
        resume(job, timeout)
    say(f"claim {claim.id} has resumed")
    return 0


# Finding the claim that `gpuselect pause` or `gpuselect resume` is to act on.

_SECONDS_TO_PUT_BACK = 1.0


def find_own_claim(typed: str, action: str, site: Site) -> ClaimRecord:
    # If a cleaner has just taken a paused job's files, its supervisor is about to put them back.
    deadline = time.monotonic() + _SECONDS_TO_PUT_BACK * (action == "resume")
    while (found := site.find(typed)) is None or found.uid is None:
        if time.monotonic() >= deadline:
            break
        time.sleep(0.1)
    if found is None:
        raise UsageError(_why_not_found(typed, action))
    if found.uid != os.geteuid():
        raise UsageError(
            f"{found.id} belongs to {name_holder(found)}", f"only they can {action} it"
        )
    if not isinstance(found, ClaimRecord):
        raise UsageError(
            f"{found.id} is a waiting request, and has not started",
            f"to withdraw it, use `gpuselect cancel {found.id}`",
        )
    return found


def _why_not_found(typed: str, action: str) -> str:
    with own_folder() as folder:
        submissions = folder.submissions()
    if found := matching_id(typed, JobIndex(submissions).ids):
        if any(found in each.jobs for each in submissions):
            return f"{found} is a submitted job that has no claim now; see `gpuselect jobs`"
        return f"{found} is a sweep; {action} its jobs, whose IDs `gpuselect jobs` lists"
    return f"there is no claim {typed!r}; it may have ended, see `gpuselect status`"


SUBCOMMANDS = {
    "cancel": flags.Subcommand(_CANCEL_HELP, _add_cancel_arguments, _cancel_command),
    "pause": flags.Subcommand(_PAUSE_HELP, _add_pause_arguments, _pause_command),
    "resume": flags.Subcommand(_RESUME_HELP, _add_resume_arguments, _resume_command),
}
