"""The one way to end a job: SIGTERM in the right order, and SIGKILL after the grace time.

A program that saves its work on SIGTERM still needs its helpers, such as loader workers, or the
`tee` that it writes to. So it gets the signal first, and they get it once it has ended. A launcher
would signal its ranks and their helpers at once, so it too waits for the ranks.

Under MPS, a process that dies while it computes takes its neighbours with it. So one that will not
end by itself first loses its context.
"""

import contextlib
import functools
import json
import math
import os
import re
import signal
import time
from collections.abc import Collection, Iterable, Sequence

from gpuselect._base import proc
from gpuselect._base.helpers import take_name
from gpuselect._base.proc import as_user, send_signal
from gpuselect._base.records import ClaimRecord, Command, Process, Reservation, Shell
from gpuselect._claims.job_processes import SUPERVISOR_NAME, Membership, processes_by_job
from gpuselect._mps.control import ANY_GROUP, end_contexts, pipe_folders
from gpuselect._store.format import decode_claim

# The seconds between SIGTERM and SIGKILL when a job is cancelled.
CANCEL_GRACE = 10.0
# A killed process can stay for a while in the driver, or for ever on a dead file server.
_KILL_PATIENCE = 30.0
# A process that reads the job's output gets this long to write out the rest.
_FLUSH_TIME = 1.0
# These handle SIGTERM, but save nothing: PyTorch's loader workers die of it, `timeout` would pass
# it to all the helpers at once, and `srun` would kill its tasks.
_NOT_PROGRAMS = ("pt_data_worker", "timeout", "srun")
_SRUN_TASKS = "SLURM_STEP_NUM_TASKS"
# How many ranks torchrun, DeepSpeed, Open MPI, MPICH and srun would signal, as they tell each rank.
_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", _SRUN_TASKS)


def end_jobs(
    jobs: Sequence[ClaimRecord], grace: float, claims: Sequence[ClaimRecord] = ()
) -> list[Process]:
    """Returns the processes that could not be ended. `claims` has those inside the jobs.

    Each job's grace counts from its own first signal, however long the others took.
    """
    found, silent = processes_by_job(jobs, claims), set[str]()
    folders = {
        job.id: pipe_folders([job, *(c for c in claims if job.id in c.outer)], found[job.id])
        for job in jobs
    }
    # An MPS daemon may be slow to answer, so the jobs that need none go first.
    order = sorted(found, key=lambda key: bool(folders[key]))
    endings = {key: _JobEnding(grace, folders[key], silent) for key in order}
    survivors: set[Process] = set()
    nap = 0.002
    while any(found.values()):
        for key, ending in endings.items():
            if found.get(key) and not ending.advance(found[key]):
                survivors.update(found.pop(key))
        time.sleep(nap)
        began = time.monotonic()
        # Those that were found before are kept, as they may have been known only by a parent.
        found = processes_by_job([job for job in jobs if job.id in found], claims, known=found)
        # With many processes, searching must leave the processors to the jobs that are saving.
        nap = max(min(2 * nap, 0.05), min(2 * (time.monotonic() - began), 0.5))
    return _running(survivors)


def is_only_released(claim: ClaimRecord) -> bool:
    """A shell that somebody types in is not a job, and neither is all that they started there."""
    if not isinstance(claim.holder, Shell):
        return isinstance(claim.holder, Reservation)
    shell = claim.holder.process
    return proc.has_job_control(shell.pid) or shell in proc.lineage(os.getpid())


def as_job(process: Process) -> ClaimRecord:
    """A job that consists of this process and its descendants."""
    uid = proc.owner(process.pid)
    return ClaimRecord(f"pid {process.pid}", uid, Command(process), (), mps_group=ANY_GROUP)


def with_outsiders(job: ClaimRecord, processes: Sequence[Process]) -> list[ClaimRecord]:
    """The job, and one more for each of these processes that is not a part of it."""
    inside = Membership([job])
    return [job, *(as_job(each) for each in processes if not inside.claims_of(each.pid))]


