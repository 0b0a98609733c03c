import contextlib
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.hosts.lab import listening_addresses
from tests.support import Job, holder, python, run, status, waiter
from tests.sweeps.helpers import lines_of, submit, until

TASKS = """
import asyncio, os, time, gpuselect

def where(name):
    with open("started", "a") as file:
        print(name, file=file)
    while not os.path.exists(name):
        time.sleep(0.02)
    return Result((os.environ["LAB_HOST"], gpuselect.current_gpu().index))

async def never_finish_joining(scheduler, worker):
    open("joining", "w").close()
    await asyncio.Event().wait()

def with_slow_reports(name):
    import distributed
    stream = distributed.get_worker().batched_stream
    result = where(name)
    stream.interval = 1
    stream.loop.add_callback(stream.send, {"op": "keep-alive"})
    while stream.next_deadline is None or stream.next_deadline < time.time() + 0.5:
        time.sleep(0.01)
    return result

class Result(tuple):
    def __reduce__(self):
        return unpack, (tuple(self),)

def unpack(value):
    open("unpacked", "w").close()
    return value
"""
CLIENT = """
import ctypes, sys, threading, distributed, gpuselect
from tasks import never_finish_joining, where, with_slow_reports

with gpuselect.GpuCluster(sys.argv[1], label="mine") as cluster:
    with distributed.Client(cluster) as client:
        print("ready")
        for line in sys.stdin:
            print(eval(line))
"""


class Program(Job):
    """A program with a cluster, which evaluates what it is asked."""

    def __init__(self, hosts, node=None):
        Path("tasks.py").write_text(TASKS)
        Path("client.py").write_text(CLIENT)
        super().__init__(*(node.prefix if node else ()), sys.executable, "-u", "client.py", hosts)
        assert self.line() == "ready"

    def ask(self, code):
        self.tell(code)
        return self.line()


def holds(host):
    found = status(**host.environment)
    return [sum(each["label"] == "mine" for each in found[key]) for key in ("claims", "waiting")]


def test_workers_queue_join_and_leave_and_their_results_stay(lab):
    a, b = lab.add("a"), lab.add("b", 2)
    rival, program = holder(**a.environment), Program("a,b,down")
    assert holds(a) == holds(b) == [0, 0]
    program.ask("len(futures := client.map(where, 'xyz', resources={'GPU': 1}))")
    until(lambda: len(lines_of("started")) == 2 and holds(a) == [0, 1])
    rival.finish()
    until(lambda: len(lines_of("started")) == 3)
    for name in "xyz":
        Path(name).touch()
    until(lambda: holds(a) == holds(b) == [0, 0])
    assert not Path("unpacked").exists()
    assert program.ask("sorted(client.gather(futures))") == "[('a', 0), ('b', 0), ('b', 1)]"
    assert program.ask("client.submit(len, futures[0]).result()") == "2"
    ended = program.finish()
    assert (ended.returncode, len(lines_of("started"))) == (0, 3)
    assert "Traceback" not in ended.stderr, ended.stderr
    assert holds(a) == holds(b) == [0, 0]


def test_it_closes_quietly_while_a_worker_is_joining(lab):
    a, program = lab.add("a"), Program("a")
    program.ask("(plugin := distributed.SchedulerPlugin())")
    program.ask("setattr(plugin, 'add_worker', never_finish_joining)")
    program.ask("cluster.scheduler.add_plugin(plugin)")
    program.ask("(future := client.submit(where, 'x'))")
    until(Path("joining").exists)
    ended = program.finish()
    assert (ended.returncode, ended.stderr, holds(a)) == (0, "", [0, 0])


@pytest.mark.parametrize(
    "task", ["where", pytest.param("with_slow_reports", marks=pytest.mark.exhaustive)]
)
def test_a_worker_gives_way_between_tasks_and_never_during_one(lab, task):
    a, program = lab.add("a"), Program("a")
    program.ask(f"len(futures := client.map({task}, 'xyz'))")
    (first,) = until(lambda: holds(a) == [1, 1] and lines_of("started"))
    rival = waiter(**a.environment)
    assert holds(a)[0] == 1
    for name in "xyz":
        Path(name).touch()
    assert (rival.line(), lines_of("started")) == ("0", [first])
    rival.finish()
    assert program.ask("len(client.gather(futures))") == "3"
    assert sorted(lines_of("started")) == list("xyz")


@pytest.mark.exhaustive
@pytest.mark.not_in_ci
def test_a_result_that_cannot_be_moved_is_not_computed_again_and_again(lab):
    a, program = lab.add("a"), Program("a")
    Path("x").touch()
    program.ask("bool(lock := client.submit(lambda: where('x') and threading.Lock()))")
    program.says("pickle")
    assert program.ask("client.submit(lambda each: each.locked(), lock).result()") == "False"
    assert (lines_of("started"), holder(**a.environment).mask) == (["x"], "0")


