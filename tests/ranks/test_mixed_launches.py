"""Ranks without GPUs, launches without tables, and a launch in the history."""

import json
import os
import shlex

import pytest

from tests.ranks.launches import RANK, SHOW, by_rank, open_mpi, tables
from tests.supervisor.helpers import SAVER
from tests.support import Job, cli, holder, output, status, until
from tests.sweeps.helpers import lines_of


@pytest.fixture(autouse=True)
def eight_gpus(machine):
    machine("dgx-a100")


def test_io_servers_get_no_gpu_and_the_others_one_each(mpi):
    io = ["sh", "-c", f'echo "{RANK} none${{CUDA_VISIBLE_DEVICES-unset}}"']
    launch = mpi.wrap("--no-gpu-ranks=0-1", "-n", 2, *io, ":", "-n", 4, *SHOW)
    masks = by_rank(output(launch).splitlines())
    assert (masks[:2], sorted(masks[2:])) == (["none", "none"], ["0", "1", "2", "3"])
    assert status()["claims"] == []


def test_a_dry_run_shows_them_and_a_rank_that_does_not_exist_is_refused(ompi):
    shown = output(cli("mpirun", "--dry-run", "--no-gpu-ranks=1", "-n", 3, "true"))
    places = [line.split(": ")[1].partition(",")[0] for line in sorted(shown.splitlines())]
    assert places == ["GPU 0", "no GPU", "GPU 1"]
    refused = cli("mpirun", "--no-gpu-ranks=2", "-n", 2, "true")
    assert (refused.returncode, "count from 0" in refused.stderr) == (2, True)


def test_no_tables_keeps_the_report(ompi, tmp_path):
    launch = cli("mpirun", "--no-tables", f"--report={tmp_path}/r.json", "-n", 2, "true")
    assert (launch.returncode, tables(launch.stderr)) == (0, {})
    assert len(json.loads((tmp_path / "r.json").read_text())["ranks"]) == 2


def test_a_launch_is_one_row_of_history_and_keeps_its_ranks_in_json(ompi):
    output(cli("mpirun", "-n", 3, "gpuselect", "run", "--", "true"))
    claims = json.loads(output(cli("history", "--json")))["claims"]
    ranks = [each for each in claims if each["outer"] is None]
    assert (len(claims), len(ranks), len({each["launch"] for each in ranks} - {None})) == (6, 3, 1)
    rows = [row for row in output(cli("history")).splitlines() if row[:8] in str(claims) and row]
    assert ["[3 ranks] [3 inner]" in row for row in rows] == [True]


def test_no_rank_is_blamed_for_a_time_limit(ompi):
    launch = cli("mpirun", "--time=1s", "-n", 2, "sleep", 600)
    assert ("time limit" in launch.stderr, "ended first" in launch.stderr) == (True, False)


def test_no_rank_is_blamed_for_a_cancellation(ompi):
    launch = Job("gpuselect", "mpirun", "-n", 2, "sleep", 600)
    launch.says("memory at the start")
    output(cli("cancel", "--all"))
    assert "ended first" not in launch.finish().stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
@pytest.mark.parametrize("launcher", ["gpuselect mpirun {}", "mpirun {} gpuselect bind --"])
def test_two_launches_that_open_mpi_binds_to_one_core_get_different_cores(ompi, launcher):
    def launch(options):
        show = "grep Cpus_allowed_list /proc/self/status; exec sleep 600"
        return Job(*launcher.format(f"-n 1 --bind-to hwthread {options}").split(), "sh", "-c", show)

    launches = [launch(""), launch("")]
    cpus = [int(each.line().split()[1]) for each in launches]
    assert cpus[0] != cpus[1]
    launches.append(by_hand := launch("--cpu-set 0"))
    assert int(by_hand.line().split()[1]) == min(cpus)
    by_hand.says("give mpirun --bind-to none")
    for each in launches:
        each.process.terminate()
        each.finish()


def test_ranks_beside_one_processor_get_whole_cores(machine):
    machine("dgx-h100")
    shown = output(cli("bind", "--dry-run", "--bind-cpu", "--local-size=8", **open_mpi(0, 8)))
    assert "0-13,112-125" in shown.splitlines()[0]


def test_the_time_limit_reaches_a_rank_without_a_gpu_and_counts_from_the_launchs_start(
    ompi, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    busy = holder("--only=0")
    launch = Job(
        *("gpuselect", "mpirun", "--only=0", "--time=2s", "--no-gpu-ranks=0", "-n", 2),
        *shlex.split(SAVER),
    )
    until(lambda: status()["waiting"])
    assert lines_of("pids") == []
    busy.finish()
    assert launch.finish().stdout.split() == ["saved"] * 2
