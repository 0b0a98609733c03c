"""Rules for users and groups, people who go round them, and what root can do about it."""

import grp
import json
import os
import pwd
from pathlib import Path

import pytest

from gpuselect import claim_best_gpu
from gpuselect._base.config import load_settings
from gpuselect._base.errors import UsageError
from gpuselect._claims import acquire
from tests.accounts import as_user, needs_root
from tests.supervisor.helpers import site
from tests.support import HOLD, Job, cli, holder, mask_for, output, run, status, waiter
from tests.sweeps.helpers import UNTIL_GO, jobs, states, submit, until

USER, GROUP = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(os.getegid()).gr_name


@pytest.fixture(autouse=True)
def eight_gpus(machine):
    machine("dgx-a100")


def test_groups_give_the_most_generous_value_and_a_users_own_overrides_them():
    site(f"""
        gpus_per_user = 1
        time = "1h"
        idle = "1h"
        [limits.groups.{GROUP}]
        gpus_per_user = 3
        time = "2h"
        overdue = "end"
        [limits.groups.{os.getegid()}]
        gpus_per_user = 2
        time = "unlimited"
        overdue = "warn"
        reservation = "5h"
        [limits.groups.others]
        idle = "9h"
        [limits.users.{os.geteuid()}]
        reservation = "1h"
    """)
    limits = load_settings().limits
    assert (limits.gpus_per_user, limits.time, limits.overdue) == (3, None, "warn")
    assert (limits.idle, limits.reservation) == (3600, 3600)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("[limits.users]\ntime = '4h'", r"\[limits.users.NAME\]"),
        ("[users.guest]\ntime = '4h'", r"\[limits.users.NAME\]"),
        ("[limits.user.guest]\ntime = '4h'", "users"),
        ("[limits.users.guest]\ntime = 4", r"\[limits.users.guest\]: time cannot be 4"),
        ("[limits.users.guest]\ntmie = '4h'", "time"),
        ("overdue = 'kill'", "warn, end"),
    ],
)
def test_a_mistake_in_a_rule_is_refused_with_its_remedy(text, remedy):
    site(text)
    with pytest.raises(UsageError, match=remedy):
        load_settings()


@needs_root
def test_a_guest_has_one_gpu_for_four_hours_and_holds_nobody_up(public):
    site('[limits.users.5001]\ngpus_per_user = 1\ntime = "4h"')
    guest = as_user(5001, "run")
    assert "4h" in run(*guest, "--time=5h", "--", "true").stderr
    Job(*guest, "--", *HOLD).line()
    Job(*guest, "--", *HOLD).says("gpus_per_user = 1")
    assert mask_for("-g7", "--time=5h").count(",") == 6
    found = status()
    assert "gpus_per_user = 1" in found["waiting"][0]["reason"]
    assert found["claims"][0]["ends_by"] - found["claims"][0]["started"] == pytest.approx(14400)


def test_renewals_are_bounded_and_reservations_can_be_turned_off():
    site('reservation_total = "2h"')
    output(cli("reserve", "--for=1h"))
    renewal = ["reserve", "--extend", status()["claims"][0]["id"]]
    output(cli(*renewal, "--for=90m"))
    assert "reservation_total" in cli(*renewal, "--for=2h").stderr
    site('reservation = "0s"')
    for refused in (cli("reserve", "--for=1m"), cli(*renewal, "--for=100m")):
        assert (refused.returncode, "turned off" in refused.stderr) == (69, True)


def test_doctor_finds_gaps_in_the_rules():
    site('time = "4h"\n[limits.groups.studnets]\ngpus_per_user = 2')
    said = cli("doctor").stdout
    assert "reservations are not" in said and "no group 'studnets'" in said
    site('time = "4h"\nreservation = "0s"')
    assert "reservations are not" not in cli("doctor").stdout


def test_a_claim_made_with_another_site_file_is_marked():
    site('gpus_per_user = 1\ntime = "1s"')
    holder("-g2", GPUSELECT_CONFIG=os.devnull)
    (claim,) = until(lambda: [each for each in status()["claims"] if each["overdue"]])
    assert claim["over_limit"] and "[over limit]" in output(cli("status"))
    said = " ".join(cli("doctor").stdout.split())
    assert "holds 2 GPUs, but gpus_per_user is 1" in said and "overdue by" in said


@needs_root
def test_root_cancels_all_of_one_users_work_and_says_why(public):
    running = Job(*as_user(5001, "run", "-g7", "--", *HOLD))
    running.line()
    own = holder()
    waiting = Job(*as_user(5001, "run", "--", *HOLD))
    waiting.says("waiting for")
    assert "only root" in run(*as_user(5001, "cancel", "--user=root")).stderr
    output(cli("cancel", "--user=5001", "--reason", "the disk is full"))
    words = "cancelled by root: the disk is full"
    assert words in running.finish().stderr and words in waiting.finish().stderr
    assert [claim["pid"] for claim in status()["claims"]] == [own.pid]
    assert until(lambda: words in output(cli("history")))


def test_a_submitted_job_keeps_the_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, _ = submit("--jobs=1", lines=[UNTIL_GO] * 2)
    until(lambda: states() == ["running", "queued"])
    output(cli("cancel", "--all", "--reason", "wrong \x1b[31mdata"))
    words = f"cancelled by {USER}: wrong"
    assert [words in job["error"] for job in jobs()] == [True, True]
    for shown in (cli("logs", first), cli("jobs", first), cli("history")):
        assert (words in " ".join(shown.stdout.split()), "\x1b" in shown.stdout) == (True, False)


def test_the_report_says_how_each_claim_ended_and_how_long_users_waited():
    first, second = holder("-g8"), waiter()
    output(cli("cancel", status()["claims"][0]["id"]))
    first.finish()
    second.line()
    second.finish()

    def report():
        found = json.loads(output(cli("history", "--json")))
        return found if all(each["ended"] for each in found["claims"]) else None

    found = until(report)
    assert [each["end_reason"] for each in found["claims"]] == [f"cancelled by {USER}", "finished"]
    waits = [each["waited"] for each in found["claims"]]
    assert found["users"][0]["mean_wait"] == pytest.approx(sum(waits) / 2)
    assert found["users"][0]["idle_gpu_seconds"] is None


def test_a_gpu_that_was_excluded_before_its_job_ended_is_not_taken(monkeypatch):
    job, read_contents = holder("--only=0"), acquire.read_contents

    def exclude_and_end_first(*arguments):
        if job.process.returncode is None:
            Path(os.environ["GPUSELECT_CONFIG"]).write_text("exclude = 0")
            job.finish()
        return read_contents(*arguments)

    monkeypatch.setattr(acquire, "read_contents", exclude_and_end_first)
    with claim_best_gpu(prefer=0) as gpu:
        assert gpu.index != 0
