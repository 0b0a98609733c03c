"""What release 0.3 (eda198c) stored, beside what it printed of that. These files never change.

That release's commands wrote them. The events that other hosts cause went through its journal
writer, and its history was rotated at a small size.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from gpuselect._base.config import jobs_path
from tests.support import cli, mask_for, output, status
from tests.sweeps.helpers import jobs

STORED = Path(__file__).with_name("stored-by-0.3")
EVENTS = (
    "adopted,begin,blocked,cancel,end,ending,exit,found,gone,host troubles,limit,memory,ready,"
    "refuse,reported,retry,start,trouble,update,withdraw"
)
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="these files count only as root's")


@pytest.fixture(autouse=True)
def _stored(machine, claims_dir):
    machine(STORED / "machine.json")
    shutil.copytree(STORED / "claims", claims_dir / "described")
    shutil.copytree(STORED / "jobs", jobs_path(os.environ))


def printed(name):
    return json.loads((STORED / name).read_text())


def with_keys_of(rows, models):
    """Later releases may add keys."""
    return [{key: row[key] for key in model} for row, model in zip(rows, models, strict=True)]


def test_every_kind_of_journal_event_replays_to_the_same_jobs():
    lines = (line for path in STORED.glob("jobs/*/*.jsonl") for line in path.open() if line.strip())
    assert {json.loads(line).get("event") for line in lines} == {None, *EVENTS.split(",")}
    expected = printed("jobs.json")["jobs"]
    for job in expected:
        job["log"] = job["log"].replace("/tmp/jobs/node1", jobs_path(os.environ))
        job["host"] = job["host"].replace("node1", os.uname().nodename)
    assert with_keys_of(jobs(), expected) == expected


@as_root
def test_rotated_history_and_its_totals_add_up_as_before(claims_dir):
    expected = printed("history.json")
    # The reservation was made after that listing.
    for path in claims_dir.glob("described/08a56a16.*"):
        path.unlink()
    history = json.loads(output(cli("history", "--json")))
    assert history["rows_missing_before"] == expected["rows_missing_before"]
    for table in ("claims", "users", "gpus"):
        assert with_keys_of(history[table], expected[table]) == expected[table]


@as_root
def test_the_drain_and_the_reservation_still_hold():
    shown = status()
    assert [(d["gpus"], d["reason"], d["ends"]) for d in shown["drains"]] == [
        (["GPU-3"], "ECC errors", None)
    ]
    assert [(c["kind"], c["gpus"], c["label"]) for c in shown["claims"]] == [
        ("reservation", ["GPU-1"], "notebook")
    ]
    assert (mask_for("-g2"), mask_for("-g3")) == ("0,2", 75)
