"""A job's processes are found wherever they went, and nobody else's are touched."""

import os
import signal
import sys

import pytest

from gpuselect import _processes
from gpuselect._claims.job_processes import (
    JobIdentity,
    end_processes,
    find_processes,
    send_signal,
    tag_process,
)
from tests.support import Job

REPORT = "sh -c 'echo $$; exec sleep 600'"
ESCAPES = {
    "a child": f"{REPORT} &",
    "an orphan in its own session": f"(setsid {REPORT} &)",
    "an orphan with no environment": f"(env -i setsid {REPORT} &)",
    "one that ignores SIGTERM": f"(trap '' TERM; setsid {REPORT} &)",
}


def start(script):
    """A tagged job that runs the script, with its identity."""
    job, claim_id = Job("sh", "-c", f"read _; {script}\nread _"), os.urandom(4).hex()
    tag_process(job.pid, claim_id)
    job.tell()
    holders = frozenset([_processes.find(job.pid)])
    return job, JobIdentity(os.getuid(), frozenset([claim_id]), holders)


@pytest.mark.parametrize("script", ESCAPES.values(), ids=ESCAPES)
def test_every_process_is_ended_and_no_other(script):
    (job, identity), (other, others_identity) = start(script), start(script)
    escaped, bystander = int(job.line()), int(other.line())
    assert {job.pid, escaped} <= {each.pid for each in find_processes(identity)}
    assert end_processes([identity], grace=0.05) == []
    assert (_processes.find(job.pid), _processes.find(escaped)) == (None, None)
    assert _processes.find(other.pid) and _processes.find(bystander)
    end_processes([others_identity], grace=0)


def test_a_stopped_job_gets_to_handle_sigterm():
    code = "import signal as s; s.signal(15, lambda *_: exit(7)); print(flush=True); input()"
    job, identity = start(f'exec {sys.executable} -c "{code}"')
    job.line()
    job.stop()
    end_processes([identity], grace=60)
    assert job.finish().returncode == 7


def test_a_claim_cannot_name_the_process_of_another_user():
    _, identity = start("")
    assert find_processes(identity._replace(uid=os.getuid() + 1)) == []


def test_a_later_process_with_the_same_pid_is_not_signalled():
    job, identity = start("")
    (process,) = identity.holders
    assert not send_signal(process._replace(start=process.start - 1), signal.SIGKILL)
    job.tell()
    assert job.finish().returncode == 0
