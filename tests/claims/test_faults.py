"""No fault leads to two holders, or to a GPU that is stuck."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.standin import Card
from tests.support import (
    Job,
    cli,
    holder,
    mask_for,
    output,
    python,
    python_job,
    run,
    status,
    waiter,
)

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("fault", ["error", "full disk", "kill"])
@pytest.mark.parametrize("scenario", ["claim", "wait"])
def test_a_fault_at_each_file_operation_in_turn(driver, claims_dir, scenario, fault):
    driver([Card(), Card()])
    holder("--only=0")
    steps = output(run(sys.executable, Path(__file__).with_name("saboteur.py"), scenario, fault))
    assert int(steps) > 30
    expected = [".bell", ".claim", ".json", ".jsonl", ".watch"]
    left = (path.suffix for path in claims_dir.glob("*.*"))
    # The holder's supervisor writes its note when it chooses.
    assert sorted(each for each in left if each not in (".activity", ".draft")) == expected


def test_a_disk_that_is_really_full(one_gpu, tmp_path, in_namespaces):
    script = f"""
        mount -t tmpfs -o size=16k none {tmp_path}/claims
        cat /dev/zero >{tmp_path}/claims/ballast 2>/dev/null
        gpuselect run -- true; echo $?
        rm {tmp_path}/claims/ballast
        gpuselect run --timeout 0 -- true; echo $?
    """
    (tmp_path / "claims").mkdir()
    result = run(*in_namespaces, "sh", "-c", script)
    assert (result.stdout.split(), "free some space" in result.stderr) == (["69", "0"], True)


def test_a_process_stopped_inside_the_lock_is_named(one_gpu, claims_dir):
    assert mask_for() == "0"
    locker = python_job(f"""
        import fcntl, os
        fcntl.flock(os.open("{claims_dir}/described", os.O_RDONLY), fcntl.LOCK_EX)
        input("locked\\n")
    """)
    locker.line()
    locker.stop()
    refused = cli("run", "--timeout=0.1", "--", "true")
    assert (refused.returncode, f"kill -CONT {locker.pid}" in refused.stderr) == (75, True)
    assert status()["claims"] == []
    patient = waiter()
    assert f"stopped process {locker.pid}" in patient.notice
    locker.signal(signal.SIGKILL)
    assert patient.line() == "0"


@pytest.mark.parametrize("hours", [-100, 100])
@pytest.mark.parametrize("command", ["reserve --for=1h", "env"])
def test_a_change_of_the_clock_ends_no_claim(one_gpu, command, hours):
    shell = Job("bash", "-c", f'eval "$(gpuselect {command})"; echo; read _')
    shell.line()
    code = f"""
        import time, gpuselect
        now = time.time
        time.time = lambda: now() + {hours} * 3600
        print(gpuselect.rank_gpus())
    """
    assert output(python(code)) == "[]"


@pytest.mark.parametrize(("hours", "expected"), [(0, 75), (-2, "0")])
def test_after_a_reboot_a_reservation_goes_by_the_calendar(one_gpu, claims_dir, hours, expected):
    output(cli("reserve", "--for=1h"))
    (path,) = claims_dir.glob("**/*.claim")
    record = json.loads(path.read_text())
    record["expires"].update(boot="earlier", wall=record["expires"]["wall"] + hours * 3600)
    path.write_text(json.dumps(record))
    assert mask_for() == expected


def record_with(**fields):
    return json.dumps({"format": 1, "kind": "run", "gpus": ["GPU-1"], **fields})


def sparse_terabyte(path):
    path.touch()
    os.truncate(path, 2**40)


LEFTOVERS = {
    "a fifo": os.mkfifo,
    "a folder": Path.mkdir,
    "a link to an endless file": lambda path: path.symlink_to("/dev/zero"),
    "a link to a user's file": lambda path: path.symlink_to(path.parents[2] / "thesis"),
    "a huge file": sparse_terabyte,
    "deep nesting": lambda path: path.write_text("[" * 100_000),
    "wrong types": lambda path: path.write_text(record_with(process={"pid": "x"}, budgets=7)),
    "impossible numbers": lambda path: path.write_text(
        record_with(expires={"boot": "", "uptime": float("nan"), "wall": float("inf")})
    ),
}


@pytest.mark.parametrize("make", LEFTOVERS.values(), ids=LEFTOVERS)
def test_odd_files_in_the_folder_harm_nobody(one_gpu, claims_dir, tmp_path, make):
    (claims_dir / "described").mkdir(parents=True)
    (tmp_path / "thesis").write_text("mine")
    for name in ("0badf00d.claim", "0badf00d.bell", "1-0badf00d.wait", "history-0.jsonl"):
        make(claims_dir / "described" / name)
    assert status()["claims"] == []
    assert json.loads(output(cli("history", "--json")))["claims"] == []
    first, second = holder(), waiter()
    first.finish()
    assert (second.line(), (tmp_path / "thesis").read_text()) == ("0", "mine")
