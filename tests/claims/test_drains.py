import json
import re
import sys
import time
from datetime import datetime

import pytest

from gpuselect._base.errors import UsageError
from gpuselect._cli.drain import seconds_until
from tests.accounts import as_user, needs_root
from tests.releases import FIRST_RELEASE, LAST_RELEASE, extract
from tests.supervisor.helpers import site
from tests.support import cli, holder, mask_for, output, python, run, status, waiter
from tests.sweeps.helpers import states, submit

HOUR = 3600


def drain(*flags):
    return output(cli("drain", *flags))


@needs_root
def test_a_drain_ends_no_job_and_fails_no_waiter(one_gpu):
    site('time = "1h"\nreservation = "0s"\ngpus_per_user = 1')
    running, waiting = holder(), waiter()
    drain_id = drain("--for=2d", "--reason", "new [b]fans")
    assert re.fullmatch("[0-9a-f]{8}", drain_id)
    assert running.finish().returncode == 0
    assert "(new [b]fans)" in waiting.says("drained until")
    found = status()
    (entry,) = found["drains"]
    assert (entry["id"], entry["reason"], found["claims"]) == (drain_id, "new [b]fans", [])
    assert entry["ends"] - entry["starts"] == pytest.approx(48 * HOUR)
    assert "new [b]fans" in output(cli("status"))
    assert "end it with `gpuselect release" in cli("cancel", drain_id).stderr
    output(cli("release", drain_id))
    assert (waiting.line(), status()["drains"]) == ("0", [])


@needs_root
def test_a_drain_ends_by_itself_and_submitted_jobs_wait_for_that(one_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drain("--for=2s")
    ends = status()["drains"][0]["ends"]
    submit("--wait", "--", "touch", "ran")
    assert (states(), (tmp_path / "ran").stat().st_mtime > ends - 0.1) == (["done"], True)
    assert len(json.loads(output(cli("history", "--json")))["claims"]) == 1


@needs_root
def test_jobs_says_which_drain_a_job_waits_for(one_gpu):
    drain("--reason=new fans")
    submit("--", "true")
    assert "GPU 0: drained until further notice (new fans)" in cli("jobs").stderr
    output(cli("cancel", "--all"))


@needs_root
def test_before_a_drain_only_work_that_would_run_into_it_waits(one_gpu):
    drain("--at=2h", "--reason=driver")
    assert status()["drains"][0]["ends"] is None
    assert (mask_for("--time=1h"), mask_for("--time=3h")) == ("0", 75)
    assert "will be drained from" in cli("run", "--", "true").stderr
    assert cli("reserve", "--for=3h", "--timeout=0").returncode == 75
    code = "import gpuselect; gpuselect.claim_best_gpu(time='3h', timeout=0).__enter__()"
    assert "drained from" in python(code).stderr
    long_one = waiter("--time=3h")
    assert holder("--time=1h").mask == "0"
    assert not long_one.has_spoken()


@needs_root
def test_a_claim_cannot_be_lengthened_into_a_drain(one_gpu):
    output(cli("reserve", "--for=1h"))
    drain("--at=2h")
    refused = cli("reserve", "--extend", status()["claims"][0]["id"], "--for=3h")
    assert (refused.returncode, "run into a drain" in refused.stderr) == (75, True)


@needs_root
def test_a_job_without_a_limit_prefers_a_gpu_that_stays_in_service(machine):
    machine("dgx-a100")
    drain("--only=0-6", "--at=2h")
    assert mask_for() == "7"


@needs_root
@pytest.mark.parametrize("commit", [FIRST_RELEASE, LAST_RELEASE])
def test_earlier_releases_stay_off_drained_gpus(one_gpu, tmp_path, commit):
    if not (earlier := extract(commit, tmp_path / "earlier")):
        pytest.skip("this checkout lacks that release")
    request = [sys.executable, "-m", "gpuselect", "run", "--timeout=0", "--", "true"]
    drain_id = drain()
    assert run(*request, cwd=earlier).returncode == 75
    output(cli("release", drain_id))
    assert run(*request, cwd=earlier).returncode == 0


@needs_root
def test_only_root_can_begin_or_end_a_drain(public, machine):
    machine("dgx-a100")
    assert "only root" in run(*as_user(5001, "drain")).stderr
    drain_id = drain()
    assert run(*as_user(5001, "release", drain_id)).returncode == 2
    assert run(*as_user(5001, "run", "--timeout=0", "--", "true")).returncode == 75


@needs_root
@pytest.mark.parametrize("flag", ["--only=9", "--only=", "--at=18", "--at=2001-01-01", "--for=0s"])
def test_a_mistake_drains_nothing(one_gpu, flag):
    refused = cli("drain", flag)
    assert (refused.returncode > 0, flag.partition("=")[0] in refused.stderr) == (True, True)
    assert status()["drains"] == []


@pytest.mark.parametrize(
    ("text", "hours"),
    {
        "now": 0,
        "90m": 1.5,
        "in 2h": 2,
        "18:00": 6,
        "6 PM": 6,
        "11:00": 23,
        "tomorrow 9:30": 21.5,
        "Friday at 18:00": 54,
        "wed 12:00": 168,
        "2027-01-07 18:00": 30,
        "2027-01-07T18:00": 30,
    }.items(),
)
def test_times_as_people_type_them(text, hours):
    wednesday_noon = datetime(2027, 1, 6, 12)
    assert seconds_until(text, wednesday_noon) == hours * HOUR


@pytest.fixture
def in_berlin():
    """In 2027 its clocks skip 02:00 to 03:00 on 28 March, and repeat that hour on 31 October."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("now", "text", "minutes"),
    [
        ("10-31T02:30+02:00", "02:45", 15),
        ("10-31T02:30+02:00", "02:15", 45),
        ("10-31T02:30+02:00", "sun 02:15", 45),
        ("10-31T02:30+02:00", "today 02:15", 45),
        ("10-31T02:30:30+02:00", "today 02:30", -0.5),
        ("10-31T02:30+02:00", "2027-10-31T02:15+02:00", -15),
        ("10-31T02:30+01:00", "02:45", 15),
        ("10-31T02:30+01:00", "2027-10-31 02:45", 15),
        ("10-31T02:30+01:00", "02:15", 23.75 * 60),
        ("10-31T02:30+01:00", "today 02:15", -15),
        ("10-30T12:00+02:00", "tomorrow 12:00", 25 * 60),
        ("03-28T01:00+01:00", "02:30", 90),
        ("03-28T01:00+01:00", "today 02:30", 90),
        ("03-28T03:00+02:00", "02:30", 23.5 * 60),
    ],
)
def test_times_around_a_change_of_the_clocks(in_berlin, now, text, minutes):
    local = datetime.fromtimestamp(datetime.fromisoformat(f"2027-{now}").timestamp())
    assert seconds_until(text, local) == minutes * 60


@pytest.mark.parametrize("text", ["", "friday", "25:00", "01/07/2027 18:00", "2027-13-01 18:00"])
def test_an_unclear_time_is_refused_with_examples(text):
    with pytest.raises(UsageError, match="fri 18:00"):
        seconds_until(text, datetime(2027, 1, 6, 12))
