import json
import os
import select
import shutil
import socket
from pathlib import Path

import pytest

from gpuselect._base.proc import lineage, open_pidfd
from tests.recipes import slurm as one_node
from tests.support import PATIENCE, Job, holder, output, status


@pytest.fixture(autouse=True)
def project(claims_dir, machine, tmp_path, monkeypatch):
    """A user's folder, on a machine of four GPUs."""
    machine("pcie-server")
    folder = tmp_path / "project"
    folder.mkdir()
    for name in ("mycode.py", "train.py", "app"):
        shutil.copy(Path(__file__).with_name("mycode.py"), folder / name)
    (folder / "app").chmod(0o755)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RECIPE_SOCKET", str(tmp_path / "socket"))
    return folder


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """slurm(extra) starts a Slurm with these further settings."""
    if reason := one_node.why_not():
        pytest.skip(reason)
    return lambda extra="": monkeypatch.setenv(
        "SLURM_CONF", str(one_node.start(tmp_path / "slurm", extra))
    )


@pytest.fixture
def observe():
    """observe(command) runs it, and returns the GPU that each call of `train` used.

    GPUs 0 and 1 are someone else's unless `taken` says otherwise. The first two calls are held
    until both have come, to see two workers at once.
    """

    def run_observed(*command, taken="0,1"):
        others = [holder(f"--only={index}") for index in taken.split(",") if index]
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
            server.bind(os.environ["RECIPE_SOCKET"])
            server.listen()
            job = Job(*command)
            used, held = [], []
            for call, report in _calls(server, job):
                _assert_claimed(report)
                used.append(report["index"])
                held.append(call)
                while len(used) >= 2 and held:
                    held.pop().close()
        output(job.finish())
        assert used[0] != used[1]
        assert [each["pid"] for each in status()["claims"]] == [each.pid for each in others]
        return used

    return run_observed


def _calls(server, job):
    with open(open_pidfd(job.pid)) as end:
        while server in (ready := select.select([server, end], [], [], PATIENCE)[0]):
            call = server.accept()[0]
            yield call, json.loads(call.recv(1000))
    assert ready, "the recipe hangs"


def _assert_claimed(report):
    now = status()
    uuid = now["gpus"][report["index"]]["uuid"]
    owners = {claim["pid"] for claim in now["claims"] if uuid in claim["gpus"]}
    assert owners & {process.pid for process in lineage(report["pid"])}
