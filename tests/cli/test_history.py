import contextlib
import csv
import io
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

from gpuselect._base.records import ClaimRecord, Command, Ending, Process
from gpuselect._history import logs
from gpuselect._store import history
from gpuselect._store.claim_files import remove_files
from gpuselect._store.folder import Folder
from gpuselect._store.notes import write_ending
from tests.accounts import needs_root
from tests.standin import Card
from tests.support import (
    GIB,
    PATIENCE,
    cli,
    holder,
    mask_for,
    output,
    status,
    supervisors,
    wait_for_exit,
)

HOUR = 3600.0
NOON = 1_700_000_000.0


def past(*flags):
    return json.loads(output(cli("history", "--json", *flags)))


def supervisor_of(claims_dir):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        if process := next(supervisors(claims_dir), None):
            return int(process.name)
    pytest.fail("there is no supervisor")


def wait_for_sample(supervisor):
    """A supervisor wakes only to sample, so later changes in its threads show a sample done."""
    deadline, bursts, last = time.monotonic() + PATIENCE, 0, None
    while bursts < 6:
        assert time.monotonic() < deadline
        work = [each.read_text() for each in Path(f"/proc/{supervisor}").glob("task/*/status")]
        bursts, last = bursts + (work != last), work
        time.sleep(0.05)


@pytest.fixture
def log(claims_dir, one_gpu):
    """log(...) writes a claim that ran between two hours after NOON."""
    with Folder(str(claims_dir / "described"), create=True) as folder:

        def write(claim_id, start, end, gpus=("GPU-1",), peak=None, **fields):
            started = NOON + start * HOUR
            record = ClaimRecord(
                claim_id,
                0,
                Command(Process(1, 0, "")),
                gpus,
                requested=started - 90,
                started=started,
            )
            ended = None if end is None else NOON + end * HOUR
            history.append(folder, record._replace(**fields), ended, peak)

        yield write


def test_nothing_yet(one_gpu, claims_dir):
    assert output(cli("history")) == "No claim has ended yet."
    assert past() == {"claims": [], "users": [], "gpus": [], "rows_missing_before": None}
    assert not claims_dir.exists()


def test_a_jobs_end_and_peak_are_recorded(driver, claims_dir):
    gpus = driver([Card()])
    job = holder("--memory=20G", "--label=train")
    supervisor = supervisor_of(claims_dir)
    gpus.cards[0].processes = [(job.pid, 7 * GIB)]
    gpus.save()
    wait_for_sample(supervisor)
    before = time.time()
    job.finish()
    wait_for_exit(supervisor)

    (claim,) = past()["claims"]
    assert (claim["memory_peak"], claim["memory"], claim["label"]) == (7 * GIB, 20 * GIB, "train")
    assert claim["gpus"] == [gpus.cards[0].uuid]
    assert claim["started"] < before <= claim["ended"] <= time.time()
    assert output(cli("history")).splitlines()[2].split()[-3:] == ["7.0", "20.0", "train"]


def test_a_claim_that_is_logged_during_the_reading_keeps_its_reason(claims_dir, monkeypatch):
    record = ClaimRecord(
        "0000abcd", os.geteuid(), Command(Process(1, 0, "")), ("GPU-1",), started=NOON
    )

    def list_logs_just_too_early(folder, real=logs.users_with_history):
        users = list(real(folder))
        history.note_end(folder, record)
        remove_files(folder, record)
        return users

    monkeypatch.setattr(logs, "users_with_history", list_logs_just_too_early)
    with Folder(str(claims_dir), create=True) as folder:
        write_ending(folder, record, Ending("time limit"))
        (claim,) = logs.read_history(folder, [record]).claims
    assert claim.end_reason == "time limit"


