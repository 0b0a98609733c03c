"""Who gets SIGTERM when, and what is left once a job is over."""

import os
import shlex
import signal
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from gpuselect._base import proc
from gpuselect._supervisor.ending import as_job
from gpuselect._supervisor.job_stderr import JobStderr
from tests.supervisor.helpers import SAVER, Held, use
from tests.support import GIB, Job, cli, holder, output, status, waiter
from tests.sweeps.helpers import UNTIL_GO, jobs, lines_of, states, stored, submit, until

AGENT = "env -C / setsid -f sleep 600 >/dev/null"
PYTHON = shlex.quote(sys.executable)
# It closes the claim's files, as `subprocess` does, and writes its PID.
DETACHED = f"""{PYTHON} -c "import subprocess; \
print(subprocess.Popen(['sleep', '600']).pid, file=open('pids', 'a'))" """


@pytest.mark.parametrize(
    "line",
    [
        f"{SAVER} | gzip >packed; touch next",
        f"yes | {SAVER} | cat | gzip >packed && touch next",
        f"exec > >(gzip >packed); {SAVER}; touch next",
        f"timeout 600 {SAVER} | gzip >packed",
        f"""{PYTHON} -c "import subprocess as s; s.run('{SAVER}'.split())" | gzip >packed""",
        "trap 'sleep 0.1; echo saved; exit' TERM; exec > >(gzip >packed); echo $$ >pids; sleep 600",
    ],
    ids=["a compressor", "a long pipe", "a substitution", "timeout", "a launcher", "a trap"],
)
def test_the_checkpoint_gets_through_and_the_shell_does_not_go_on(line):
    Job("gpuselect", "run", "--", "bash", "-c", line)
    until(lambda: lines_of("pids"))
    output(cli("cancel", "--all"))
    assert (output(Job("zcat", "packed").finish()), Path("next").exists()) == ("saved", False)


@pytest.mark.parametrize("rank", [SAVER, f"sh -c '{SAVER}; :'"], ids=["plain", "in a shell"])
@pytest.mark.parametrize("launcher", ["{}", "gpuselect mpirun --mpirun={}"])
def test_ranks_save_before_their_launcher_is_signalled(mpi, launcher, rank):
    (job_id,) = submit(lines=[f"{launcher.format(mpi.path)} -n 2 {rank}"])
    until(lambda: len(lines_of("pids")) == 2)
    output(cli("cancel", job_id))
    assert output(cli("logs", job_id)).count("saved") == 2


def test_cancel_finds_a_daemon_that_an_inner_run_has_left():
    daemon = "(env -i setsid sh -c 'echo $$ >pids; exec sleep 600' >/dev/null 2>&1 &)"
    started = f"{PYTHON} -c 'import os, sys; os.closerange(3, 99); os.system(sys.argv[1])'"
    job = Held("run", f"gpuselect run -- {started} {shlex.quote(daemon)}; sleep 600")
    until(lambda: len(status()["claims"]) == 1)
    output(cli("cancel", job.claim()["id"]))
    assert not proc.find(job.pid)


def test_cancel_spares_the_attempt_that_a_later_retry_starts():
    (job_id,) = submit(lines=[f"trap 'touch told; {UNTIL_GO}; exit' TERM; echo >>runs; sleep 600"])
    until(lambda: lines_of("runs"))
    cancel = Job("gpuselect", "cancel", job_id)
    until(Path("told").exists)
    cancel.stop()
    Path("go").touch()
    until(lambda: states() == ["cancelled"])
    output(cli("retry", job_id))
    until(lambda: len(lines_of("runs")) == 2)
    cancel.signal(signal.SIGCONT)
    output(cancel.finish())
    assert proc.is_running(stored()[job_id].attempt.process)


@pytest.mark.parametrize("worker", [DETACHED, "sleep 600 & echo $! >pids"])
def test_what_a_failed_job_leaves_is_ended_before_the_next_starts(gpus, worker):
    after = "kill -0 $(cat pids) 2>/dev/null && touch overlap; :"
    first, _ = submit("--min-free=1G", lines=[f"{worker}\\\n; {UNTIL_GO}; exit 1", after])
    use(gpus, int(until(lambda: lines_of("pids"))[0]), 60 * GIB)
    Path("go").touch()
    cli("wait")
    assert ([job["exit_status"] for job in jobs()], Path("overlap").exists()) == ([1, 0], False)
    assert "what it has left is being ended" in output(cli("logs", first))


@pytest.mark.exhaustive
def test_what_a_job_leaves_idle_and_off_the_gpu_goes_on():
    submit("--wait", lines=[f"{DETACHED}; exit 0"])
    (pid,) = map(int, lines_of("pids"))
    assert proc.find(pid)
    os.kill(pid, signal.SIGKILL)


def test_work_in_the_background_of_a_successful_line_is_not_cut_short(gpus):
    (job_id,) = submit(lines=[f"({UNTIL_GO}; touch finished) & echo $! >pids"])
    use(gpus, int(until(lambda: lines_of("pids"))[0]), GIB)
    until(lambda: stored()[job_id].attempt.peak)
    assert states() == ["running"]
    Path("go").touch()
    assert (cli("wait").returncode, Path("finished").exists()) == (0, True)


def test_a_job_that_succeeded_is_done_although_an_agent_kept_its_claim():
    submit("--time=0.5s", "--retries=2", "--wait", lines=[f"{AGENT}; echo >>runs"])
    assert (states(), lines_of("runs")) == (["done"], [""])


def test_a_paused_job_whose_gpu_is_taken_still_gets_its_grace_time():
    job = Held("run", preemptible=True)
    claim_id, other = job.claim()["id"], holder()
    output(cli("cancel", claim_id))
    assert (lines_of("checkpoint"), other.process.poll()) == (["saved"], None)


def test_a_hook_script_that_is_cancelled_hands_over():
    job, next_job = Held("hook"), waiter()
    output(cli("cancel", job.claim()["id"]))
    assert next_job.line() == "0"


def test_a_supervisor_that_can_start_no_thread_still_closes_the_jobs_stderr(monkeypatch):
    reading, writing = os.pipe2(os.O_NONBLOCK)
    process = proc.this_process()
    stderr = JobStderr(writing, as_job(process), process, is_kept=True)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError))
        stderr.tell("time is up")
    stderr.close()
    with open(reading, "rb", buffering=0) as pipe:
        assert pipe.read() == b""
