"""A long list of jobs: the time to queue it, the memory while it waits, and the cost of a job.

All tools run one job at a time, and the list waits behind a first job that the benchmark ends.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gpuselect
from benchmarks.timing import Rows, milliseconds
from gpuselect._base.proc import program_name, stat
from gpuselect._claims.job_processes import DISPATCHER_NAME

_MARK = "SUBMIT_BENCHMARK"
# Each waiting gpurun is a Python process, so a thousand would not fit in memory.
_MOST_FOR_GPURUN = 100
# Each separate `submit` starts Python anew.
_SEPARATE = 50
_RUNNING = 32
# Of a longer list only this many jobs are run and timed, while the rest wait behind them.
_MOST_TIMED = 1000


class Tool(NamedTuple):
    # Each of these is a shell command. The first takes the command that holds the others back.
    block: Callable[[str], str]
    queue: Callable[[int], str]
    wait: str
    stop: str = ":"


def _repeat(count: int, command: str) -> str:
    return f"for _ in $(seq {count}); do {command} done"


_GPURUN = "gpurun --gpus 0 -j 1"
TOOLS = {
    "gpuselect": Tool(
        lambda command: f"gpuselect submit --only 0 -- {command}",
        lambda count: f"ids=$(yes /bin/true | head -{count} | gpuselect submit --only 0 -f -)",
        f'gpuselect wait $(head -{_MOST_TIMED} <<<"$ids")',
        "gpuselect cancel --all",
    ),
    "task-spooler": Tool(
        lambda command: f"tsp {command}",
        lambda count: _repeat(count, "tsp /bin/true;"),
        "tsp -w",
        "tsp -K",
    ),
    "gpurun": Tool(
        lambda command: f"{_GPURUN} {command} &",
        lambda count: _repeat(count, f"{_GPURUN} /bin/true &"),
        "wait",
    ),
}
_ONE_BY_ONE = TOOLS["gpuselect"]._replace(
    queue=lambda count: _repeat(count, "gpuselect submit --only 0 -- /bin/true;"),
    wait="gpuselect wait",
)


def long_lists() -> Rows:
    # task-spooler takes at most 993 waiting jobs, and makes the next `tsp` wait.
    runs = [("gpuselect", 1000), ("task-spooler", 990), ("gpurun", _MOST_FOR_GPURUN)]
    for name, count in [*runs, ("gpuselect", 10_000)]:
        if shutil.which("tsp" if name == "task-spooler" else name):
            yield f"queue {count:,} jobs", name, _measure(TOOLS[name], count)
        else:
            yield f"queue {count:,} jobs", name, "not installed"
    yield f"{_SEPARATE} separate submits", "gpuselect", _measure(_ONE_BY_ONE, _SEPARATE)


def _measure(tool: Tool, count: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        os.mkfifo(gate := f"{scratch}/gate")
        variables = {_MARK: scratch, "GPUSELECT_JOBS_DIR": scratch, "TMPDIR": scratch}
        shell = subprocess.Popen(
            ["bash", "-e"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables | {"TS_SOCKET": f"{scratch}/socket"},
        )

        def run(command: str) -> None:
            assert shell.stdin and shell.stdout
            print(f"{{ {command}\n}} </dev/null &>/dev/null; echo", file=shell.stdin, flush=True)
            if not shell.stdout.readline():
                raise RuntimeError(f"{command} failed")

        with shell:
            run(tool.block(f"cat {shlex.quote(gate)}"))
            with open(gate, "w"):
                began = time.perf_counter()
                run(tool.queue(count))
                queueing = _wait_until_quiet(scratch, shell.pid) if tool.wait == "wait" else None
                queueing = (queueing or time.perf_counter()) - began
                resident, proportional = _memory(_processes(scratch, shell.pid))
                began = time.perf_counter()
            run(tool.wait)
            each = (time.perf_counter() - began) / min(count, _MOST_TIMED)
            run(tool.stop)
    return (
        f"{queueing:.2f} s to submit, {proportional:.0f} MB waiting "
        f"({resident:.0f} MB with shared pages counted in full), {milliseconds(each)} a job"
    )


def steps() -> Rows:
    """One sweep after another, each of whose jobs is named in --after."""
    for count in (100, 10_000):
        queue = f"yes /bin/true | head -{count} | gpuselect submit --only 0 -f -"
        began = time.perf_counter()
        script = f'{queue} --after "$({queue})" && gpuselect wait'
        subprocess.run(["bash", "-c", script], check=True, capture_output=True)
        each = (time.perf_counter() - began) / (2 * count)
        yield f"{count:,} jobs after {count:,}", "gpuselect", f"{milliseconds(each)} a job"


def many_submissions() -> Rows:
    """One job in each submission: each after the one before, or all free to start on one GPU."""
    for is_chained in (True, False):
        for count in (200, 800, 1600, 10_000):
            seconds = _dispatcher_seconds(count, is_chained)
            what = f"{count:,} {'chained' if is_chained else 'separate'} submissions"
            yield what, "the dispatcher", f"{seconds:.1f} s, {milliseconds(seconds / count)} each"


def _dispatcher_seconds(count: int, is_chained: bool) -> float:
    """All wait behind a first job. A last one keeps the dispatcher alive until it is measured."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ):
        os.environ |= {_MARK: scratch, "GPUSELECT_JOBS_DIR": scratch}
        for gate in (first := f"{scratch}/first", last := f"{scratch}/last"):
            os.mkfifo(gate)
        job = None
        for command in (["cat", first], *[["true"]] * count, ["cat", last]):
            job = gpuselect.submit(command, only="0", after=job if is_chained else None)
        Path(first).write_text("")
        with open(last, "w"):
            own = (
                pid for pid in _processes(scratch, 0) if program_name(int(pid)) == DISPATCHER_NAME
            )
            seconds = _processor_seconds(set(own))
        job.wait()
    return seconds