def test_a_peak_that_the_driver_hides_is_unknown(driver, claims_dir):
    gpus = driver([Card()])
    job = holder()
    supervisor = supervisor_of(claims_dir)
    gpus.cards[0].processes = [(job.pid, None)]
    gpus.save()
    wait_for_sample(supervisor)
    job.finish()
    wait_for_exit(supervisor)
    (claim,) = past()["claims"]
    assert claim["memory_peak"] is None and claim["ended"]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_no_claim_depends_on_the_supervisor(one_gpu, claims_dir, blow):
    job = holder("--label=unwatched")
    supervisor = supervisor_of(claims_dir)
    os.kill(supervisor, blow)
    try:
        assert [claim["pid"] for claim in status()["claims"]] == [job.pid]
        assert mask_for() == 75
        job.finish()
        (claim,) = past()["claims"]
        assert (claim["ended"], claim["ran"], claim["memory_peak"]) == (None, None, None)
        assert "leave out 1 claim" in output(cli("history"))
        assert mask_for() == "0"
    finally:
        if blow == signal.SIGSTOP:
            os.kill(supervisor, signal.SIGKILL)
    assert [claim["label"] for claim in past()["claims"]] == ["unwatched", None]


def open_files(process):
    for descriptor in process.glob("fd/*"):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(descriptor)


