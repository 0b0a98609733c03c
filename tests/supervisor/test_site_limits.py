"""Limits that bind every kind of claim, and claims that make way because they are idle."""

import contextlib
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from gpuselect._base import proc
from tests.supervisor.helpers import Held, site, use
from tests.support import (
    GIB,
    Job,
    cli,
    holder,
    mask_for,
    output,
    run,
    status,
    wait_for_exit,
    waiter,
)
from tests.sweeps.helpers import lines_of, until

NOT_COMMANDS = ("python", "hook", "pool")


def past():
    return json.loads(output(cli("history", "--json")))


def end_reasons():
    return until(lambda: [each["end_reason"] for each in past()["claims"] if not each["outer"]])


class Terminal:
    """An interactive bash."""

    def __init__(self):
        self._keys, its_end = pty.openpty()
        os.set_blocking(self._keys, False)
        files = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
        self.process = subprocess.Popen(["setsid", "-c", "bash", "--norc", "-i"], **files)
        os.close(its_end)
        self._screen = ""

    def type(self, line):
        os.write(self._keys, f"{line}\n".encode())

    def shows(self, text):
        def has_text():
            with contextlib.suppress(BlockingIOError):
                self._screen += os.read(self._keys, 65536).decode()
            return text in self._screen

        return until(has_text)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)


@pytest.fixture
def terminal():
    opened = Terminal()
    yield opened
    opened.close()


@pytest.mark.parametrize("way", NOT_COMMANDS)
def test_an_owner_is_told_ahead_of_the_limit_and_at_it(way):
    job = Held(way, time="3s")
    job.says("is now overdue")
    assert "reaches its time limit of 3s in" in job.log.read_text()
    assert (job.claim()["overdue"], bool(proc.find(job.pid))) == (True, True)


@pytest.mark.parametrize("way", NOT_COMMANDS)
def test_the_site_can_have_overdue_work_ended(way):
    site('overdue = "end"\ntime = "2s"')
    job = Held(way)
    job.says("this job has reached its time limit of 2s (time in")
    wait_for_exit(job.pid)
    assert (until(lambda: lines_of("checkpoint")), end_reasons()) == (["saved"], ["time limit"])


def test_a_stopped_python_program_is_ended_too(claims_dir):
    site('overdue = "end"')
    job = Held("python", time="3s")
    until(lambda: list(claims_dir.glob("*.watch")))
    os.kill(program := job.claim()["pid"], signal.SIGSTOP)
    wait_for_exit(program)
    assert until(lambda: lines_of("checkpoint")) == ["saved"]


def test_an_interactive_shell_loses_only_its_claim(terminal):
    site('overdue = "end"')
    terminal.type('eval "$(gpuselect env --time 1s)"; sleep 600 & echo $! >child')
    terminal.shows("was released at its time limit of 1s")
    assert until(lambda: mask_for() == "0")
    terminal.type("kill $(cat child) && echo still-$((6 * 7))")
    terminal.shows("still-42")


def test_a_shell_over_its_budget_is_told_that_it_will_be_released(gpus, terminal):
    site('over_budget = "end"')
    terminal.type('eval "$(gpuselect env --memory 1G)"; sleep 600 & echo $! >child')
    use(gpus, child := int(until(lambda: lines_of("child"))[0]), 5 * GIB)
    terminal.shows("it will be released if it stays over for 10s")
    os.kill(child, signal.SIGKILL)


def test_python_code_that_stays_over_its_budget_is_ended(gpus):
    site('over_budget = "end"')
    job = Held("python", memory="1G")
    use(gpus, job.pid, 5 * GIB)
    job.says("stayed over its budget of 1.0 GiB with 5.0 GiB")
    assert (until(lambda: lines_of("checkpoint")), end_reasons()) == (["saved"], ["over budget"])


@pytest.mark.parametrize("claim", ["env", "reserve --for 1h"])
def test_an_idle_claim_makes_way_only_once_somebody_waits(terminal, claim):
    site('idle = "1s"')
    terminal.type(f'eval "$(gpuselect {claim})"')
    until(lambda: [each for each in status()["claims"] if each["idle"]])
    assert holder().mask == "0"
    terminal.shows("because it was idle for 1s")
    assert end_reasons() == ["idle"]
    assert terminal.process.poll() is None


@pytest.mark.parametrize("claim", ["env", "reserve --for 1h"])
def test_a_claim_that_holds_memory_stays_until_that_is_freed(gpus, claim):
    site('idle = "1s"')
    script = f'eval "$(gpuselect {claim})"; read _; sleep 600 & echo $!; wait'
    shell = Job("bash", "-c", script)
    use(gpus, shell.pid, GIB)
    until(lambda: status()["claims"])
    assert cli("run", "--timeout=3s", "--", "true").returncode == 75
    waiting = waiter()
    use(gpus, shell.pid, 0)
    assert waiting.line() == "0"


def test_a_reservation_whose_shell_has_ended_says_so_in_its_log():
    site('idle = "1s"')
    output(run("sh", "-c", "gpuselect reserve --for 1h 2>log; :"))
    holder()
    until(lambda: "because it was idle" in Path("log").read_text())


def test_neither_a_command_nor_a_shell_with_work_inside_is_released():
    site('idle = "1s"')
    Job("bash", "-c", 'eval "$(gpuselect env)"; gpuselect run -- sh -c "echo; cat"; :').line()
    assert cli("run", "--timeout=3s", "--", "true").returncode == 75


def test_a_holder_is_told_once_of_strangers(gpus):
    job, strangers = holder(), [Job("sleep", "600") for _ in range(2)]
    use(gpus, strangers[0].pid, GIB)
    assert f"process {strangers[0].pid} of" in job.says("without a claim on it")
    use(gpus, strangers[1].pid, GIB)
    until(lambda: [each["pid"] for each in status()["unclaimed"]] == [strangers[1].pid])
    assert "without a claim" not in job.finish().stderr


def test_idle_time_reaches_the_report(gpus):
    job = holder()
    until(lambda: past()["users"][0]["idle_gpu_seconds"])
    job.finish()
    (claim,) = until(lambda: [each for each in past()["claims"] if each["idle_seconds"]])
    assert 0 < claim["idle_seconds"] <= claim["ran"] + 0.1
