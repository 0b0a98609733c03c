import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuselect._base import proc
from tests.ranks.launches import RANK, SHOW, by_rank, tables
from tests.standin import Card
from tests.support import (
    GIB,
    PATIENCE,
    cli,
    holder,
    mask_for,
    output,
    run,
    status,
    supervisors,
    wait_for_exit,
)

HOST = os.uname().nodename
LAUNCHER = Path(__file__).parents[2] / "launchers/gpuselect-mpirun"
START, END = "memory at the start", "memory at the start, and peak use"


def pids_of(job, count):
    return [int(line.split()[1]) for line in by_rank(job.line() for _ in range(count))]


def wait_for_samples(claims_dir, count):
    """A supervisor is scheduled only to sample, so later bursts of work show a sample done."""
    deadline, readings = time.monotonic() + PATIENCE, {}
    while len(readings) < count or min(map(len, readings.values())) < 6:
        assert time.monotonic() < deadline
        for process in supervisors(claims_dir):
            with contextlib.suppress(OSError):
                work = "".join(map(Path.read_text, process.glob("task/*/status")))
                readings.setdefault(process, set()).add(work)
        time.sleep(0.05)


def test_ranks_are_pinned_and_tabled_and_reported(mpi, four_gpus, tmp_path, scratch):
    holder("--only=0")
    result = mpi.wrap("--report", tmp_path / "ranks.json", "-n", 3, *SHOW)
    assert by_rank(output(result).splitlines()) == ["1", "2", "3"]
    rows = [f"{HOST} {n} {n + 1} NVIDIA A100-SXM4-40GB 39.4 GiB 40.0 GiB".split() for n in range(3)]
    assert tables(result.stderr) == {START: rows, END: [[*row, "unknown"] for row in rows]}
    assert result.stderr.count("described machine") == 1

    now, ranks = status(), json.loads((tmp_path / "ranks.json").read_text())["ranks"]
    for n, (rank, gpu) in enumerate(zip(ranks, now["gpus"][1:], strict=True)):
        assert rank == rank | {"rank": n, "local_rank": n, "host": HOST, "gpus": [gpu["uuid"]]}
        assert (rank["numa_nodes"], rank["nic"]) == (gpu["numa_nodes"], None)
        assert rank == rank | {key: gpu[key] for key in ("memory_free", "memory_total")}
    assert (len(now["claims"]), list(scratch.glob("gpuselect*"))) == (1, [])


def test_each_ranks_peak_includes_its_children(mpi, driver, gate, claims_dir, tmp_path):
    standin = driver([Card(), Card(used=GIB)])
    script = f'flock -s {gate.path} true & echo "{RANK} $$ $!"; wait'
    job = mpi.start("--report", tmp_path / "ranks.json", "-n", 2, "sh", "-c", script)
    pids = [list(map(int, line.split())) for line in by_rank([job.line(), job.line()])]
    for size in (4 * GIB, GIB):
        standin.cards[0].processes = [(pids[0][0], size), (pids[0][1], GIB)]
        standin.cards[1].processes = [(pids[1][1], 2 * size), (os.getpid(), 30 * GIB)]
        standin.save()
        wait_for_samples(claims_dir, 2)
    gate.open()
    assert [row[-2] for row in tables(job.finish().stderr)[END]] == ["5.0", "8.0"]
    ranks = json.loads((tmp_path / "ranks.json").read_text())["ranks"]
    assert [(rank["pid"], rank["memory_peak"], rank["memory_free"]) for rank in ranks] == [
        (pids[0][0], 5 * GIB, 79.5 * GIB),
        (pids[1][0], 8 * GIB, 78.5 * GIB),
    ]


def test_foreign_pids_give_unknown_and_the_devices_figure(ompi, driver, gate, claims_dir, tmp_path):
    standin = driver([Card()])
    job = ompi.start("--report", tmp_path / "ranks.json", "-n", 1, *gate.hold)
    job.line()
    wait_for_samples(claims_dir, 1)
    standin.cards[0].processes = [(2**22 + 1, 6 * GIB)]
    standin.save()
    wait_for_samples(claims_dir, 1)
    gate.open()
    assert job.finish().stderr.endswith("unknown (device: 6.0 GiB)\n")
    assert json.loads((tmp_path / "ranks.json").read_text())["ranks"][0]["memory_peak"] is None