@pytest.mark.exhaustive
@pytest.mark.not_in_ci
def test_tasks_go_on_elsewhere_when_a_host_dies_and_end_with_their_program(lab):
    a, b = lab.add("a"), lab.add("b")
    rival, program = holder(**b.environment), Program("a,b")
    program.ask("len(futures := client.map(where, 'xy'))")
    until(lambda: lines_of("started"))
    a.crash(), rival.finish()
    until(lambda: len(lines_of("started")) == 2)
    a.start()
    until(lambda: len(lines_of("started")) == 3)
    program.kill()
    until(lambda: not [*a.processes(), *b.processes()])


def test_every_port_wants_the_runs_credentials_and_nobody_can_read_them(lab):
    a, program = lab.add("a"), Program("a")
    program.ask("bool(future := client.submit(where, 'x'))")
    until(lambda: lines_of("started"))
    secret = program.ask("cluster.security.tls_worker_key.splitlines()[2]").encode()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            assert (
                secret
                not in (process / "cmdline").read_bytes() + (process / "environ").read_bytes()
            )
    assert not [
        each for each in Path().rglob("*") if each.is_file() and secret in each.read_bytes()
    ]
    # They are the scheduler's, the agent's probe and the worker's.
    assert listening_addresses(program.pid, *a.pids()) == ["127.0.0.1"] * 3
    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
    addresses = "cluster.scheduler_address, *cluster.scheduler.members.values(), *client.nthreads()"
    for address in program.ask(f"' '.join([{addresses}])").split():
        host, port = address.removeprefix("tls://").split(":")
        with (
            socket.create_connection((host, int(port)), 10) as plain,
            pytest.raises((ssl.SSLError, ConnectionError)),
        ):
            stranger.wrap_socket(plain).recv(1)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [("'a', gpus=2", "NoSuchGpuError"), ("'a', timeout=0", "UsageError"), ("[]", "UsageError")],
)
def test_a_cluster_that_could_never_work_is_refused(lab, arguments, error):
    lab.add("a")
    assert error in python(f"import gpuselect; gpuselect.GpuCluster({arguments})").stderr


@pytest.mark.exhaustive
@pytest.mark.not_in_ci
def test_a_program_that_holds_the_interpreters_lock_keeps_its_running_tasks(lab):
    lab.add("a")
    program = Program("a")
    program.ask("bool(future := client.submit(where, 'x'))")
    until(lambda: lines_of("started"))
    assert program.ask("ctypes.PyDLL(None).sleep(23)") == "0"
    Path("x").touch()
    assert (program.ask("future.result()"), lines_of("started")) == ("('a', 0)", ["x"])


@pytest.mark.exhaustive
@pytest.mark.not_in_ci
def test_a_host_whose_clock_is_two_minutes_behind_works(lab, tmp_path):
    source = Path(__file__).with_name("slow_clock.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "clock.so", source, "-ldl"], check=True)
    lab.add("a").start_with(LD_PRELOAD=tmp_path / "clock.so")
    program = Program("a")
    its_time = float(program.ask("client.submit(__import__('time').time).result()"))
    assert its_time < time.time() - 120
    submit("--hosts=a", "--time=1m", "--wait", "--", "true")


@pytest.mark.exhaustive
@pytest.mark.not_in_ci
def test_machines_that_cannot_reach_each_other_are_named_and_left_out(lab, network):
    a, b, jump = (lab.add(name, node=network.add()) for name in ("a", "b", "jump"))
    lab.add("inner", node=network.add_behind(jump.node))
    lab.configure("Host inner", "ProxyJump jump")
    network.separate(a.node, b.node)
    program = Program("a,b,inner", network.here)
    said = {program.says("is not used").split()[1] for _ in range(2)}
    (used,) = (each for each in (a, b) if each.name not in said)
    program.ask("len(futures := client.map(where, 'xy'))")
    until(lambda: holds(used) == [1, 1] and lines_of("started"))
    assert listening_addresses(program.pid) == [network.here.address]
    assert listening_addresses(*used.pids()) == [used.address] * 2
    code = "import gpuselect; gpuselect.GpuCluster('inner')"
    refused = run(*network.here.prefix, sys.executable, "-c", code)
    assert "NoSuchGpuError" in refused.stderr and "submit --hosts" in refused.stderr


@pytest.mark.exhaustive
def test_a_host_that_is_cut_off_ends_its_task_before_another_host_runs_it(lab, network):
    a, b = (lab.add(name, node=network.add()) for name in "ab")
    rival, program = holder(**b.environment), Program("a,b", network.here)
    program.ask("bool(future := client.submit(where, 'x'))")
    until(lambda: lines_of("started"))
    network.unplug(a.node), rival.finish()
    until(lambda: len(lines_of("started")) == 2)
    assert holds(a) == [0, 0]
