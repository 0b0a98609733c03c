"""Two pretend hosts. Their `ssh` stays on this machine, and gives each a claims folder."""

import json
import os
import socket

import pytest

from tests.ranks.launches import SHOW, by_rank, tables, wait_for_trace
from tests.standin import Card
from tests.support import GIB, cli, holder, output, run

HOSTS = ("127.0.0.2", "127.0.0.3")
_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
rm -f "$TMPDIR"/gpuselect-ranks-*/reports
export GPUSELECT_DIR={root}/$host TMPDIR=$TMPDIR/${{host##*.}}
mkdir -p "$TMPDIR"
exec {enter} "{rename}$*"
"""


@pytest.fixture
def renames():
    """Whether this user may give each host a name of its own."""
    return run("sh", "-c", "unshare --map-root-user --uts hostname a").returncode == 0


@pytest.fixture
def two_hosts(mpi, machine, tmp_path, renames):
    machine("polaris")
    enter = "unshare --map-root-user --uts sh -c" if renames else "sh -c"
    ssh = tmp_path / "ssh"
    ssh.write_text(_SSH.format(root=tmp_path, enter=enter, rename="hostname $host; " * renames))
    ssh.chmod(0o755)
    slots = ",".join(f"{host}:2" for host in HOSTS)
    if mpi.name == "MPICH":
        return ["-genvnone", "-launcher", "ssh", "-launcher-exec", ssh, "-hosts", slots, "-n", 4]
    if not any(name.startswith(("e", "w")) for _, name in socket.if_nameindex()):
        pytest.skip("Open MPI's daemons need a network interface besides the loopback")
    return ["--prtemca", "plm_ssh_agent", ssh, "--host", slots, "-n", 4]


def test_one_table_for_the_whole_job(mpi, two_hosts, tmp_path, renames):
    holder("--only=0", GPUSELECT_DIR=tmp_path / HOSTS[1])
    tagged = ["--output", "tag"] if mpi.name == "Open MPI" else ["-l"]
    result = mpi.wrap("--report", tmp_path / "ranks.json", *tagged, *two_hosts, *SHOW)
    shown = by_rank(line.partition(" ")[2] for line in output(result).splitlines())
    assert shown == ["0", "1", "1", "2"]
    names = [host if renames else os.uname().nodename for host in HOSTS for _ in range(2)]
    expected = [[name, str(rank), shown[rank]] for rank, name in enumerate(names)]
    assert [[row[:3] for row in rows] for rows in tables(result.stderr).values()] == [expected] * 2
    assert "@" not in result.stderr
    ranks = json.loads((tmp_path / "ranks.json").read_text())["ranks"]
    assert [rank["local_rank"] for rank in ranks] == [0, 1, 0, 1]


def test_a_timeout_on_one_host_ends_the_job_and_frees_the_other(mpi, two_hosts, tmp_path, gate):
    holder("-g3", GPUSELECT_DIR=tmp_path / HOSTS[1])
    result = mpi.wrap("--timeout=0.5", *two_hosts, *gate.hold)
    assert (result.returncode, result.stderr.count("still busy")) == (75, 1)
    assert output(cli("run", "-g4", "true", GPUSELECT_DIR=tmp_path / HOSTS[0])) == ""


@pytest.mark.parametrize("mpi", ["ompi"], indirect=True)
def test_every_hosts_memory_is_traced_as_it_runs(mpi, two_hosts, driver, tmp_path, gate):
    standin, trace = driver([Card(), Card()]), tmp_path / "m.csv"
    files = ["--trace", trace, "--report", tmp_path / "ranks.json"]
    job = mpi.start(*files, *two_hosts, *gate.hold, GPUSELECT_MACHINE=None)
    expected = {}
    for rank, gpu, pid in (map(int, job.line().split()) for _ in range(4)):
        standin.cards[gpu].processes.append((pid, (rank + 1) * GIB))
        expected[rank, gpu] = rank + 1
    standin.save()
    wait_for_trace(trace, expected)
    gate.open()
    assert "@" not in job.finish().stderr
    assert all(rank["ended"] for rank in json.loads((tmp_path / "ranks.json").read_text())["ranks"])
