"""Real processes for tests, which wait on what those processes say and never on the clock."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from gpuselect._base.proc import open_pidfd
from tests import warm_commands

GIB = 2**30
MIB = 2**20
PATIENCE = 90

# Says which GPUs it has, and ends when its stdin is closed.
HOLD = ["sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES"; read _; exit 0']

_jobs = []


def _environment(changes):
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def _start(command, changes, cwd=None, has_own_session=False):
    command, environment = list(map(str, command)), _environment(changes)
    return warm_commands.start(command, environment, cwd, has_own_session) or subprocess.Popen(
        command,
        env=environment,
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        start_new_session=has_own_session,
    )


def run(*command, input="", cwd=None, **environment):
    """Run to the end. A variable given as None is unset."""
    process = _start(command, environment, cwd)
    try:
        outputs = process.communicate(os.fsencode(input), PATIENCE)
    finally:
        process.kill()
    texts = (each.decode().replace("\r\n", "\n").replace("\r", "\n") for each in outputs)
    return subprocess.CompletedProcess(process.args, process.returncode, *texts)


def cli(*arguments, **environment):
    return run("gpuselect", *arguments, **environment)


def python(code, **environment):
    return run(sys.executable, "-c", textwrap.dedent(code), **environment)


def output(result):
    """The stdout of a process that must have succeeded."""
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def status(**environment):
    return json.loads(output(cli("status", "--json", **environment)))


def mask_for(*request, **environment):
    """The mask that this request gets now, or its exit status if it gets none."""
    result = cli("run", "--timeout=0", *request, "--", *HOLD, **environment)
    return result.returncode or result.stdout.strip()


def until(condition, explain=lambda: "it never happened"):
    """Wait for something that has no event, and return the condition's value."""
    deadline = (began := time.monotonic()) + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        # A condition that starts a command must leave the processors to the work it waits for.
        time.sleep(max(0.02, min(0.3, time.monotonic() - began)))
        began = time.monotonic()
    return result


def wait_for_exit(pid):
    """Wait for a process that need not be our child."""
    with contextlib.suppress(ProcessLookupError):
        descriptor = open_pidfd(pid)
        ended = select.select([descriptor], [], [], PATIENCE)[0]
        os.close(descriptor)
        assert ended, f"process {pid} did not end"


def supervisors(claims_dir):
    """The /proc folders of the supervisors whose environment names this claims folder."""
    variable = f"GPUSELECT_DIR={claims_dir}\0".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if _is_supervisor(process) and variable in (process / "environ").read_bytes():
                yield process


def _is_supervisor(process):
    """A supervisor's child has its parent's name too, until it has started its own program."""
    name, _, fields = (process / "stat").read_text().partition(" (")[2].rpartition(") ")
    if name != "gpuselect-watch":
        return False
    return Path("/proc", fields.split()[1], "comm").read_text() != f"{name}\n"


class Job:
    """A process in a session of its own, with line-wise access to its pipes."""

    def __init__(self, *command, **environment):
        self.process = _start(command, environment, has_own_session=True)
        self.pid = self.process.pid
        _jobs.append(self)

    def line(self):
        return self._read_line(self.process.stdout)

    def says(self, text):
        """Wait for a line on stderr that has this text, and return it."""
        while text not in (line := self._read_line(self.process.stderr)):
            pass
        return line

    def _read_line(self, pipe):
        line, deadline = b"", time.monotonic() + PATIENCE
        while not line.endswith(b"\n"):
            assert select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0], "silent"
            byte = pipe.read(1)
            assert byte, f"ended after {line!r}: {self.finish()}"
            line += byte
        return line.decode().rstrip("\r\n")

    def has_spoken(self):
        return bool(select.select([self.process.stdout], [], [], 0)[0])

    def tell(self, text=""):
        self.process.stdin.write(f"{text}\n".encode())

    def signal(self, number):
        self.process.send_signal(number)

    def stop(self):
        self.signal(signal.SIGSTOP)
        if isinstance(self.process, warm_commands.Fork):
            self.process.waitid(os.WSTOPPED)
        else:
            os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def finish(self):
        """Close its stdin, and wait for it to end."""
        out, err = self.process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(
            self.process.args, self.process.returncode, out.decode(), err.decode()
        )


def python_job(code, **environment):
    return Job(sys.executable, "-u", "-c", textwrap.dedent(code), **environment)


def request_job(*request, **environment):
    """A job that holds its GPUs until it is finished. Its first line is its mask."""
    return Job("gpuselect", "run", *request, "--", *HOLD, **environment)


def holder(*request, **environment):
    job = request_job(*request, **environment)
    job.mask = job.line()
    return job


def waiter(*request, **environment):
    job = request_job(*request, **environment)
    job.notice = job.says("waiting for")
    return job


def end_jobs():
    while _jobs:
        process = _jobs.pop().process
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for pipe in (process.stdin, process.stdout, process.stderr):
            pipe.close()