def test_options_arguments_and_sections_pass_through(mpi, four_gpus, tmp_path):
    setting = ["-x", "A=1 2"] if mpi.name == "Open MPI" else ["-env", "A", "1 2"]
    show = ["sh", "-c", f'echo "{RANK} $CUDA_VISIBLE_DEVICES $A $PWD" "$(printf "[%s]" "$@")"', "-"]
    first = ["-n", 1, *setting, "-wdir", tmp_path, *show, "--", "--memory", "", "a b"]
    result = mpi.wrap("--map", "3,2,1", "--", *first, ":", "-n", 2, *SHOW)
    assert by_rank(output(result).splitlines()) == [
        f"3 1 2 {tmp_path} [--][--memory][][a b]",
        "2",
        "1",
    ]


def test_stdin_and_stderr_are_the_jobs(mpi, four_gpus):
    result = mpi.wrap("-n", 1, "sh", "-c", "read line; echo $line; echo a@b >&2", input="hello\n")
    assert (output(result), "a@b" in result.stderr.splitlines()) == ("hello", True)


def test_programs_are_found_where_open_mpi_finds_them(ompi, four_gpus, tmp_path):
    for path in (tmp_path / "here", tmp_path / "bin/there"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{SHOW[2]}")
        path.chmod(0o755)
    result = ompi.wrap("-n", 1, "here", ":", "--path", "bin", "-n", 1, "there", cwd=tmp_path)
    assert by_rank(output(result).splitlines()) == ["0", "1"]


def test_ranks_keep_the_folder_and_the_fence_in_another_directory_with_no_variables(
    mpich, four_gpus, tmp_path
):
    holder("--only=1")
    arguments = ["-genvnone", "-wdir", "/", "-n", 2, "/bin/sh", *SHOW[1:]]
    result = mpich.wrap(
        *arguments, cwd=tmp_path, GPUSELECT_DIR="claims", CUDA_VISIBLE_DEVICES="1,2,3"
    )
    assert by_rank(output(result).splitlines()) == ["2", "3"]


def test_torchs_variables_around_the_wrapper_are_not_the_ranks(ompi, four_gpus):
    around = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "x"}
    result = ompi.wrap("--map=3,2", "-n", 2, *SHOW, **around)
    assert by_rank(output(result).splitlines()) == ["3", "2"]


def test_the_exit_status_is_the_jobs(mpi, four_gpus):
    result = mpi.wrap("-n", 1, "sh", "-c", "exit 7")
    assert (result.returncode, len(tables(result.stderr)[END])) == (7, 1)


@pytest.mark.parametrize("through_a_script", [False, True])
def test_signals_are_forwarded(mpi, four_gpus, tmp_path, through_a_script):
    if through_a_script:
        (tmp_path / "mpirun").write_text(f'#!/bin/sh\n{mpi.path} "$@"\nexit $?\n')
        (tmp_path / "mpirun").chmod(0o755)
        mpi = mpi._replace(path=tmp_path / "mpirun")
    script = f'trap "echo got" USR1; echo "{RANK} - $$"; while :; do sleep 99 & wait; done'
    job = mpi.start("-n", 2, "sh", "-c", script)
    pids = pids_of(job, 2)
    job.signal(signal.SIGUSR1)
    assert [job.line(), job.line()] == ["got"] * 2
    job.signal(signal.SIGTERM)
    result = job.finish()
    for pid in pids:
        wait_for_exit(pid)
    assert (result.returncode != 0, len(tables(result.stderr)[END])) == (True, 2)
    assert output(cli("run", "-g4", "true")) == ""


