"""The process that pauses or resumes a job is killed at each of its steps."""

import itertools
import shlex
import signal

import pytest

from gpuselect._claims.wording import pause_trouble
from gpuselect._store.folder import Folder
from gpuselect._store.scan import scan
from tests.pausing.helpers import PROGRAM, id_of, is_stopped, start, steps, works
from tests.samples import ROOT
from tests.support import Job, cli, mask_for, output, python, until

pytestmark = pytest.mark.exhaustive


def killed_at(number, *arguments):
    code = f"from tests.pausing.saboteur import *; exit(run_command({arguments}, {number}))"
    return python(code, cwd=ROOT)


@pytest.mark.parametrize("victim", ["pause", "resume"])
def test_resume_finishes_whatever_a_kill_leaves(gpu, claims_dir, victim):
    job = Job("gpuselect", "run", "--", "sh", "-c", f"{shlex.join(map(str, PROGRAM))} 1; exit")
    worker, claim_id = int(job.line()), id_of(job)
    for number in itertools.count(1):
        if victim == "resume":
            output(cli("pause", claim_id))
        if killed_at(number, victim, claim_id).returncode != -signal.SIGKILL:
            break
        with Folder(str(claims_dir)) as folder:
            contents = scan(folder)
        if contents.paused:
            assert steps(gpu)[-1] == "Checkpoint"
        elif is_stopped(job.pid) or is_stopped(worker):
            assert "interrupted" in pause_trouble(*contents.claims).cause
        output(cli("resume", claim_id))
        assert works(job)
        assert not is_stopped(job.pid)
        assert [each.name for each in claims_dir.glob("*.claim")] == [f"{claim_id}.claim"]
    assert number > 10


def test_a_kill_in_the_middle_of_a_checkpoint_is_named_and_mended(gpu):
    job = start()
    claim_id = id_of(job)
    gpu.stalled = "cuCheckpointProcessCheckpoint"
    gpu.save()
    pause = Job("gpuselect", "pause", claim_id)
    until(lambda: steps(gpu))
    pause.kill()
    gpu.stalled = None
    gpu.save()
    for report in ("status", "doctor"):
        assert "pausing it was interrupted" in " ".join(cli(report).stdout.split())
    assert mask_for() == 75
    output(cli("resume", claim_id))
    assert works(job)
