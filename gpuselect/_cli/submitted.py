"""What the commands for submitted jobs share: finding the jobs, and following them."""

import argparse
import contextlib
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence

from gpuselect._claims.lookup import find_by_id, matching_id
from gpuselect._errors import UsageError
from gpuselect._messages import say_once
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_pause_note
from gpuselect._store.scan import read_claim
from gpuselect._sweeps.folder import KEPT_DAYS, JobsFolder
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.location import JOBS_VARIABLE, jobs_path
from gpuselect._sweeps.other_folders import own_folders_in_use
from gpuselect._sweeps.selection import Chosen, jobs_with_id, submitted_ids
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.wake import revive_dispatchers

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2
_SECONDS_BETWEEN_REVIVALS = 1.0


@contextlib.contextmanager
def own_folder() -> Iterator[JobsFolder]:
    folder = JobsFolder(jobs_path(os.environ))
    with folder.explain_failures():
        yield folder


def find_jobs(
    submissions: Sequence[Submission], ids: Sequence[str], options: argparse.Namespace
) -> list[Chosen]:
    """The jobs that these IDs or prefixes stand for, each once."""
    chosen: dict[str, Chosen] = {}
    for text in ids:
        if not (found := jobs_with_id(submissions, matching_id(text, *submitted_ids(submissions)))):
            raise UsageError(_why_not_found(text, options))
        chosen |= {each.job.id: each for each in found}
    return list(chosen.values())


def _why_not_found(text: str, options: argparse.Namespace) -> str:
    from gpuselect._claims.planning import read_waiters, visit
    from gpuselect._claims.wording import name_holder
    from gpuselect._config import load_usable_settings
    from gpuselect._devices.backend import find_backend

    settings = load_usable_settings(options.machine)
    with visit(find_backend(options.backend, settings.machine), settings) as (folder, contents):
        other = find_by_id(
            text, [*contents.claims, *contents.paused, *read_waiters(folder, contents)]
        )
    if other is None:
        return (
            f"you have no submitted job {text!r}; see `gpuselect jobs`, which keeps jobs for "
            f"{KEPT_DAYS} days"
        )
    if other.uid != os.geteuid():
        return f"{other.id} belongs to {name_holder(other)}; only they can see their submitted jobs"
    return f"{other.id} is yours, but not a submitted job; see `gpuselect status`"


def refuse_if_submitted(text: str, live: Sequence[ClaimRecord | Waiter], wanted: str) -> None:
    """For a command that has found no claim with this ID, and needs one of the `wanted` kind."""
    submissions = []
    with own_folder() as folder, contextlib.suppress(PermissionError):
        submissions = folder.submissions()
    sweeps = {each.sweep.id for each in live if each.sweep}
    if found := matching_id(text, sweeps, *submitted_ids(submissions)):
        raise UsageError(
            f"{found} is {'a sweep' if found in sweeps else 'a submitted job'}, not {wanted}; "
            f"see `gpuselect jobs`, or end it with `gpuselect cancel {found}`"
        )


def follow(submissions: Sequence[Submission]) -> Iterator[None]:
    """Yield at once, and then again and again with the journals freshly read."""
    began = last_revival = time.monotonic()
    while True:
        work_began = time.process_time()
        yield
        # Look often at first, and never spend more than a tenth of the time on looking.
        pause = min(_LONGEST_PAUSE, _SHORTEST_PAUSE + (time.monotonic() - began) / 50)
        time.sleep(max(pause, min(2.0, 10 * (time.process_time() - work_began))))
        if time.monotonic() - last_revival > _SECONDS_BETWEEN_REVIVALS:
            last_revival = time.monotonic()
            revive_dispatchers()
        for submission in submissions:
            if not submission.is_finished():
                submission.refresh()


def tell_of_trouble(submissions: Sequence[Submission]) -> None:
    """Say once what keeps the dispatcher from going on."""
    unfinished = [each for each in submissions if not each.is_finished()]
    for submission in unfinished:
        if submission.trouble and submission.queued:
            say_once(f"no job can start for now: {submission.trouble}")
    # The dispatcher cannot write down that the disk is full.
    if unfinished and (disk := shutil.disk_usage(unfinished[0].path)).total and not disk.free:
        say_once(
            f"the disk of {os.path.dirname(unfinished[0].path)} is full, so jobs cannot start and "
            "their ends cannot be recorded; free some space, and they will go on"
        )


def shown_state(job: Job) -> str:
    """The journal calls a paused job running. Only its claim shows the difference."""
    if job.state == "running" and job.attempt:
        with contextlib.suppress(OSError), Folder(job.attempt.claims_folder) as folder:
            claim = read_claim(folder, job.id, names.CLAIM)[0]
            note = claim and read_pause_note(folder, claim)
            if job.id + names.PAUSED in folder or (note and note.step):
                return "paused"
    return job.state


def tell_of_other_folders() -> None:
    """Another shell may have had another HOME or XDG_STATE_HOME."""
    for path in sorted(own_folders_in_use() - {jobs_path(os.environ)}):
        setting = f"{JOBS_VARIABLE}={shlex.quote(os.path.dirname(path))}"
        say_once(f"you have unfinished jobs in another jobs folder; to see them, set {setting}")


def how_it_ended(job: Job) -> str:
    return job.reason or f"exit status {job.exit_status}"