def test_ctrl_c_on_a_terminal_ends_ranks_that_wait(mpi, four_gpus):
    holder("-g3")
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "gpuselect", "mpirun", f"--mpirun={mpi.path}", "-n", "2", "true"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        shown = b""
        while b"waiting for 2 GPUs" not in shown:
            shown += os.read(ours, 999)
        os.write(ours, b"\x03")
    os.close(ours)
    os.close(theirs)
    assert process.returncode != 0
    assert output(cli("run", "true")) == ""


def test_killing_the_launcher_frees_nothing_in_use(ompi, four_gpus, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    script = f'trap "" TERM PIPE; echo "{RANK} - $$"; read _ < {tmp_path}/fifo'
    job = ompi.start("-n", 2, "sh", "-c", script)
    pids = pids_of(job, 2)
    try:
        (launcher,) = proc.children(job.pid)
        job.kill()
        os.kill(launcher, signal.SIGKILL)
        wait_for_exit(launcher)
        assert (mask_for("-g3"), mask_for("-g2")) == (75, "2,3")
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            wait_for_exit(pid)
    assert mask_for("-g4") == "0,1,2,3"


def test_two_mpich_jobs_which_have_no_names_stay_apart(mpich, four_gpus, gate):
    jobs = [mpich.start("-n", 2, *gate.hold) for _ in range(2)]
    masks = [[line.split()[0] for line in by_rank([job.line(), job.line()])] for job in jobs]
    assert sorted(masks) == [["0", "1"], ["2", "3"]]


def test_bind_under_plain_mpirun_and_a_forking_shell(mpi, four_gpus):
    script = 'gpuselect bind --timeout=0 --ranks-per-gpu=1 "$@"; exit $?'
    result = run(mpi.path, "-n", 3, "sh", "-c", script, "-", *SHOW)
    assert by_rank(output(result).splitlines()) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["-n", 2, "./missing"], 127, "./missing: command not found"),
        (["--map=0", "-n", 2, "true"], 2, "the map names 1 GPU"),
        (["--timeout=0", "-n", 2, "true"], 75, "busy"),
        (["--dry-run", "--name=a@b", "-n", 2, "true"], 69, "its name lacks 'a@b'"),
    ],
)
def test_what_every_rank_finds_is_said_once(mpi, driver, arguments, code, words):
    driver([Card(), Card()])
    job = holder()
    result = mpi.wrap(*arguments)
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (code, 1, True)
    assert [claim["pid"] for claim in status()["claims"]] == [job.pid]


