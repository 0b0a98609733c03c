"""A claim ends when its job has ended, and not before."""

import json
import os
import shutil
import signal

import pytest

from tests import support
from tests.standin import Card
from tests.support import HOLD, Job, cli, holder, mask_for, output, python_job, status, waiter

pytestmark = pytest.mark.usefixtures("one_gpu")

CLOSES_ITS_FILES = "import os, sys; os.closerange(3, 1000); print(flush=True); sys.stdin.read()"


def test_sigkill_frees_at_once():
    job = holder()
    assert mask_for() == 75
    job.kill()
    assert mask_for() == "0"


def test_a_killed_job_that_nobody_has_reaped_holds_nothing():
    job = holder()
    job.signal(signal.SIGKILL)
    support.wait_for_exit(job.pid)
    assert mask_for() == "0"


def test_a_stopped_job_keeps_its_claim():
    holder().stop()
    assert mask_for() == 75


def test_a_job_that_closes_its_descriptors_keeps_its_claim():
    job = Job("gpuselect", "run", "--", "python", "-c", CLOSES_ITS_FILES)
    job.line()
    next_job = waiter()
    job.finish()
    assert next_job.line() == "0"


def test_a_job_that_loses_its_launcher_keeps_its_claim():
    launcher = Job("sh", "-c", "gpuselect run -- sh -c 'echo $$; read _'; true")
    pid = int(launcher.line())
    launcher.kill()
    assert mask_for() == 75
    launcher.tell()
    support.wait_for_exit(pid)
    assert mask_for() == "0"


def test_a_background_child_keeps_the_claim():
    job = Job("gpuselect", "run", "--", "sh", "-c", "exec 3<&0; (read _ <&3) & echo")
    job.line()
    job.process.wait()
    next_job = waiter()
    job.tell()
    assert next_job.line() == "0"


def rewrite(claims_dir, change):
    """Kill a holder, and put its record back with a change."""
    job = holder()
    (path,) = claims_dir.glob("**/*.claim")
    record = json.loads(path.read_text())
    job.kill()
    change(record)
    path.with_name("0123abcd.claim").write_text(json.dumps(record) + "\n")


def a_bystander():
    """A running process that is not an ancestor, whose claim would be an outer one."""
    pid = Job("cat").pid
    with open(f"/proc/{pid}/stat") as stat:
        return {"pid": pid, "start": int(stat.read().rpartition(")")[2].split()[19])}


@pytest.mark.parametrize(
    ("process", "expected"),
    [
        ({}, 75),
        ({"start": 1}, "0"),
        ({"space": "an-earlier-boot/pid:[4026531836]"}, "0"),
    ],
    ids=["the same process", "a recycled pid", "after a reboot"],
)
def test_a_pid_keeps_a_claim_alive_only_as_the_same_process(claims_dir, process, expected):
    rewrite(claims_dir, lambda record: record["process"].update(a_bystander() | process))
    assert mask_for() == expected


def test_a_newer_format_is_honoured_as_exclusive(claims_dir):
    def from_the_future(record):
        record["process"].update(a_bystander())
        record.update(format=99, budgets={"new": "shape"}, kind=7)

    rewrite(claims_dir, from_the_future)
    assert mask_for("--memory=1G") == 75


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_cancelled_waiter_leaves_nothing(machine, interruption):
    machine("pcie-server")
    holder("-g2")
    cancelled = waiter("-g3")
    cancelled.signal(interruption)
    assert "Traceback" not in cancelled.finish().stderr
    assert (len(status()["claims"]), status()["waiting"]) == (1, [])
    assert mask_for("-g2") == "2,3"


def test_release_by_id_ends_a_claim_and_signals_nothing():
    job, next_job = holder(), waiter()
    output(cli("release", status()["claims"][0]["id"]))
    assert next_job.line() == "0"
    assert job.finish().returncode == 0


def delete_files(folder):
    for path in folder.glob("**/*"):
        if not path.is_dir():
            path.unlink(missing_ok=True)


def garble_records(folder):
    for path in folder.glob("**/*.claim"):
        path.write_bytes(b"\xff{")


@pytest.mark.parametrize(
    "damage", [delete_files, garble_records, lambda folder: shutil.rmtree(folder / "described")]
)
@pytest.mark.parametrize(
    "start",
    [
        lambda: Job("gpuselect", "run", "--", *HOLD),
        lambda: Job("bash", "-c", 'eval "$(gpuselect env)"; echo; read _'),
        lambda: python_job(
            "import gpuselect; gpuselect.claim_best_gpu().acquire(); print(); input()"
        ),
    ],
    ids=["run", "hook", "python"],
)
def test_a_cleaner_frees_nothing_and_blocks_nothing(claims_dir, start, damage):
    job = start()
    job.line()
    damage(claims_dir)
    next_job = waiter()
    assert "record is missing" in next_job.notice
    job.kill()
    assert next_job.line() == "0"


def test_a_waiter_whose_file_is_deleted_is_still_served(claims_dir):
    job, next_job = holder(), waiter()
    delete_files(claims_dir)
    job.kill()
    assert next_job.line() == "0"


def test_the_folder_does_not_grow_with_past_jobs(claims_dir):
    for _ in range(4):
        job = python_job("import gpuselect; gpuselect.claim_best_gpu().acquire(); print(); input()")
        job.line()
        waiter().kill()
        job.kill()
    output(support.python("import gpuselect\nwith gpuselect.claim_best_gpu(): pass"))
    assert sorted(path.name for path in (claims_dir / "described").iterdir()) == [
        f"history-{os.getuid()}.jsonl",
        f"recent-{os.getuid()}.json",
    ]


def test_described_claims_stay_apart_from_real_ones(driver, tmp_path):
    driver([Card()])
    saved = tmp_path / "saved.json"
    saved.write_text(output(cli("status", "--json", GPUSELECT_MACHINE=None)))
    holder(GPUSELECT_MACHINE=None)
    assert mask_for(GPUSELECT_MACHINE=None) == 75
    assert mask_for(GPUSELECT_MACHINE=saved) == "-1,0"
