import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.accounts import as_user, needs_root
from tests.support import Job, cli, holder, mask_for, output, request_job, run, status, waiter


def id_in(result):
    output(result)
    return re.search(r"reservation ([0-9a-f]{8}): ", result.stderr)[1]


def test_it_outlives_its_shell_and_the_exports_put_work_inside(machine):
    machine("dgx-a100")
    script = """
        eval "$(gpuselect reserve --for 4h -g 2 --only 2-3 --label notebook)"
        echo "$CUDA_VISIBLE_DEVICES"
        gpuselect run --timeout 0 -- gpuselect status --json
    """
    result = run("bash", "-ec", script)
    mask, _, seen_inside = output(result).partition("\n")
    outer, inner = json.loads(seen_inside)["claims"]
    assert mask == "2,3" and inner["outer"] == outer["id"] == id_in(result)

    (claim,) = status()["claims"]
    assert (claim["id"], claim["pid"], claim["label"]) == (outer["id"], None, "notebook")
    assert claim["expires"] - claim["started"] == pytest.approx(4 * 3600, abs=5)
    assert mask_for("--only=2-3") == 75
    assert mask_for("-g2", "--reservation", claim["id"]) == "2,3"


def test_release_in_the_shell_undoes_the_exports(one_gpu):
    script = """
        eval "$(gpuselect reserve --for 1h)"; eval "$(gpuselect release)"
        echo "${CUDA_VISIBLE_DEVICES-unset} ${GPUSELECT_CLAIM-unset}"
    """
    assert output(run("bash", "-ec", script)) == "unset unset"
    assert status()["claims"] == []


def test_it_expires_by_itself_and_a_waiter_follows(one_gpu):
    reservation = id_in(cli("reserve", "--for=1s"))
    assert request_job().line() == "0"
    (past,) = json.loads(output(cli("history", "--json")))["claims"]
    assert past["id"] == reservation and past["ran"] == pytest.approx(1, abs=0.5)
    assert status()["claims"][0]["started"] >= past["ended"] - 0.01
    assert mask_for("--reservation", reservation) == 69


def test_release_wakes_a_waiter_but_jobs_inside_keep_their_gpus(machine):
    machine("dgx-a100")
    reservation = id_in(cli("reserve", "--for=1h", "-g2", "--only=0-1"))
    inside = holder("--reservation", reservation, "--only=0")
    for_the_spare, for_the_used = waiter("--only=1"), waiter("--only=0")
    output(cli("release", reservation))
    assert for_the_spare.line() == "1"
    assert [each["pid"] for each in status()["waiting"]] == [for_the_used.pid]
    inside.finish()
    assert for_the_used.line() == "0"


def test_a_job_inside_keeps_its_gpu_past_the_expiry(one_gpu):
    script = 'eval "$(gpuselect reserve --for 2s)"; exec gpuselect run -- sh -c "echo in; read _"'
    job = Job("bash", "-c", script)
    job.line()
    while len(claims := status()["claims"]) > 1:
        pass
    assert [(claim["pid"], claim["outer"]) for claim in claims] == [(job.pid, None)]
    assert mask_for() == 75


@pytest.mark.parametrize("flags", ["", "--for=0", "--for=31d", "--for=soon", "--for=1h --bind-cpu"])
def test_bad_input_reserves_nothing_and_fails_the_eval(one_gpu, claims_dir, flags):
    result = run("bash", "-c", f'eval "$(gpuselect reserve {flags})"')
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1
    assert not claims_dir.exists()


def test_the_id_of_a_submitted_job_is_told_to_be_one(one_gpu):
    job_id = output(cli("submit", "--wait", "--", "true"))
    for command in (["release", job_id], ["reserve", "--for=1h", "--extend", job_id[:5]]):
        result = cli(*command)
        assert (result.returncode, f"{job_id} is a submitted job" in result.stderr) == (2, True)


@needs_root
def test_another_user_can_neither_use_nor_end_it(public, one_gpu, machine):
    (public / "machine.json").write_text(one_gpu.read_text())
    machine(public / "machine.json")
    reservation = id_in(run(*as_user(61001, "reserve", "--for=1h")))
    job = ("run", "--timeout=0", "--", "true")
    assert run(*as_user(61002, *job), GPUSELECT_CLAIM=reservation).returncode == 75
    named = run(*as_user(61002, "run", "--reservation", reservation, *job[1:]))
    assert named.returncode == 69 and "belongs to 61001" in named.stderr
    ended = run(*as_user(61002, "release", reservation))
    assert ended.returncode == 2 and "only they can end it" in ended.stderr
    assert [(each["id"], each["user"]) for each in status()["claims"]] == [(reservation, "61001")]


@pytest.mark.parametrize("stderr", ["pipe", "socket"])
def test_the_supervisor_for_the_sites_idle_keeps_no_stderr_open(one_gpu, stderr):
    Path(os.environ["GPUSELECT_CONFIG"]).write_text('[limits]\nidle = "1h"')
    ours, theirs = os.pipe() if stderr == "pipe" else map(socket.socket.detach, socket.socketpair())
    command = ["gpuselect", "reserve", "--for=1h"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    with open(ours) as said:
        output(cli("release", re.search(r"reservation (\w+):", said.read())[1]))
