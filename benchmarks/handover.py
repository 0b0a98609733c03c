"""From the end of one job to the start of the next, on one GPU."""

import contextlib
import os
import select
import signal
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.last_release import beside
from benchmarks.timing import Command, Rows, milliseconds
from gpuselect import claim_best_gpu
from tests.other_user import become_user, load_everything

_FIRST_USER = 61001

# Says when it starts and, once its stdin is closed, when it ends.
JOB = ["bash", "-c", "echo $EPOCHREALTIME; read; echo $EPOCHREALTIME"]


def launchers() -> dict[str, Command]:
    return {
        "flock(1)": ["flock", os.environ["GPUSELECT_DIR"] + ".lock"],
        **beside("run", "--only", "0", "--"),
        "gpu-gate": ["gpu-gate", "run", "--only", "0", "--quiet", "--"],
        "gpurun": ["gpurun", "--gpus", "0"],
    }


class Jobs(contextlib.ExitStack):
    def __init__(self, launcher: Command) -> None:
        super().__init__()
        self._launcher = launcher
        self.running: dict[int, subprocess.Popen[bytes]] = {}

    def add(self) -> int:
        job = subprocess.Popen(
            [*self._launcher, *JOB],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"LC_ALL": "C"},
            start_new_session=True,
        )
        assert job.stdout
        self.running[job.stdout.fileno()] = self.enter_context(job)
        self.callback(_kill, job)
        return job.pid

    def next_time(self) -> tuple[int, float]:
        """The next time that a job tells, and that job's pipe. A tool's own words are skipped."""
        while True:
            pipe = select.select(list(self.running), [], [])[0][0]
            words = os.read(pipe, 4096).split()
            if not words:
                del self.running[pipe]
            with contextlib.suppress(ValueError, IndexError):
                return pipe, float(words[-1])

    def end(self, pipe: int) -> float:
        job = self.running.pop(pipe)
        assert job.stdin and job.stdout
        job.stdin.close()
        return float(job.stdout.readline())


def _kill(job: subprocess.Popen[bytes]) -> None:
    if job.poll() is None:
        os.killpg(job.pid, signal.SIGKILL)


def five_waiting() -> Rows:
    for tool, launcher in launchers().items():
        gaps = []
        with Jobs(launcher) as jobs:
            for _ in range(5):
                jobs.add()
                time.sleep(0.4)
            holder, _ = jobs.next_time()
            for turn in range(15):
                jobs.add()
                # Uneven, so as not to keep step with a tool that polls.
                time.sleep(0.6 + 0.013 * turn)
                ended = jobs.end(holder)
                holder, started = jobs.next_time()
                gaps.append(started - ended)
        yield "hand-over, 5 waiting", tool, milliseconds(statistics.median(gaps))


def cost_of_a_waiter() -> Rows:
    with contextlib.ExitStack() as stack:
        pids = {}
        for tool, launcher in launchers().items():
            # The two releases would wait for each other in one claims folder.
            folder = f"GPUSELECT_DIR={os.environ['GPUSELECT_DIR']}-{len(pids)}"
            jobs = stack.enter_context(Jobs(["env", folder, *launcher]))
            jobs.add()
            jobs.next_time()
            pids[tool] = jobs.add()
        time.sleep(3)
        before = {tool: _schedule(pid)[0] for tool, pid in pids.items()}
        time.sleep(20)
        for tool, pid in pids.items():
            share = (_schedule(pid)[0] - before[tool]) / 20e9
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            megabytes = pages * os.sysconf("SC_PAGESIZE") / 1e6
            yield "a waiter", tool, f"{share:.2%} of a core, {megabytes:.0f} MB"


def _schedule(pid: int) -> tuple[int, int]:
    """The nanoseconds that a process has run, and how often it was put on a core."""
    running, _, turns = map(int, Path(f"/proc/{pid}/schedstat").read_text().split())
    return running, turns


def long_queues() -> Rows:
    """As root, the waiters belong to ten users, who take turns."""
    users = 10 if os.geteuid() == 0 else 1
    load_everything()
    for length in (50, 500):
        times, go = os.pipe(), os.pipe()
        waiters = {
            _fork_waiter(times[1], go[0], _FIRST_USER + number % users if users > 1 else None)
            for number in range(length + 16)
        }
        gaps, woken = [], []
        with open(times[0]) as told:
            holder = int(told.readline().split()[0])
            time.sleep(5)
            for _ in range(15):
                waiters.remove(holder)
                time.sleep(0.3)
                before = {pid: _schedule(pid)[1] for pid in waiters}
                os.write(go[1], b"x")
                ended = float(told.readline().split()[1])
                last, (holder, started) = holder, map(float, told.readline().split())
                holder = int(holder)
                time.sleep(0.02)
                woken.append(sum(_schedule(pid)[1] != turns for pid, turns in before.items()))
                gaps.append(started - ended)
                os.waitpid(last, 0)
        for pid in waiters:
            os.kill(pid, signal.SIGKILL)
        for pid in waiters:
            os.waitpid(pid, 0)
        figure = f"{milliseconds(statistics.median(gaps))}, {statistics.median(woken)} woke"
        yield f"hand-over, {length} waiting", f"gpuselect, {users} users", figure


def _fork_waiter(times: int, go: int, uid: int | None) -> int:
    if pid := os.fork():
        time.sleep(0.01)
        return pid
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        if uid is not None:
            become_user(uid)
        with claim_best_gpu(only=0):
            os.write(times, f"{os.getpid()} {time.time()}\n".encode())
            os.read(go, 1)
            os.write(times, f"{os.getpid()} {time.time()}\n".encode())
    finally:
        os._exit(0)
