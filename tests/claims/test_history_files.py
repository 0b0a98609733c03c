"""Old rows give way to totals, and no GPU time is lost or counted twice on the way."""

import itertools
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuselect._history import logs
from gpuselect._history.logs import build_report
from gpuselect._history.totals import Period, time_on_one_gpu
from gpuselect._store import history
from gpuselect._store.folder import Folder
from gpuselect._store.history import PastClaim, encode_line

HOUR = 3600
UID = os.geteuid()
YEAR_AGO = (time.time() // HOUR - 365 * 24) * HOUR


def claim(number, start, end, **fields):
    start, end = YEAR_AGO + start * HOUR, YEAR_AGO + end * HOUR
    plain = PastClaim(
        f"{number:08x}", UID, "run", ("A",), None, None, None, start, start, end, None
    )
    return plain._replace(**fields)


@pytest.fixture
def folder(claims_dir, monkeypatch):
    monkeypatch.setattr(history, "FULL_LOG_SIZE", 1000)
    monkeypatch.setattr(logs, "_FULL_LOGS_KEPT", 3)
    with Folder(str(claims_dir), create=True) as opened:
        yield opened


def log(folder, *claims):
    for each in claims:
        history.append_line(folder, UID, encode_line(each))


def report(folder, since=None, until=10**6):
    period = Period(0 if since is None else YEAR_AGO + since * HOUR, YEAR_AGO + until * HOUR)
    return build_report(logs.read_history(folder), [], [], period, None)


def hours(folder, *period):
    return report(folder, *period).by_user[UID].gpu_seconds / HOUR


def test_totals_outlive_the_rows_by_a_year(folder):
    log(folder, claim(999, -1000, -999))
    log(folder, *(claim(n, 24 * n, 24 * n + 2.5, gpus=("A", "B")) for n in range(365)))
    found = report(folder)
    assert len(folder.names()) <= 5 and 10 < len(found.ended) < 30
    assert found.ended[-1].id == f"{364:08x}"
    assert (found.by_user[UID].claims, hours(folder)) == (365, 365 * 5)
    assert found.by_gpu["B"].exclusive_seconds == 365 * 2.5 * HOUR
    assert hours(folder, 24, 49) == 5 + 2

    assert found.rows_missing_before() == found.ended[0].ended - 24 * HOUR
    assert "only their totals are kept" in next(found.notes_on_missing_rows())
    assert report(folder, 24 * 360).rows_missing_before() is None


def test_claims_logged_twice_or_inside_another_are_charged_once(folder):
    for number in range(50):
        log(folder, *[claim(number, number, number + 1, gpus=("B",))] * 2)
        log(folder, claim(100 + number, number, number + 1, outer="000003e7"))
    log(folder, claim(999, 0, 50, kind="reservation"))
    assert (report(folder).by_user[UID].claims, hours(folder)) == (101, 100)


def test_a_log_that_release_0_1_renamed_still_counts(folder, claims_dir):
    current = claims_dir / f"history-{UID}.jsonl"
    log(folder, claim(0, 0, 1), claim(1, 1, 2))
    current.rename(current.with_suffix(".old.jsonl"))
    assert hours(folder) == 2
    log(folder, *(claim(number, number, number + 1) for number in range(2, 50)))
    assert hours(folder) == 50
    assert "may be missing" in list(report(folder).notes_on_missing_rows())[-1]


def test_damaged_totals_are_reported(folder, claims_dir):
    log(folder, *(claim(number, number, number + 1) for number in range(50)))
    (claims_dir / f"history-{UID}.totals.json").write_text('{"hours": {"A": [[1]]}}')
    assert "may be missing" in next(report(folder).notes_on_missing_rows())


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_loses_nothing(folder, monkeypatch):
    steps_left = None

    def fatal(real):
        def call(*arguments, **options):
            nonlocal steps_left
            if steps_left == 0:
                raise Killed
            steps_left = steps_left and steps_left - 1
            return real(*arguments, **options)

        return call

    for name in ("rename", "unlink", "fsync"):
        monkeypatch.setattr(os, name, fatal(getattr(os, name)))
    kills = 0
    for number, step in zip(range(120), itertools.cycle([0, 1, 2, 3, 4, 5, None])):
        steps_left = step
        try:
            log(folder, claim(number, number, number + 1))
        except Killed:
            kills += 1
        assert hours(folder) == number + 1
    assert kills > 10 and report(folder).rows_missing_before()


def test_paused_time_is_not_charged(folder):
    pauses = ((YEAR_AGO + HOUR, YEAR_AGO + 3 * HOUR), (YEAR_AGO + 9 * HOUR, YEAR_AGO + 11 * HOUR))
    log(folder, claim(1, 0, 10, pauses=pauses))
    assert hours(folder) == report(folder).ended[0].ran() / HOUR == 7


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.sampled_from([0.25, 0.5, 1]))))
def test_each_hour_is_charged_as_the_sum_of_its_shares_up_to_one_gpu(shares):
    claims = [claim(0, start, end, memory=1, fraction=part) for start, end, part in shares]
    levels = [sum(part for start, end, part in shares if start <= at < end) for at in range(10)]
    total = time_on_one_gpu(claims, Period())
    assert total.gpu_seconds == sum(min(1, level) for level in levels) * HOUR
    assert total.shared_seconds == sum(level > 0 for level in levels) * HOUR


def test_an_old_copy_can_be_cut_down_to_its_totals(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "stored-by-0.3/claims", tmp_path / "copy")
    for file in path.glob("history-0*"):
        file.rename(file.with_name(file.name.replace("-0", f"-{os.geteuid()}", 1)))

    def counted(opened):
        claims, totals = logs.read_user(opened, os.geteuid())
        rows = logs.merged(claims)
        return len(rows), totals.with_claims(rows, 1798675999).hours

    with Folder(str(path)) as opened, mock.patch("time.time", return_value=1798675999):
        rows, before = counted(opened)
        logs.keep_only_totals(opened, os.geteuid())
        left, after = counted(opened)
    assert rows > left == 0
    assert after == {key: pytest.approx(total, abs=0.02) for key, total in before.items()}