def running_jobs() -> Rows:
    """What gpuselect adds to each running job: its supervisor, and for `submit` a parent shell."""
    ways = {
        "submit": f"yes 'exec sleep 600' | head -{_RUNNING} | gpuselect submit --memory 1G -f -",
        "run": _repeat(_RUNNING, "gpuselect run --memory 1G -- sleep 600 &"),
    }
    for way, command in ways.items():
        mark = os.urandom(8).hex()
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(["bash", "-c", command], env=os.environ | {_MARK: mark}, check=True, **quiet)
        _wait_until_quiet(mark, 0)
        time.sleep(3)
        helpers = {pid for pid in _processes(mark, 0) if program_name(int(pid)) != "sleep"}
        before = _processor_seconds(helpers)
        time.sleep(10)
        share = (_processor_seconds(helpers) - before) / 10 / _RUNNING
        each = _memory(helpers)[1] / _RUNNING
        subprocess.run(["gpuselect", "cancel", "--all"], check=True, **quiet)
        yield (
            f"{_RUNNING} running jobs",
            f"gpuselect {way}",
            f"{each:.1f} MB and {share:.2%} of a core each",
        )


def _processor_seconds(pids: set[str]) -> float:
    ticks = sum(each.user_ticks + each.system_ticks for each in filter(None, map(stat, pids)))
    return ticks / os.sysconf("SC_CLK_TCK")


def _wait_until_quiet(mark: str, shell: int) -> float:
    """When processes that were started in the background had all finished loading."""
    before, last_growth = 0.0, time.perf_counter()
    while time.perf_counter() - last_growth < 2:
        time.sleep(0.2)
        if (now := _memory(_processes(mark, shell))[0]) > before + 1:
            before, last_growth = now, time.perf_counter()
    return last_growth


def _processes(mark: str, shell: int) -> set[str]:
    """Everything that the shell has left running, and the children of that."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}\0".encode() in (process / "environ").read_bytes():
                found.add(process.name)
                for thread in process.glob("task/*"):
                    found.update((thread / "children").read_text().split())
    return found - {str(shell)}


def _memory(pids: set[str]) -> tuple[float, float]:
    """The sums of their resident and their proportional set sizes, in MB."""
    sums = {"Rss:": 0.0, "Pss:": 0.0}
    for pid in pids:
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                name, size, *_ = line.split()
                if name in sums:
                    sums[name] += int(size) * 1024 / 1e6
    return sums["Rss:"], sums["Pss:"]
