"""Following submitted jobs from outside, by reading their journals."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence

from gpuselect._messages import say_once
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_pause_note
from gpuselect._store.scan import read_claim
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.scripts import enclosing_scripts
from gpuselect._sweeps.selection import Chosen, by_submission
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.wake import ask_hosts_again, revive_dispatchers

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2
_SECONDS_BETWEEN_REVIVALS = 1.0


def follow(submissions: Sequence[Submission]) -> Iterator[None]:
    """Yield at once, and then again and again with the journals freshly read."""
    began = last_revival = time.monotonic()
    for submission in submissions:
        ask_hosts_again(submission)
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
        if submission.trouble and submission.ready:
            say_once(f"no job can start for now: {submission.trouble}")
        for host, trouble in submission.host_troubles.items():
            say_once(f"{host} is not used for now: {trouble}")
        for job in submission.in_doubt.values():
            assert job.attempt
            command = "cancel" if job.state == "cancelled" else "retry"
            say_once(
                f"job {job.id} waits until {job.attempt.host} says that it has ended there; "
                f"if you know that it has, run `gpuselect {command} --assume-ended {job.id}`"
            )
    tell_of_bad_gpus(unfinished)
    # The dispatcher cannot write down that the disk is full.
    if unfinished and (disk := shutil.disk_usage(unfinished[0].path)).total and not disk.free:
        say_once(
            f"the disk of {os.path.dirname(unfinished[0].path)} is full, so jobs cannot start and "
            "their ends cannot be recorded; free some space, and they will go on"
        )


def tell_of_bad_gpus(submissions: Sequence[Submission]) -> None:
    for each in submissions:
        hosts = each.host_results.set_aside(each.running.values())
        gpus = each.gpu_results.set_aside(each.running.values()).values()
        of_hosts = tuple(f"{host}:" for host in hosts)
        for name in (*hosts, *(f"GPU {name}" for name in gpus if not name.startswith(of_hosts))):
            say_once(
                f"{name} is set aside for sweep {each.id}, because its jobs failed at once "
                "there but not elsewhere; see `gpuselect jobs --failed` and `gpuselect doctor`"
            )


def shown_state(job: Job) -> str:
    """The journal calls a paused job running. Only its claim shows the difference."""
    if job.state == "running" and job.attempt and job.attempt.gpus and not job.attempt.host:
        with contextlib.suppress(OSError), Folder(job.attempt.claims_folder) as folder:
            claim = read_claim(folder, job.id, names.CLAIM)[0]
            note = claim and read_pause_note(folder, claim)
            if job.id + names.PAUSED in folder or (note and note.step):
                return "paused"
    return job.state


def note_reported(chosen: Iterable[Chosen]) -> None:
    """The user knows how these jobs ended, so a bare `wait` leaves them out."""
    scripts = enclosing_scripts()

    def is_news(submission: Submission, job: Job) -> bool:
        untold = {*submission.order.scripts}.intersection(scripts) - job.reported_to
        return not submission.order.is_archived and bool(untold or not job.is_reported)

    for submission, jobs in by_submission(each for each in chosen if is_news(*each)).items():
        # On a disk that cannot be written, the next `wait` just tells of them again.
        with contextlib.suppress(OSError):
            submission.record("reported", jobs=[job.id for job in jobs], scripts=scripts)
