"""A job's processes are found wherever they went, and nobody else's are touched."""

import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from gpuselect._base import proc
from gpuselect._base.proc import send_signal
from gpuselect._base.records import ClaimRecord, Command
from gpuselect._claims.job_processes import processes_of, tag_process
from gpuselect._supervisor import ending
from gpuselect._supervisor.ending import end_jobs
from tests.support import Job

REPORT = "sh -c 'echo $$; exec sleep 600'"
ESCAPES = {
    "a child": f"{REPORT} &",
    "an orphan in its own session": f"(setsid {REPORT} &)",
    "an orphan with no environment": f"(env -i setsid {REPORT} &)",
    "one that ignores SIGTERM": f"(trap '' TERM; setsid {REPORT} &)",
}


def start(script):
    """A tagged job that runs the script, with its claim."""
    job, claim_id = Job("sh", "-c", f"read _; {script}\nread _"), os.urandom(4).hex()
    claim = ClaimRecord(claim_id, os.getuid(), Command(proc.find(job.pid)), ())
    tag_process(job.pid, claim)
    job.tell()
    return job, claim


@pytest.mark.parametrize("script", ESCAPES.values(), ids=ESCAPES)
def test_every_process_is_ended_and_no_other(script):
    (job, claim), (other, others_claim) = start(script), start(script)
    escaped, bystander = int(job.line()), int(other.line())
    assert {job.pid, escaped} <= {each.pid for each in processes_of(claim)}
    assert end_jobs([claim], grace=0.05) == []
    assert (proc.find(job.pid), proc.find(escaped)) == (None, None)
    assert proc.find(other.pid) and proc.find(bystander)
    end_jobs([others_claim], grace=0)


def test_a_stopped_job_gets_to_handle_sigterm():
    code = "import signal as s; s.signal(15, lambda *_: exit(7)); print(flush=True); input()"
    job, claim = start(f'exec {sys.executable} -c "{code}"')
    job.line()
    job.stop()
    end_jobs([claim], grace=60)
    assert job.finish().returncode == 7


def test_a_claim_cannot_name_the_process_of_another_user():
    _, claim = start("")
    assert processes_of(claim._replace(uid=os.getuid() + 1)) == []


def test_a_search_of_all_processes_leaves_out_only_the_kernels_threads():
    is_kernels = 0x00200000
    listed = proc.all_pids()
    assert {1, os.getpid()} <= set(listed)
    assert not any(each.flags & is_kernels for each in filter(None, map(proc.stat, listed)))


def test_a_later_process_with_the_same_pid_is_not_signalled():
    job, claim = start("")
    process = claim.process
    assert not send_signal(process._replace(start=process.start - 1), signal.SIGKILL)
    job.tell()
    assert job.finish().returncode == 0


def test_each_jobs_grace_counts_from_its_own_signal(monkeypatch):
    code = "import signal as s; s.signal(15, lambda *_: exit(7)); print(flush=True); input()"
    started = [start(f'exec {sys.executable} -c "{code}"') for _ in range(3)]
    for job, _ in started:
        job.line()
    # Reaching each job takes longer than the whole grace.
    now, late, ranks = time.monotonic, [], ending._ranks
    monkeypatch.setattr(ending, "_ranks", lambda each: late.append(100) or ranks(each))
    clock = SimpleNamespace(monotonic=lambda: now() + sum(late), sleep=time.sleep)
    monkeypatch.setattr(ending, "time", clock)
    end_jobs([claim for _, claim in started], grace=150)
    assert started[-1][0].finish().returncode == 7


def test_the_work_of_ending_jobs_grows_only_with_their_number(monkeypatch):
    reads, read = [], proc.read
    monkeypatch.setattr(proc, "read", lambda *file: reads.append(file) or read(*file))

    def reads_of_one_process(count):
        started = [start(REPORT) for _ in range(count)]
        pids = [int(job.line()) for job, _ in started]
        reads.clear()
        end_jobs([claim for _, claim in started], grace=60)
        return sum(pid == pids[-1] for pid, _ in reads)

    assert reads_of_one_process(40) < reads_of_one_process(2) + 30