def end_processes(processes: Sequence[Process], grace: float) -> list[Process]:
    """End a part of a job: these processes, and their descendants."""
    parents = {each: proc.stat(each.pid) for each in processes}
    pids = {each.pid for each in processes}
    tops = [each for each, found in parents.items() if found and found.parent not in pids]
    return end_jobs(list(map(as_job, tops)), grace)


def has_program(processes: Sequence[Process]) -> bool:
    """Whether any of these may want to save its work."""
    return any(map(_handles_sigterm, processes))


class _JobEnding:
    """Sends SIGTERM to one job's processes, each in its turn, and in the end SIGKILL."""

    def __init__(self, grace: float, folders: Sequence[str], silent: set[str]) -> None:
        self._grace = grace
        self._end_contexts = functools.partial(end_contexts, folders=folders, silent=silent)
        self._kill_at = math.inf
        self._waiting: set[Process] = set()
        self._readers: set[Process] = set()
        self._ranks: set[Process] = set()
        self._programs: list[Process] = []
        self._signalled: list[Process] = []
        self._last_busy = 0.0

    def advance(self, running: Sequence[Process]) -> bool:
        """Returns False once nothing more can be done about these processes."""
        if math.isinf(self._kill_at):
            if self._grace:
                self._begin(running)
            self._kill_at = time.monotonic() + self._grace
        if time.monotonic() < self._kill_at:
            self._signal_next(running)
            return True
        self._end_contexts(running)
        were_sent = [send_signal(each, signal.SIGKILL) for each in running]
        is_in_reach = any(were_sent) or not _running(running)
        return is_in_reach and time.monotonic() < self._kill_at + _KILL_PATIENCE

    def _begin(self, running: Sequence[Process]) -> None:
        self._waiting, self._readers = set(running), _output_readers(running)
        self._ranks, self._last_busy = _ranks(running), time.monotonic()
        # Tasks out of our reach get the signal from Slurm, and their `srun` then ends by itself.
        self._programs = signal_distant_tasks(running, self._ranks)
        self._signal_next(running)
        # A stopped process acts on SIGTERM only once it is continued.
        for process in running:
            send_signal(process, signal.SIGCONT)

    def _signal_next(self, running: Sequence[Process]) -> None:
        if _running(self._signalled):
            self._last_busy = time.monotonic()
        if not self._waiting or _running(self._programs):
            return
        # What a signalled process starts is part of its cleaning up, and is not disturbed.
        lineages = {each: set(proc.lineage(each.pid)) for each in running}
        waiting = [each for each in running if self._waiting & lineages[each]]
        due = [each for each in waiting if each not in self._readers]
        if time.monotonic() - self._last_busy > _FLUSH_TIME:
            due = waiting
        programs = set(filter(_is_program, due))
        ranks = {each for each in self._ranks if any(each in lineages[p] for p in programs)}
        programs -= {above for each in ranks for above in lineages[each] - {each}}
        self._programs = [each for each in programs if lineages[each] & programs == {each}]
        trapping = {each for each in self._ranks.intersection(due) if _handles_sigterm(each)}
        if trapping and not ranks:
            # Ranks that save in a shell's trap come before their launcher too.
            self._programs = list(trapping)
            due = [each for each in due if lineages[each] & trapping]
        elif self._programs:
            # A shell would go on to its next command, so it does not wait for its turn. One inside
            # a rank does wait, because its death would have the launcher end all ranks.
            spared = programs | self._ranks
            shells = (each for each in due if proc.is_shell(each.pid))
            due = self._programs + [each for each in shells if not lineages[each] & spared]
        self._waiting = set(waiting).difference(due)
        # A launcher passes the signal on, so it reaches the children of those that are due too.
        reached = (each for each in running if not lineages[each].isdisjoint(due))
        self._end_contexts(each for each in reached if not _handles_sigterm(each))
        # Parents come first, so that none of them acts on the death of its child.
        for process in sorted(due, key=lambda each: len(lineages[each])):
            send_signal(process, signal.SIGTERM)
            self._signalled.append(process)


