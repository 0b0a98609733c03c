"""Lists work wherever ssh does, and leave the user's own ssh sessions alone."""

import json
import socket
import tempfile
from pathlib import Path

import pytest

from gpuselect import NoSuchGpuError
from gpuselect._hosts.ssh import check_hosts, own_versions
from tests.hosts.lab import listening_addresses
from tests.support import Job, cli, output, status
from tests.sweeps.helpers import dispatchers, gate, jobs, lines_of, states, submit, until

ROUTES = ["ProxyJump jump", "ProxyJump jump,jump", "ProxyCommand ssh -W %h:%p jump"]


def error_of(host, **environment):
    shown = cli("status", f"--hosts={host}", "--json", **environment)
    return json.loads(shown.stdout)["hosts"][0]["error"]


def test_a_list_runs_behind_a_jump_host_and_opens_no_port(lab, network):
    jump = lab.add("jump", node=network.add())
    inner = lab.add("inner", node=network.add_behind(jump.node))
    inner.start("DisableForwarding yes")
    assert "unreachable" in error_of("inner")
    lab.configure("Host inner", "ProxyJump jump")
    (job_id,) = submit("--hosts=inner", lines=[f"{gate('one')}; echo $LAB_HOST"])
    until(lambda: lines_of("started"))
    assert listening_addresses(*dispatchers(), *inner.pids()) == []
    Path("one").touch()
    output(cli("wait"))
    assert output(cli("logs", job_id)) == "inner"


@pytest.mark.exhaustive
def test_a_job_outlives_a_network_that_swallows_its_packets(lab, network):
    a = lab.add("a", node=network.add())
    first, _ = submit("--hosts=a", lines=[f"echo before; {gate('one')}; echo after", "true"])
    until(lambda: cli("logs", first).stdout and status(**a.environment)["waiting"])
    network.unplug(a.node)
    until(lambda: not status(**a.environment)["waiting"])
    Path("one").touch()
    network.plug_in(a.node)
    output(cli("wait"))
    assert (output(cli("logs", first)), lines_of("started")) == ("before\nafter", ["one"])


@pytest.mark.parametrize("route", ROUTES)
def test_no_hop_becomes_the_users_control_master(lab, route):
    lab.add("a"), lab.add("jump")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        sharing = ["ControlMaster auto", f"ControlPath {sockets}/%n", "ControlPersist 5"]
        lab.configure("Host a", route, "Host *", *sharing)
        until(lambda: error_of("a") is None)
        assert list(Path(sockets).iterdir()) == []


@pytest.mark.parametrize("route", ROUTES)
def test_no_hop_opens_a_password_dialog(lab, tmp_path, route):
    lab.add("a"), lab.add("jump").start("PubkeyAuthentication no")
    lab.configure("Host a", route)
    (dialog := tmp_path / "dialog").write_text("#!/bin/sh\ntouch asked\n")
    dialog.chmod(0o755)
    error = error_of("a", SSH_ASKPASS=dialog, SSH_ASKPASS_REQUIRE="force", DISPLAY=":0")
    assert ("denied" in error, Path("asked").exists()) == (True, False)


def test_a_connection_that_a_busy_jump_host_drops_is_tried_again(lab):
    lab.add("a"), (jump := lab.add("jump")).start("MaxStartups 1")
    lab.configure("Host a", "ProxyJump jump")
    with socket.create_connection((jump.address, jump.port)) as other_login:
        other_login.recv(1)
        asking = Job("gpuselect", "status", "--hosts=a")
        until(lambda: "MaxStartups" in (jump.home / "sshd.log").read_text())
    asking.finish()
    assert "Accepted publickey" in (jump.home / "sshd.log").read_text()


def test_a_host_with_another_dask_is_named_and_left_out(lab, tmp_path):
    (package := tmp_path / "site/distributed-2020.12.0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: distributed\nVersion: 2020.12.0\n")
    lab.add("a"), lab.add("b").start_with(PYTHONPATH=package.parent)
    submitted = cli("submit", "--hosts=b,a", "--wait", "-f", "-", input="true\n" * 3)
    assert "b is not used for now: it has distributed 2020.12.0" in submitted.stderr
    assert (states(), {job["host"] for job in jobs()}) == (["done"] * 3, {"a"})


def test_a_clusters_host_needs_the_same_python(lab):
    lab.add("a")
    versions = own_versions(with_python=True)
    assert check_hosts(["a"], versions, gpus=1, words={}) == ["127.0.0.1"]
    with pytest.raises(NoSuchGpuError, match=r"install Python 3\.10 there"):
        check_hosts(["a"], versions | {"Python": "3.10"}, gpus=1, words={})
