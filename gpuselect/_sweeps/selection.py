"""Finding submitted jobs, and following them from outside."""

import contextlib
import os
import pwd
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.config import FILE_VARIABLE, MACHINE_VARIABLE, VARIABLES, jobs_path
from gpuselect._base.errors import UsageError
from gpuselect._base.messages import say_once
from gpuselect._base.proc import acting_as
from gpuselect._base.records import ClaimRecord, Waiter
from gpuselect._claims.job_processes import DISPATCHER_NAME
from gpuselect._claims.site import matching_id
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_pause_note
from gpuselect._store.scan import read_claim
from gpuselect._sweeps.context import enclosing_scripts
from gpuselect._sweeps.folder import RECENT_DAYS, JobsFolder
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.wake import ask_hosts_again, revive_dispatchers

# Choosing among a user's submitted jobs by ID or label.


class Chosen(NamedTuple):
    submission: Submission
    job: Job

    def log(self) -> str:
        return self.submission.log(self.job)


def all_jobs(submissions: Iterable[Submission], label: str | None = None) -> list[Chosen]:
    return [
        Chosen(submission, job)
        for submission in submissions
        if label is None or submission.label == label
        for job in submission.jobs.values()
    ]


def with_label(submissions: Iterable[Submission], label: str) -> list[Chosen]:
    if chosen := all_jobs(submissions, label):
        return chosen
    raise UsageError(f"you have no job labelled {label!r}", "see `gpuselect jobs`")


def labelled(folder: JobsFolder, label: str) -> list[Chosen]:
    """The recent jobs with this label or, if there are none, the old ones."""
    recent = all_jobs(folder.submissions(), label)
    return recent or with_label(folder.submissions(with_old=True), label)


def refuse_archived(chosen: Iterable[Chosen]) -> None:
    for submission, job in chosen:
        if submission.order.is_archived:
            raise UsageError(
                f"job {job.id} ended more than {RECENT_DAYS} days ago, and its environment is no "
                "longer kept",
                "submit it again",
            )


def no_such_job(typed: str) -> str:
    return f"you have no submitted job {typed!r}; see `gpuselect jobs --all`"


class JobIndex:
    """Finds jobs by the IDs that users type. A sweep's ID stands for all its jobs."""

    def __init__(self, submissions: Iterable[Submission]) -> None:
        self.ids = {each: one for one in submissions for each in (one.id, *one.jobs)}

    def jobs_with(self, whole_id: str | None) -> list[Chosen]:
        if whole_id is None or (submission := self.ids.get(whole_id)) is None:
            return []
        job = submission.jobs.get(whole_id)
        return [Chosen(submission, job)] if job else all_jobs([submission])

    def find(self, typed: str, why_not: Callable[[str], str] = no_such_job) -> list[Chosen]:
        if found := self.jobs_with(matching_id(typed, self.ids)):
            return found
        raise UsageError(why_not(typed))


def split_ids(texts: Iterable[str]) -> list[str]:
    """IDs are separated by commas or white space, as `submit` prints them."""
    ids = []
    for text in texts:
        if not (words := text.replace(",", " ").split()):
            raise UsageError(
                f"{text!r} holds no ID",
                "if it is the output of `gpuselect submit`, that has failed",
            )
        ids += words
    return list(dict.fromkeys(ids))


def find_jobs(
    folder: JobsFolder, texts: Iterable[str], why_not: Callable[[str], str] = no_such_job
) -> list[Chosen]:
    """The jobs that these IDs or prefixes stand for, each once."""
    typed = split_ids(texts)
    index = JobIndex(folder.submissions_for(typed))
    return list({each.job.id: each for one in typed for each in index.find(one, why_not)}.values())


def by_submission(chosen: Iterable[Chosen]) -> dict[Submission, list[Job]]:
    groups: dict[Submission, list[Job]] = {}
    for submission, job in chosen:
        groups.setdefault(submission, []).append(job)
    return groups


# Finding submitted jobs outside the caller's jobs folder: other users', or another shell's.

# A dispatcher with other values of these works on other GPUs, or in another claims folder.
_SAME_CLAIMS = (VARIABLES["dir"], FILE_VARIABLE, MACHINE_VARIABLE)


def submissions_elsewhere(requests: Sequence[ClaimRecord | Waiter], user: int) -> list[Submission]:
    """The unfinished submissions of this user, and of the folders that these requests come from.

    The environment of a job, or that of its dispatcher, says where its folder is.
    """
    places = {
        (request.uid, jobs_path(environment))
        for request in requests
        if request.uid is not None and request.process and proc.is_running(request.process)
        for each in proc.lineage(request.process.pid)
        if proc.owner(each.pid) == request.uid and (environment := proc.environment(each.pid))
    }
    served = {(user, path) for path in folders_in_use(user)}
    if user != os.geteuid():
        # After a reboot no dispatcher runs, and their next command would start one.
        with contextlib.suppress(KeyError):
            served.add((user, jobs_path({"HOME": pwd.getpwuid(user).pw_dir})))
    ids = {request.id for request in requests}
    submissions: list[Submission] = []
    for uid, path in (places | served) - {(os.geteuid(), jobs_path(os.environ))}:
        with contextlib.suppress(OSError), acting_as(uid):
            folder = JobsFolder(path)
            folder.check_owner()
            found = list(filter(None, map(folder.open, folder.unfinished())))
            if (uid, path) in served or any(ids & each.jobs.keys() for each in found):
                submissions += found
    return submissions


def folders_in_use(uid: int) -> set[str]:
    """The jobs folders of this user's running dispatchers."""
    environments = (
        proc.environment(pid)
        for pid in proc.all_pids()
        if proc.program_name(pid) == DISPATCHER_NAME and proc.owner(pid) == uid
    )
    # Another user may have read another site file.
    names = _SAME_CLAIMS if uid == os.geteuid() else (VARIABLES["dir"],)
    return {
        jobs_path(each)
        for each in environments
        if each and all(each.get(name) == os.environ.get(name) for name in names)
    }


# Following submitted jobs from outside, by reading their journals.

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


# How far a set of jobs has come, and how long the rest will take.

_ORDER = ("done", "failed", "lost", "cancelled", "running", "paused", "queued")


def describe_counts(states: Counter[str], always: Sequence[str] = ()) -> str:
    """Such as "12 done, 1 failed, 4 running"."""
    return ", ".join(f"{states[each]} {each}" for each in _ORDER if states[each] or each in always)


def time_left(sweeps: Iterable[Sequence[Job]], now: float) -> float | None:
    """Assumes that a sweep's jobs are like those that are done, and that as many run as now.

    None where there is nothing to go by, or the running jobs have proved that wrong.
    """
    # For each running job, the seconds until it has run as long as usual. Negative after that.
    to_go: list[float] = []
    queued = 0.0
    for jobs in (each for each in sweeps if not all(job.is_finished() for job in each)):
        attempts = [(job.state, job.attempt) for job in jobs if job.attempt]
        took = [e.ended - e.started for state, e in attempts if state == "done" and e.ended]
        if not took or any(job.is_held for job in jobs):
            return None
        usual = fmean(took)
        to_go += (usual - (now - each.started) for state, each in attempts if state == "running")
        queued += usual * sum(job.state == "queued" for job in jobs)
    if not to_go:
        return None
    seconds = max(*to_go, (sum(max(0.0, each) for each in to_go) + queued) / len(to_go))
    return seconds if seconds >= max(1.0, -min(to_go)) else None
