"""Faults that lay between pausing, limits, tmux and the dispatcher."""

import os
import shutil
from pathlib import Path

import pytest

from gpuselect._base import clock
from gpuselect._base.records import ClaimRecord, Moment, PauseNote, Unknown
from gpuselect._store import notes
from gpuselect._store.folder import Folder, try_flock
from gpuselect._store.scan import with_pauses
from tests.pausing.helpers import is_stopped
from tests.standin import Card
from tests.supervisor.helpers import Held, site
from tests.support import (
    GIB,
    cli,
    holder,
    mask_for,
    output,
    python,
    python_job,
    run,
    status,
    supervisors,
    wait_for_exit,
)
from tests.sweeps.helpers import UNTIL_GO, dispatchers, jobs, kill, lines_of, states, submit, until

pytestmark = pytest.mark.exhaustive


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_pausing_a_job_that_started_tmux_leaves_the_other_sessions_alone():
    tmux = ["tmux", "-f", "/dev/null", "-S", "socket"]
    try:
        job = Held("run", f"{' '.join(tmux)} new -d 'sleep 600'; echo $$ >pids; exec sleep 600")
        output(run(*tmux, "new", "-d", "sleep 600 & echo $! >later; wait"))
        later = int(until(lambda: lines_of("later"))[0])
        output(cli("pause", job.claim()["id"]))
        assert (is_stopped(job.pid), is_stopped(later)) == (True, False)
        assert len(output(run(*tmux, "ls")).splitlines()) == 2
        output(cli("cancel", "--all"))
        assert (len(output(run(*tmux, "ls")).splitlines()), is_stopped(later)) == (1, False)
    finally:
        run(*tmux, "kill-server")


def test_on_an_old_driver_a_preemptible_job_obeys_the_sites_limits(driver):
    driver([Card(), Card()], version="550.1")
    site('gpus_per_user = 1\ntime = "1h"')
    holder("--preemptible")
    (claim,) = status()["claims"]
    assert claim["ends_by"] - claim["started"] == pytest.approx(3600)
    assert (mask_for("--preemptible"), mask_for("--preemptible", "-g2")) == (75, 69)


def test_a_preemptible_job_counts_while_it_cannot_give_way(driver):
    gpus = driver([Card(), Card()])
    site('gpus_per_user = 1\ntime = "2s"')
    two = "sleep 600 & echo $! >first; sleep 600 & echo $! >pids; wait"
    job = Held("run", two, preemptible=True, only=0)
    assert mask_for("--preemptible") == "1"
    gpus.cards[0].processes = [(job.pid, GIB), (int(lines_of("first")[0]), GIB)]
    gpus.save()
    cli("run", "--only=0", "--preemptible", "--timeout=0", "--", "true")
    job.says("2 of its processes use CUDA")
    assert mask_for("--preemptible") == 75
    job.says("time limit of 2s")


def test_an_inner_claims_time_stands_still_while_its_outer_claim_is_paused():
    job = Held("inner", time="1h")
    before, outer = job.claim(), min(status()["claims"], key=lambda each: each["started"])
    output(cli("pause", outer["id"]))
    output(cli("resume", outer["id"]))
    assert job.claim()["ends_by"] > before["ends_by"] + 0.05


@pytest.mark.parametrize("step", [-86400, 86400])
def test_setting_the_clock_during_a_pause_changes_no_running_time(tmp_path, monkeypatch, step):
    began = Moment("boot", 100.0, 1e9)
    claim = ClaimRecord("0123abcd", os.geteuid(), Unknown(), (), started=began.wall, began=began)
    with Folder(str(tmp_path)) as folder:
        notes.write_pause_note(folder, claim, PauseNote(step="paused", paused_since=1e9 + 10))
        monkeypatch.setattr(clock, "now", lambda: Moment("boot", 600.0, 1e9 + 500 + step))
        assert with_pauses(folder, claim).running_time(clock.time_of(claim)) == 10


@pytest.mark.parametrize("lesser", ["nice -n 7", "prlimit --nofile=99"])
def test_jobs_do_not_get_the_limits_of_the_command_that_restarts_their_dispatcher(lesser):
    submit(lines=[UNTIL_GO, "nice; ulimit -n"])
    kill(*dispatchers())
    Path("go").touch()
    powerless = ["setpriv", "--bounding-set=-sys_nice,-sys_resource"] * (os.geteuid() == 0)
    listed = run(*powerless, *lesser.split(), "gpuselect", "jobs")
    assert ("jobs would get the lower" in listed.stderr, states()[1]) == (True, "queued")
    output(cli("wait"))
    assert output(cli("logs", jobs()[1]["id"])) == output(run("bash", "-c", "nice; ulimit -n"))


def test_a_claim_leaves_a_c_librarys_signal_handlers_as_they_are():
    assert (
        output(
            python("""
        import ctypes, signal, gpuselect
        libc, numbers = ctypes.CDLL(None), (signal.SIGINT, signal.SIGTSTP, signal.SIGTTOU)
        class Action(ctypes.Structure):
            _fields_ = [("handler", ctypes.c_void_p), ("mask", ctypes.c_byte * 128),
                        ("flags", ctypes.c_int), ("restorer", ctypes.c_void_p)]
        def read(number):
            libc.sigaction(number, None, ctypes.byref(action := Action()))
            return action.handler, action.flags
        for number in numbers:
            with_information = Action(ctypes.cast(libc.getpid, ctypes.c_void_p), flags=4)
            libc.sigaction(number, ctypes.byref(with_information), None)
        before = list(map(read, numbers))
        with gpuselect.claim_best_gpu(): pass
        print(list(map(read, numbers)) == before)
    """)
        )
        == "True"
    )


def test_recent_use_is_not_written_under_someone_elses_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(notes, "_LOCK_PATIENCE", 0)
    claim = ClaimRecord("0123abcd", os.geteuid(), Unknown(), ("GPU-1",), started=1.0)
    path = tmp_path / f"recent-{claim.uid}.json"
    with Folder(str(tmp_path)) as folder:
        with open(path, "w") as other:
            assert try_flock(other.fileno())
            notes.add_recent_use(folder, claim, 2.0)
        assert path.read_text() == ""
        notes.add_recent_use(folder, claim, 2.0)
        assert claim.id in path.read_text()


def test_killing_the_job_by_its_command_line_spares_its_supervisor(claims_dir):
    job = Held("run")
    matches = [each for each in Path("/proc").glob("[0-9]*/cmdline") if _has(each, job.log)]
    assert [each.with_name("comm").read_text() for each in matches] == ["sh\n"]


def _has(command_line, word):
    try:
        return os.fsencode(word) in command_line.read_bytes()
    except OSError:
        return False


def test_a_python_claims_supervisor_ends_with_the_claim(claims_dir):
    job = python_job("""
        import gpuselect
        with gpuselect.claim_best_gpu(): input("in\\n")
        input("out\\n")
    """)
    job.line()
    claim_id = status()["claims"][0]["id"]
    output(cli("pause", claim_id))
    output(cli("resume", claim_id))
    (supervisor,) = supervisors(claims_dir)
    job.tell()
    assert job.line() == "out"
    wait_for_exit(int(supervisor.name))
    assert job.process.poll() is None
