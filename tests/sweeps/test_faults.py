"""Whichever of gpuselect's processes is killed, no job is lost and none runs twice."""

import json
import os
import sys
from pathlib import Path

import pytest

from gpuselect._base.config import jobs_path
from tests.samples import ROOT
from tests.support import cli, mask_for, output, run, wait_for_exit
from tests.sweeps.helpers import (
    UNTIL_GO,
    dispatchers,
    jobs,
    kill,
    lines_of,
    states,
    stored,
    submit,
    until,
)

pytestmark = pytest.mark.exhaustive

LINES = [f"echo a >>runs; {UNTIL_GO}; exit 3", "echo b >>runs"]


def start_two():
    """The attempt of the first job, which is running while the second waits."""
    first, _ = submit(lines=LINES)
    until(lambda: lines_of("runs"))
    return stored()[first].attempt


def test_a_kill_before_each_change_in_turn(one_gpu):
    steps = run(sys.executable, "-m", "tests.sweeps.saboteur", PYTHONPATH=ROOT)
    assert int(output(steps).split()[-1]) > 50


@pytest.mark.parametrize(
    ("victims", "end"),
    [
        ("dispatcher", ("failed", 3)),
        ("shell", ("failed", 3)),
        ("supervisor", ("failed", 3)),
        ("dispatcher and shell", ("failed", 3)),
        ("dispatcher and supervisor", ("failed", 3)),
        ("supervisor and shell", ("lost", None)),
    ],
)
def test_a_running_job_goes_on_and_keeps_its_gpu(one_gpu, victims, end):
    attempt = start_two()
    (dispatcher,) = dispatchers()
    pids = {
        "dispatcher": dispatcher,
        "shell": attempt.shell.pid,
        "supervisor": attempt.supervisor.pid,
    }
    kill(*(pids[each] for each in victims.split(" and ")))
    assert (mask_for(), states()) == (75, ["running", "queued"])
    Path("go").touch()
    until(lambda: states()[1] == "done")
    until(lambda: states()[0] != "running")
    assert [(job.state, job.exit_status) for job in stored().values()] == [end, ("done", 0)]
    assert lines_of("runs") == ["a", "b"]
    assert [Path(job["log"]).read_text() for job in jobs()] == ["", ""]


def test_an_exit_status_is_kept_while_no_dispatcher_runs(one_gpu):
    attempt = start_two()
    kill(*dispatchers())
    Path("go").touch()
    wait_for_exit(attempt.supervisor.pid)
    assert states() == ["failed", "queued"]
    assert jobs()[0]["exit_status"] == 3
    until(lambda: states() == ["failed", "done"])


def test_after_a_reboot_running_jobs_are_lost_and_can_be_retried(one_gpu):
    attempt = start_two()
    kill(*dispatchers(), attempt.supervisor.pid, attempt.shell.pid, attempt.process.pid)
    (journal,) = Path(jobs_path(os.environ)).glob("*/journal.jsonl")
    journal.write_text(journal.read_text().replace(attempt.process.space[:36], "an-earlier-boot"))
    Path("go").touch()
    assert "the machine restarted" in cli("wait").stderr
    assert states() == ["lost", "done"]
    output(cli("retry", "--failed"))
    until(lambda: states() == ["failed", "done"])
    assert lines_of("runs") == ["a", "b", "a"]


def test_a_broken_site_file_fails_no_job(one_gpu):
    start_two()
    site = Path(os.environ["GPUSELECT_CONFIG"])
    site.write_text("policy = ")
    Path("go").touch()
    until(lambda: states() == ["failed", "done"])


def test_on_a_full_disk_no_status_is_lost_and_a_job_can_be_ended(machine, in_namespaces):
    machine("pcie-server")
    script = f"""
        mkdir jobs; mount -t tmpfs -o size=256k jobs jobs
        ids=($(printf '%s\\n' 'echo >>runs; {UNTIL_GO}' 'echo >>runs; sleep 600' |
            gpuselect submit -f -))
        until [ "$(wc -l <runs)" = 2 ]; do sleep 0.05; done
        cat /dev/zero >jobs/filling
        yes '' >>$(echo jobs/*/*/journal.jsonl)
        touch go
        gpuselect cancel ${{ids[1]}}
        gpuselect jobs >/dev/null
        rm jobs/filling
        gpuselect wait
        gpuselect jobs --json
    """
    result = run(*in_namespaces, "bash", "-c", script)
    assert [job["exit_status"] for job in json.loads(result.stdout)["jobs"]] == [0, 143]
    assert "free some space and cancel again" in result.stderr
    assert "is full, so jobs cannot start" in result.stderr
