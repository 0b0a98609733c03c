"""Seeing why jobs failed, and what else is shown of them."""

import json
import os
import sys
from pathlib import Path

import pytest

from gpuselect._sweeps.failures import error_line
from tests.support import Job, cli, holder, output, status
from tests.sweeps.helpers import gate, jobs, lines_of, submit, until

pytestmark = pytest.mark.usefixtures("one_gpu")

NAN = "ValueError: the loss is nan"
TRACE = f'Traceback (most recent call last):\n  File "train.py", line 1\n    step()\n{NAN}\n'


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("", None),
        ("epoch 1\ngiving up\n\n", "giving up"),
        (f"{TRACE}wandb: synced 3 files\nclosing the data set\n", NAN),
        (f"\x1b[31m{NAN}\x1b[0m\r\n 10%|#  | 1/10\r 20%|## | 2/10\r", NAN),
        (f"[rank1]: {NAN}\n[rank0]:[W101 1:2 Group.cpp:1] Warning: not destroyed\n", NAN),
        (
            "RuntimeError: CUDA error: misaligned address\nCUDA kernel errors might be late\n",
            "RuntimeError: CUDA error: misaligned address",
        ),
        ("Error: the mirror is slow\n" + "step\n" * 99 + "diverged\n", "diverged"),
        ("x" * 60_000, "x" * 500),
    ],
    ids=range(8),
)
def test_the_error_line(log, expected):
    assert error_line(log.encode()) == expected


def test_a_ranks_own_error_is_found_behind_its_launchers_report(mpi):
    submit("--", mpi.path, "-n", "1", sys.executable, "-c", "raise ValueError('the loss is nan')")
    cli("wait")
    assert jobs()[0]["error"] == NAN


def test_failures_are_grouped_by_cause():
    lines = [f"echo 'OutOfMemoryError: tried {n} {'MG'[n % 2]}iB'; exit 1" for n in range(3)]
    lines += [f"echo 'loss is NaN at step {10**n}' >&2; exit 1" for n in range(2)]
    ids = submit(lines=[*lines, "exit 3", "true"])
    for text in (cli("wait").stderr, output(cli("jobs", "--failed"))):
        assert (
            "3 jobs failed (exit status 1): OutOfMemoryError: tried 0 MiB\n"
            f"    such as {ids[0]}: {lines[0]}\n    {jobs()[0]['log']}\n"
        ) in text
        assert "2 jobs failed (exit status 1): loss is NaN at step 1\n" in text
        assert f"{ids[5]} failed (exit status 3)\n" in text
    assert [job["error"] for job in jobs()][4:] == ["loss is NaN at step 10", None, None]


def test_only_the_last_attempt_of_a_huge_log_is_read_and_its_text_stays_text():
    line = r"truncate -s 200G /proc/self/fd/1; printf '\n\033]0;x\a[red]Error: \377\n'; false"
    (job_id,) = submit(lines=[f"test -e again && exit 1; {line}"])
    assert r"\x1b]0;x\x07[red]Error: " in cli("wait").stderr
    assert output(cli("logs", "--tail=0", job_id)) == ""
    Path("again").touch()
    output(cli("retry", job_id))
    cli("wait")
    assert jobs()[0]["error"] is None
    assert output(cli("logs", "--tail=1", job_id)) == "gpuselect: attempt 2 begins"


@pytest.mark.parametrize("ending", ["", "; printf end"])
def test_the_tail_of_a_log(ending):
    (job_id,) = submit("--wait", lines=[f"seq 40000{ending}"])
    whole = Path(jobs()[0]["log"]).read_text().splitlines(keepends=True)
    for count in (1, 2, 30_000, 50_000):
        assert cli("logs", f"--tail={count}", job_id).stdout == "".join(whole[-count:])


def test_the_logs_of_several_jobs_have_headings():
    a, b = submit(lines=["echo one", "echo two; echo three; false"])
    cli("wait")
    failed = f"==> {b} failed: echo two; echo three; false <==\n"
    assert cli("logs", "--failed", "--tail", "1").stdout == f"{failed}three\n"
    whole = cli("logs", jobs()[0]["sweep"]).stdout
    assert whole == f"==> {a} done: echo one <==\none\n\n{failed}two\nthree\n"


def test_following_a_sweep_shows_each_job_as_it_starts():
    submit(lines=[f"echo one; {gate('go')}", "echo two"])
    until(lambda: lines_of("started"))
    following = Job("gpuselect", "logs", "-f", "--tail=5", jobs()[0]["sweep"])
    assert [following.line(), following.line()][1] == "one"
    Path("go").touch()
    assert output(following.finish()).endswith("two")


def test_a_job_and_its_document_say_which_job_it_is():
    line = "echo $GPUSELECT_JOB $GPUSELECT_SWEEP $GPUSELECT_JOB_INDEX $GPUSELECT_ATTEMPT >>seen"
    a, b = submit("--retries=1", lines=[line, f"{line}; false"])
    cli("wait")
    (job,) = jobs(b)
    sweep = job["sweep"]
    assert lines_of("seen") == [f"{a} {sweep} 0 1", f"{b} {sweep} 1 1", f"{b} {sweep} 1 2"]
    assert (job["index"], job["folder"], job["host"]) == (1, os.getcwd(), os.uname().nodename)
    assert job["submitted"] < job["started"] < job["ended"]
    assert [each["id"] for each in jobs(sweep)] == [a, b]


def test_a_claim_without_a_label_shows_its_program_but_never_its_arguments(claims_dir):
    first = holder("--memory=1G")
    submit("--memory=1G", lines=["cd . && KEY='a secret' /bin/sleep 99 || : secret"])
    submit(lines=["tail -f secret"])
    until(lambda: len(status()["claims"]) == 2 and status()["waiting"])
    first.finish()
    until(lambda: json.loads(output(cli("history", "--json")))["claims"])
    shown = output(cli("status", COLUMNS=200)) + output(cli("history", COLUMNS=200))
    assert {"sh", "sleep", "tail"} <= set(shown.split())
    assert status()["claims"][0]["label"] is None
    assert not [
        each for each in claims_dir.rglob("*") if each.is_file() and "secret" in each.read_text()
    ]