def _handles_sigterm(process: Process) -> bool:
    return proc.has_signal(process.pid, signal.SIGTERM, "SigCgt", "SigBlk")


def _is_program(process: Process) -> bool:
    """A shell that handles SIGTERM is none, because it first waits for its child to end."""
    is_wrapper = proc.is_shell(process.pid)
    is_wrapper |= proc.program_name(process.pid) in _NOT_PROGRAMS
    return _handles_sigterm(process) and not is_wrapper


def _ranks(processes: Sequence[Process]) -> set[Process]:
    """The ranks of launches that are wholly here. Only their launcher can reach any others."""
    launches: dict[tuple[int, str], set[Process]] = {}
    for process in processes:
        environment, found = proc.environment(process.pid), proc.stat(process.pid)
        for name in environment.keys() & _RANK_COUNTS:
            if found and name not in proc.environment(found.parent):
                launches.setdefault((found.parent, environment[name]), set()).add(process)
    whole = (ranks for (_, count), ranks in launches.items() if count == str(len(ranks)))
    return set().union(*whole)


def _output_readers(processes: Sequence[Process]) -> set[Process]:
    """Those that read the others' output, but not a program as in `cat data | python train.py`."""
    stdin = {each: proc.link(each.pid, "fd/0") for each in processes}

    def reading(writers: Iterable[Process]) -> set[Process]:
        outputs = {proc.link(each.pid, f"fd/{at}") for each in writers for at in (1, 2)}
        return {
            each for each, file in stdin.items() if file.startswith("pipe:") and file in outputs
        }

    downstream = reading(filter(_handles_sigterm, processes))
    while further := reading(downstream) - downstream:
        downstream |= further
    return downstream | {each for each in reading(processes) if not _is_program(each)}


def _running(processes: Iterable[Process]) -> list[Process]:
    return [process for process in processes if proc.is_running(process)]


# Reaching the tasks of `srun` that are not among a job's processes, such as those on other nodes.
#
# `srun` answers SIGTERM by killing its tasks, so they could not save their work.

_PATIENCE = 3.0


def signal_distant_tasks(processes: Sequence[Process], ranks: Collection[Process]) -> list[Process]:
    """Have Slurm send SIGTERM to such tasks. Returns their launchers, which are to be waited for.

    `ranks` are those of the launches that are wholly here.
    """
    launchers = [each for each in processes if proc.program_name(each.pid) == "srun"]
    if not launchers:
        return []
    environments = (proc.environment(each.pid) for each in ranks)
    here = {f"{each.get('SLURM_JOB_ID')}.{each.get('SLURM_STEP_ID')}" for each in environments}
    host, signalled = re.escape(os.uname().nodename.partition(".")[0]), []
    for launcher in launchers:
        steps = _ask(launcher, "scontrol", "--oneliner", "show", "step") or ""
        step = re.search(rf"StepId=(\S+) .*SrunHost:Pid={host}(\.\S*)?:{launcher.pid}\b", steps)
        is_distant = step and step[1] not in here
        if step and is_distant and _ask(launcher, "scancel", "--signal=TERM", step[1]) is not None:
            signalled.append(launcher)
    return signalled


def _ask(launcher: Process, *command: str) -> str | None:
    """Run one of Slurm's commands as the launcher itself would. None if it fails."""
    import subprocess

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if (uid := proc.owner(launcher.pid)) is not None:
            output: str = subprocess.check_output(
                command,
                env=proc.environment(launcher.pid),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                errors="replace",
                timeout=_PATIENCE,
                **as_user(uid),
            )
            return output
    return None


# The process that ends a Python program which harms another claim. That program starts it.


def main(arguments: list[str]) -> None:
    """It is given the whole record, since the block may end before this process has started."""
    take_name(SUPERVISOR_NAME)
    claim_id, record, processes = arguments
    if claim := decode_claim(record.encode(), claim_id, os.geteuid()):
        end_jobs(
            with_outsiders(claim, list(map(Process._make, json.loads(processes)))), CANCEL_GRACE
        )