def test_one_rank_that_cannot_start_ends_the_job(mpi, four_gpus, gate):
    result = mpi.wrap("-n", 1, *gate.hold, ":", "-n", 1, "./missing")
    assert (result.returncode, f"rank 1 on {HOST}: ./missing" in result.stderr) == (127, True)
    assert "ended first" not in result.stderr
    assert output(cli("run", "-g4", "true")) == ""


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "no program was found"),
        (["--memory=20", "true"], 2, "--memory"),
        (["--mask=all", "true"], 2, "use own, first, job"),
        (["--local-size=0", "true"], 2, "--local-size cannot be"),
        (["-n", 2, "--memory", "1G", "true"], 2, "put it before mpirun's arguments"),
        (["--report=/missing/r.json", "true"], 2, "--report: cannot write"),
        (["--mpirun=missing", "true"], 127, "missing: command not found"),
        (["--mpirun=./broken", "true"], 127, "its #! line"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(claims_dir, tmp_path, arguments, code, words):
    (tmp_path / "broken").write_text("#!/missing\n")
    (tmp_path / "broken").chmod(0o755)
    result = cli("mpirun", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (code, 1, True)
    assert not claims_dir.exists()


def test_a_report_that_cannot_be_finished(ompi, four_gpus):
    result = ompi.wrap("--report=/dev/full", "-n", 1, "true")
    assert (result.returncode, result.stderr.endswith("No space left on device\n")) == (2, True)


@pytest.mark.parametrize("log", ["2>&-", "2>&1 | true"])
def test_a_closed_log_costs_neither_the_job_nor_its_report(ompi, four_gpus, tmp_path, log):
    wrapper = "gpuselect --machine=polaris mpirun --report=r.json -n 1 sh -c 'seq 99999 >&2'"
    result = run("sh", "-c", f"{{ {wrapper}; echo $? >status; }} {log}", cwd=tmp_path)
    assert (output(result), (tmp_path / "status").read_text()) == ("", "0\n")
    assert len(json.loads((tmp_path / "r.json").read_text())["ranks"]) == 1


def test_a_launcher_script_with_a_log_of_its_own_still_gives_the_tables(ompi, four_gpus, tmp_path):
    (tmp_path / "mpirun").write_text(f'#!/bin/sh\nexec {ompi.path} "$@" 2>/dev/null\n')
    (tmp_path / "mpirun").chmod(0o755)
    result = ompi._replace(path=tmp_path / "mpirun").wrap("-n", 2, "true")
    assert list(map(len, tables(result.stderr).values())) == [2, 2]


def test_no_launching_process_loads_cuda_mpi_or_a_framework(ompi, driver, gate):
    standin = driver([Card(), Card()])
    job = ompi.start("-n", 2, *gate.hold, PYTHONPROFILEIMPORTTIME=1)
    pids_of(job, 2)
    libraries = Path(f"/proc/{job.pid}/maps").read_text()
    gate.open()
    imported = {line.rpartition("|")[2].strip() for line in job.finish().stderr.splitlines()}
    assert not any(name in libraries for name in ("libcuda", "libmpi", "libnvidia-ml"))
    assert imported & {"pynvml", "cuda", "mpi4py", "numpy", "torch", "jax", "cupy"} == {"pynvml"}
    assert "cuInit" not in standin.calls()


def test_gpuselect_mpirun_also_as_a_link_named_mpirun(ompi, four_gpus, tmp_path):
    assert shutil.which("gpuselect-mpirun")
    (tmp_path / "mpirun").symlink_to(LAUNCHER)
    result = run("mpirun", "-n", 2, *SHOW, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert by_rank(output(result).splitlines()) == ["0", "1"]
    assert "Open MPI" in output(run("gpuselect-mpirun", "--version"))


def test_an_mpi_wheel_is_found_in_an_environment_that_is_not_activated(ompi, four_gpus, tmp_path):
    command = [sys.executable, "-m", "gpuselect", "mpirun", "--version"]
    assert "Open MPI" in output(run(*command, PATH=tmp_path))


def test_mpirun_is_called_by_the_name_that_a_shell_would_use(tmp_path, monkeypatch):
    """Under its full path, Open MPI 4 would give the ranks its own folder's `python`."""
    source = "#include <stdio.h>\nint main(int count, char **words) { return !puts(*words); }"
    output(run("cc", "-xc", "-", "-o", tmp_path / "mpirun", input=source))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert output(cli("mpirun", "-n", "1", "true")) == "mpirun"


@pytest.mark.parametrize(("folder", "flags"), [("pals/1.8/bin", ["--no-transfer"]), ("site", [])])
def test_cray_pals_is_told_not_to_copy_our_python(tmp_path, folder, flags):
    mpiexec = tmp_path / folder / "mpiexec"
    mpiexec.parent.mkdir(parents=True)
    mpiexec.write_text('#!/bin/sh\necho "$PALS_TRANSFER" "$@"\n')
    mpiexec.chmod(0o755)
    options = ["--cpu-bind", "depth", "--depth", "8", "--line-buffer"]
    words = output(cli("mpirun", f"--mpirun={mpiexec}", *options, "app")).split()
    assert words[: words.index(sys.executable)] == ["false", *flags, *options]


def test_a_bug_in_the_reports_costs_the_job_neither_its_stderr_nor_its_end(ompi, machine):
    machine("dgx-a100")
    program = """import sys
from gpuselect._cli.main import main
from gpuselect._ranks.mpirun import ExitOrder
ExitOrder.watch = None
sys.exit(main())"""
    job = ["sh", "-c", "head -c 300000 /dev/zero | tr '\\0' '~' >&2"]
    result = run(sys.executable, "-c", program, "mpirun", "--mpirun", ompi.path, "-n", 2, *job)
    assert (result.returncode, result.stderr.count("~")) == (0, 600_000)
    assert "not fully reported" in result.stderr
