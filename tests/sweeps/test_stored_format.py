"""Jobs as releases have stored them. These files never change; a new format adds its own."""

import json
import os
import shutil
from pathlib import Path

import pytest

from gpuselect._base.config import jobs_path
from tests.support import GIB, cli, output
from tests.sweeps.helpers import jobs


@pytest.fixture(autouse=True)
def stored_sweep(one_gpu):
    shutil.copytree(Path(__file__).with_name("format-1"), jobs_path(os.environ))


def test_its_jobs_are_listed():
    fields = ("id", "state", "exit_status", "attempts", "command", "label", "memory")
    assert [tuple(job[name] for name in fields) for job in jobs()] == [
        ("e19ffd11", "done", 0, 1, "echo fine", "grid", 2 * GIB),
        ("7fd776c2", "failed", 3, 2, "echo broken; exit 3", "grid", 2 * GIB),
    ]


def test_its_logs_are_found():
    assert output(cli("logs", "e19ffd11")) == "fine"


def test_its_failed_job_can_be_run_again():
    # A job is claimed for in its stored environment, which must name this test's folder and GPU.
    journal = Path(jobs_path(os.environ), "43688360", "journal.jsonl")
    first_line, events = journal.read_text().split("\n", 1)
    fields = json.loads(first_line)
    fields["order"]["environment"] = dict(os.environ)
    journal.write_text(f"{json.dumps(fields)}\n{events}")

    output(cli("retry", "7fd776c2"))
    assert cli("wait").returncode == 1
    assert output(cli("logs", "7fd776c2")).count("broken") > 2


def test_steps_of_format_2_open_whole():
    shutil.copytree(Path(__file__).with_name("format-2"), jobs_path(os.environ), dirs_exist_ok=True)
    prepare, trial, held = jobs("--label=steps")
    assert (prepare["state"], prepare["gpus"], prepare["error"]) == ("failed", [], "no data")
    assert (trial["state"], trial["after"]) == ("cancelled", [prepare["id"]])
    assert (held["held"], held["memory"]) == (True, 3 * GIB)
