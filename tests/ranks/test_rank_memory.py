"""Each rank's memory over time: the trace, the plot, the warnings and the last table."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from gpuselect._base.errors import UsageError
from gpuselect._base.units import Percent
from gpuselect._ranks import rows as limits
from gpuselect._ranks.monitor import Monitor, parse_warn_at, sparkline
from gpuselect._ranks.mpirun import ExitOrder
from gpuselect._ranks.outputs import Outputs, draw
from tests.ranks.launches import by_rank, open_mpi, read_trace, seated, wait_for_trace
from tests.standin import Card
from tests.support import GIB, cli, output, run, status

HOST = os.uname().nodename


class Launch:
    """A monitor with ranks that the test plays, on a clock that the test turns."""

    def __init__(self, monkeypatch, ranks, trace=None, warn_at=None, budget=None, per_gpu=1):
        self.now = 0.0
        monkeypatch.setattr("gpuselect._ranks.monitor.time", self)
        self.files = Outputs(None, trace and str(trace), None)
        self.monitor = Monitor(self.files.trace, warn_at, shows_placement=False)
        self.peaks = [0] * ranks
        for rank in range(ranks):
            index = str(rank // per_gpu % 4)
            row = {"rank": rank, "host": f"node{rank // per_gpu // 4}", "name": "A100", "cpus": "0"}
            row |= {"gpus": [f"GPU-{index}"], "indices": [index], "world_size": ranks}
            row |= {"memory_free": 80 * GIB, "memory_total": 80 * GIB, "memory_budget": budget}
            self.monitor.note(row | {"memory_peak": None, "device_memory_peak": None})

    def monotonic(self):
        return self.now

    def use(self, rank, gib):
        size = int(gib * GIB)
        self.peaks[rank] = max(self.peaks[rank], size)
        (uuid,) = self.monitor.rows()[rank]["gpus"]
        self.monitor.note({"rank": rank, "used": {uuid: size}, "memory_peak": self.peaks[rank]})

    def run_for(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now += self.monitor.tick() + 1e-9


def test_a_rank_on_its_siblings_gpu_is_named_everywhere(ompi, driver, gate, tmp_path):
    standin, trace = driver([Card(), Card()]), tmp_path / "m.csv"
    job = ompi.start(
        "--mask=job", "--warn-at=70%", "--trace", trace, "--map=0,1", "-n", 2, *gate.hold
    )
    pids = [int(line.split()[1]) for line in by_rank([job.line(), job.line()])]
    standin.cards[0].processes = [(pids[0], 2 * GIB), (pids[1], 60 * GIB)]
    standin.save()
    assert f"rank 1 on {HOST} uses 60.0 GiB" in job.says("on GPU 0; its own is GPU 1")
    wait_for_trace(trace, {(0, 0): 2, (1, 0): 60, (1, 1): 0})
    assert [(each["pid"], each["memory"]) for each in status()["unclaimed"]] == [
        (pids[1], 60 * GIB)
    ]
    assert "Rank 1, claim" in output(cli("status"))
    gate.open()
    ended = job.finish()
    assert (ended.returncode, "60.0 GiB  60.0 GiB on GPU 0 (rank 0's)" in ended.stderr) == (0, True)


def test_a_leak_is_traced_named_plotted_and_marked(mpi, driver, gate, tmp_path):
    standin = driver([Card(), Card()])
    trace, report, plot = (tmp_path / name for name in ("m.csv", "m.json", "m.svg"))
    files = ["--trace", trace, "--report", report, *["--plot", plot] * (mpi.name == "MPICH")]
    # With a child left behind, Open MPI would wait for it when the rank is killed.
    hold = ["sh", "-c", gate.hold[2].replace("flock", "exec flock --no-fork")]
    job = mpi.start(*files, "--warn-at=90%", "--memory=10G", "--map=0,1", "-n", 2, *hold)
    pids = [int(line.split()[1]) for line in by_rank([job.line(), job.line()])]
    for size in (1, 9.5, 12, 3):
        standin.cards[0].processes = [(pids[0], 2 * GIB)]
        standin.cards[1].processes = [(pids[1], int(size * GIB))]
        standin.save()
        wait_for_trace(trace, {(0, 0): 2, (1, 1): size})
        if size == 9.5:
            assert f"rank 1 on {HOST} uses 9.5 GiB" in job.says("95% of 10.0 GiB, its budget")
        if size == 12:
            job.says(f"rank 1 on {HOST}: this job uses 12.0 GiB")
    began = time.time()
    os.kill(pids[1], signal.SIGKILL)
    result = job.finish()

    assert result.returncode != 0
    assert "its budget on GPU" not in result.stderr
    steady, leaking = result.stderr.splitlines()[-2:]
    assert leaking.endswith("12.0 GiB  ended first, over its budget of 10.0 GiB")
    assert (steady.endswith("2.0 GiB"), "█" in steady, "█" in leaking) == (True, False, True)
    ranks = json.loads(report.read_text())["ranks"]
    assert [rank["over_budget"] for rank in ranks] == [False, True]
    assert began < ranks[1]["ended"] <= ranks[0]["ended"] < time.time()
    assert trace.read_text().startswith("time,host,rank,gpu,memory_used\n")
    assert plot not in files or f"rank 1: {HOST}, GPU 1" in plot.read_text()


def test_a_rank_has_a_row_for_each_gpu_and_a_kill_leaves_them_whole(ompi, driver, gate, tmp_path):
    standin, trace = driver([Card(), Card()]), tmp_path / "m.csv"
    job = ompi.start("--trace", trace, "--gpus-per-rank=2", "-n", 1, *gate.hold)
    pid = int(job.line().split()[2])
    standin.cards[0].processes, standin.cards[1].processes = [(pid, GIB)], [(pid, 4 * GIB)]
    standin.save()
    wait_for_trace(trace, {(0, 0): 1, (0, 1): 4})
    job.kill()
    assert trace.read_text().endswith(f",{HOST},0,1,{4 * GIB}\n")


@pytest.mark.parametrize("ranks", [2, 100])
def test_a_long_trace_is_bounded_and_keeps_its_spikes(monkeypatch, tmp_path, ranks):
    monkeypatch.setattr(limits, "MOST_STEPS", 100)
    monkeypatch.setattr(limits, "MOST_VALUES", 2000)
    (tmp_path / "link.csv").symlink_to("m.csv")
    launch = Launch(monkeypatch, ranks, tmp_path / "link.csv")
    for rank in range(ranks):
        launch.use(rank, 1)
    launch.run_for(3600)
    launch.use(1, 50)
    launch.use(1, 2)
    launch.run_for(5 * 3600)
    rows = read_trace(tmp_path / "m.csv")
    assert min(100 * ranks, 2000) / 2 <= len(rows) <= min(100 * ranks, 2000)
    times = [float(row["time"]) for row in rows]
    assert (times == sorted(times), times[-1] > 5.4 * 3600) == (True, True)
    sizes = [int(row["memory_used"]) // GIB for row in rows if row["rank"] == "1"]
    assert (sizes[0], sizes.count(50), sizes[-1]) == (1, 1, 2)
    assert not list(tmp_path.glob("*.tmp"))


def test_a_full_disk_leaves_whole_lines_and_is_said_once(tmp_path):
    code = f"""if True:
        import resource, pytest
        from tests.ranks.test_rank_memory import Launch
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        launch = Launch(pytest.MonkeyPatch(), 1, "{tmp_path}/m.csv")
        launch.use(0, 1)
        launch.run_for(2)
        print(launch.files.finish(launch.monitor.rows(), launch.monitor.timeline))
    """
    result = run(sys.executable, "-c", code, PYTHONPATH=os.pathsep.join(sys.path))
    assert (output(result), result.stderr.count("--trace: cannot write")) == ("False", 1)
    assert [row["memory_used"] for row in read_trace(tmp_path / "m.csv")] == [str(GIB)] * 2


def test_ranks_that_fill_a_gpu_together_have_the_largest_named(monkeypatch, capsys):
    launch = Launch(monkeypatch, 4, warn_at=Percent(90), per_gpu=2)
    capsys.readouterr()
    for rank, gib in [(0, 50), (2, 71), (1, 23), (1, 24), (2, 72), (2, 79)]:
        launch.use(rank, gib)
    assert capsys.readouterr().err.splitlines() == [
        "gpuselect: rank 0 on node0 uses the most, 50.0 GiB, of the ranks that share GPU 0; "
        "together they use 73.0 GiB, 91% of 80.0 GiB",
        "gpuselect: rank 2 on node0 uses 72.0 GiB, 90% of 80.0 GiB on GPU 1",
    ]


def test_where_a_ranks_use_is_hidden_the_gpus_is_warned_of(monkeypatch, capsys):
    launch = Launch(monkeypatch, 1, warn_at=Percent(90))
    launch.monitor.note({"rank": 0, "used": {}, "device_memory_peak": 76 * GIB})
    assert "all processes together use 76.0 GiB, 95%" in capsys.readouterr().err


def test_what_warn_at_takes():
    assert {parse_warn_at(text) for text in ("90%", " 90 %", "90", "0.9")} == {Percent(90)}
    assert parse_warn_at("70G") == 70 * GIB
    for text in ("0", "0%", "101%", "150", "-5", "nan", "", "soon"):
        with pytest.raises(UsageError, match="write it like 90%"):
            parse_warn_at(text)


def test_hundreds_of_ranks_are_summarised(monkeypatch, capsys):
    launch = Launch(monkeypatch, 400, budget=40 * GIB)
    for rank in range(400):
        launch.use(rank, {7: 60, 123: 35, 300: 2}.get(rank, 10 + rank / 1000))
    launch.run_for(1)
    launch.monitor.note({"rank": 55, "ended": 5.0})
    launch.monitor.note({"rank": 54, "ended": 6.0})
    assert len(capsys.readouterr().err.splitlines()) < 10
    launch.monitor.finish(failed=True)
    _, _, *rows, summary, rest = capsys.readouterr().err.splitlines()
    assert {int(row.split()[1]): row.rpartition("  ")[2] for row in rows} == {
        7: "over its budget of 40.0 GiB, most, outlier",
        55: "ended first",
        123: "outlier",
        201: "median",
        300: "least, outlier",
    }
    assert summary == (
        "Peak of 400 ranks on 100 hosts: least 2.0 GiB, median 10.2 GiB, most 60.0 GiB, "
        "3 outliers, 1 over budget"
    )
    assert (rest.startswith("395 ranks are not shown"), len(launch.monitor.rows())) == (True, 400)

    figure = draw(launch.monitor.rows(), launch.monitor.timeline)
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert (len(labels), labels[0], labels[-2:]) == (
        10,
        "rank 7: node1, GPU 3",
        ["392 with lower peaks", "budget"],
    )


@pytest.mark.parametrize(("failed", "interrupted"), [(False, False), (True, True)])
def test_no_rank_is_blamed_for_success_or_ctrl_c(monkeypatch, capsys, failed, interrupted):
    monitor = Launch(monkeypatch, 2).monitor
    if interrupted:
        monitor.note_interruption()
    monitor.note({"rank": 1, "ended": 5.0})
    monitor.finish(failed)
    assert "ended first" not in capsys.readouterr().err


def test_a_sparkline_keeps_a_spike_and_shows_an_early_end():
    series = [0] * 50 + [70] + [10] * 99 + [None] * 50
    assert sparkline(series, 70) == "▁" * 5 + "█" + "▂" * 9 + " " * 5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trace=/missing/m.csv"], "--trace: cannot write"),
        (["--plot=m.csv"], "name a .png, .svg or .pdf file"),
        (["--trace=./earlier"], "name the same file"),
        (["--warn-at=150%"], "write it like 90%"),
    ],
)
def test_a_refusal_keeps_the_earlier_results(tmp_path, flags, words):
    (tmp_path / "earlier").write_text("results")
    result = cli("mpirun", "--report=earlier", *flags, "true", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (2, 1, True)
    assert (tmp_path / "earlier").read_text() == "results"


def test_a_plot_without_matplotlib_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UsageError, match="pip install matplotlib"):
        Outputs(None, None, str(tmp_path / "m.png"))


def test_the_rank_that_ended_first_is_marked_even_if_its_supervisor_was_slow(monkeypatch):
    launch, exits = Launch(monkeypatch, 3), ExitOrder()
    ranks = [subprocess.Popen(["sleep", "60"]) for _ in range(3)]
    for rank, process in enumerate(ranks):
        exits.watch(rank, process.pid)
    for rank in (2, 0, 1):
        ranks[rank].kill()
        ranks[rank].wait()
    for rank in range(3):
        launch.monitor.note({"rank": rank, "ended": 10 + rank})
    launch.monitor.note_exit_order(exits.finish())
    launch.monitor.finish(failed=True)
    marks = [(row["ended"], row["ended_first"]) for row in launch.monitor.rows()]
    assert marks == [(11, False), (12, False), (10, True)]


def test_the_sparkline_does_not_cover_the_wait_for_gpus(monkeypatch, capfd):
    launch = Launch(monkeypatch, 1)
    launch.run_for(300)
    launch.use(0, 1)
    launch.run_for(20)
    launch.monitor.finish(failed=False)
    assert "Use over 20s" in capfd.readouterr().err


def test_a_dry_run_keeps_the_files_of_an_earlier_run(mpich, four_gpus, tmp_path):
    report = tmp_path / "ranks.json"
    report.write_text("earlier")
    output(mpich.wrap("--dry-run", "--report", report, "-n", 1, "true"))
    assert report.read_text() == "earlier"


def test_a_dash_means_stdout(capfd):
    Outputs(None, "-", None).finish([], limits.Timeline())
    assert capfd.readouterr().out == "time,host,rank,gpu,memory_used\n"


def test_status_shows_each_ranks_memory_under_its_number_in_the_job(driver):
    standin = driver([Card(), Card()])
    ranks = [seated(open_mpi(n, 2), OMPI_COMM_WORLD_RANK=6 + n) for n in range(2)]
    for card, rank, gib in zip(standin.cards, ranks, (3, 7), strict=True):
        card.processes, card.utilization = [(rank.pid, gib * GIB)], 50
    standin.save()
    rows = [line.split() for line in output(cli("status")).splitlines() if "[rank" in line]
    assert [(row[5], row[-2]) for row in rows] == [("3.0", "6]"), ("7.0", "7]")]
    claims = [(each["rank"], each["memory_used"]) for each in status()["claims"]]
    assert claims == [(6, 3 * GIB), (7, 7 * GIB)]


def test_a_trace_into_the_jobs_log_never_empties_or_replaces_it(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MOST_STEPS", 4)
    log = tmp_path / "log"
    log.write_text("results\n")
    with log.open("a") as file:
        launch = Launch(monkeypatch, 1, f"/dev/fd/{file.fileno()}")
        launch.use(0, 1)
        launch.run_for(2)
    assert log.read_text().startswith("results\ntime,host")
