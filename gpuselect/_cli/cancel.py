"""Withdraw waiting requests, and end running jobs with all their processes.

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

import argparse
import contextlib
import os
from collections.abc import Sequence

from gpuselect._claims.lookup import matching_id, refuse_if_not_own
from gpuselect._claims.planning import read_waiters
from gpuselect._cli import flags
from gpuselect._cli.users import read_user
from gpuselect._errors import GpuSelectError, UsageError
from gpuselect._messages import plural, say
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._sweeps.cancelling import cancel, cancellable, withdraw
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.other_folders import submissions_elsewhere
from gpuselect._sweeps.selection import Chosen, Index, all_jobs, split_ids
from gpuselect._sweeps.submission import Submission

_Live = ClaimRecord | Waiter


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def main(options: argparse.Namespace) -> int:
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
    uid = read_user(options)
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
    index = Index(submissions)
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