def test_the_supervisor_holds_none_of_the_jobs_pipes(one_gpu, claims_dir):
    job = holder()
    pipes = {os.readlink(f"/proc/{job.pid}/fd/{number}") for number in (0, 1, 2)}
    supervisor = Path(f"/proc/{supervisor_of(claims_dir)}")
    # It keeps stderr until it has learnt that the job has no limit to be told about.
    deadline = time.monotonic() + PATIENCE
    while not pipes.isdisjoint(open_files(supervisor)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert os.readlink(supervisor / "cwd") == "/"


def test_totals_count_each_moment_once(log):
    log("outer", 0, 4, gpus=("GPU-1", "GPU-gone"))
    log("inner", 1, 2, outer=("outer",), budgets=(GIB,))
    log("outlives", 3, 5, outer=("outer",))
    log("share-a", 6, 8, budgets=(GIB,), peak=2 * GIB)
    log("share-b", 7, 9, budgets=(GIB,))
    log("lost", 10, None)

    found = past()
    keys = ("claims", "exclusive_seconds", "shared_seconds", "untimed")
    assert [[user[key] for key in keys] for user in found["users"]] == [[6, 9 * HOUR, 3 * HOUR, 1]]
    assert {gpu["index"]: [gpu[key] for key in keys] for gpu in found["gpus"]} == {
        0: [6, 5 * HOUR, 3 * HOUR, 1],
        None: [1, 4 * HOUR, 0, 0],
    }
    lines = [line.split() for line in output(cli("history")).splitlines()]
    assert (
        lines[2][0] == "outer"
        and " ".join(lines[2][5:]) == "0,GPU-gone 1m30s 4h00m ? whole [2 inner]"
    )
    assert lines[3][-4:] == ["2.0", "1.0", "[over", "budget]"]
    assert ["0", "6", "5h00m", "3h00m", "5.17"] in lines


def test_since_keeps_and_counts_only_what_came_after(log, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    log("old", -5, -4)
    log("across", -1, 2)
    found = past("--since=2023-11-14 22:13:20")
    assert [claim["id"] for claim in found["claims"]] == ["across"]
    assert found["users"][0]["exclusive_seconds"] == 2 * HOUR
    assert len(past("--since=9999w")["claims"]) == 2
    assert output(cli("history", "--since=1d")) == "No claim has ended in that time."
    refused = cli("history", "--since=01/02/2026")
    assert refused.returncode == 2 and "like 12h, 7d or 2026-11-01" in refused.stderr


def test_damaged_lines_are_skipped(log, claims_dir):
    log("before", 0, 1)
    (path,) = (claims_dir / "described").glob("history-*")
    good = path.read_bytes()
    with path.open("ab") as file:
        file.write(b"\n\xff\0\n[]\n7\n{}\n" + b"[" * 100_000 + good.replace(b'["GPU-1"]', b"3"))
        file.write(good[:40])
    log("after", 2, 3)
    log("far-future", 1e15, 1e15, label="\x1b[2J")
    assert [claim["id"] for claim in past()["claims"]] == ["before", "after", "far-future"]
    assert output(cli("history")).splitlines()[4].endswith(r"\x1b[2J")


def test_a_period_is_charged_exactly_and_a_share_as_its_fraction(log, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    log("two", 0, 10, gpus=("GPU-1", "GPU-gone"))
    log("quarter", 10, 14, budgets=(6 * GIB,))
    log("inside", 10, 14, budgets=(GIB,), outer=("quarter",))
    log("later", 20, 21)
    found = past("--since=2023-11-15T07:13:20", "--until=2023-11-15T10:13:20")
    assert {each["id"]: each["gpu_seconds"] for each in found["claims"]} == {
        "two": 2 * HOUR,
        "quarter": HOUR / 2,
        "inside": 0,
    }
    assert found["users"][0]["gpu_seconds"] == 2.5 * HOUR
    refused = cli("history", "--since=1d", "--until=7d")
    assert refused.returncode == 2 and "give a later end" in refused.stderr


def test_a_live_claim_is_charged_up_to_now(one_gpu):
    before = time.time()
    holder("--memory=12G")
    started = time.time()
    output(cli("history"))
    asked = time.time()
    found = past()
    assert found["claims"] == []
    assert (asked - started) / 2 <= found["users"][0]["gpu_seconds"] <= (time.time() - before) / 2
    (row,) = csv.DictReader(io.StringIO(output(cli("history", "--csv"))))
    assert row["ended"] == "" and float(row["gpu_seconds"]) > 0


@needs_root
def test_one_users_claims_and_those_that_root_ended(log, claims_dir):
    log("mine", 0, 1)
    log("theirs", 1, 3, uid=61001)
    assert (claims_dir / "described/history-61001.jsonl").stat().st_uid == 61001
    found = past("--user=61001")
    assert [claim["id"] for claim in found["claims"]] == ["theirs"]
    assert [(each["user"], each["gpu_seconds"]) for each in found["users"]] == [("61001", 2 * HOUR)]
    refused = cli("history", "--user=roto")
    assert refused.returncode == 2 and "did you mean 'root'" in refused.stderr


def test_labels_stay_text_in_a_spreadsheet(log):
    formulas, plain = ["=1+1", "+1", "-lr", "@x", "\t=1", " =1"], ['a,"b"\nc', "lr=1", "é"]
    for number, label in enumerate([*formulas, *plain]):
        log(str(number), number, number + 1, label=label)
    rows = list(csv.DictReader(io.StringIO(output(cli("history", "--csv")))))
    assert [row["label"] for row in rows] == [f"'{label}" for label in formulas] + plain
    assert (float(rows[0]["started"]), float(rows[0]["gpu_seconds"])) == (NOON, HOUR)


def test_the_latest_rows_are_listed_and_all_are_counted(log):
    for number in range(300):
        log(f"job{number}", number, number + 1)
    shown = output(cli("history"))
    assert re.findall(r"job(\d+)", shown) == [str(number) for number in range(280, 300)]
    assert "latest 20 of 300" in shown and "300.00" in shown
    every = output(cli("history", "--last=all")).splitlines()
    assert every[301].split() == shown.splitlines()[21].split()
    assert len(past()["claims"]) == 300


def test_a_hung_driver_only_costs_the_gpus_their_numbers(driver):
    gpus = driver([Card()])
    output(cli("reserve", "--for=1h"))
    gpus.hung = True
    gpus.save()
    result = cli("history", "--json")
    (gpu,) = json.loads(output(result))["gpus"]
    assert (gpu["uuid"], gpu["index"], gpu["claims"]) == (gpus.cards[0].uuid, None, 1)
    assert "driver cannot be read" in result.stderr
    assert cli("history", "--csv").stderr == ""
