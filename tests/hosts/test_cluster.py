import contextlib
import socket
import ssl
import sys
from pathlib import Path

import pytest

from tests.hosts.lab import listening_ports
from tests.support import Job, holder, python, status, waiter
from tests.sweeps.helpers import lines_of, until

TASKS = """
import os, time, gpuselect

def where(name):
    with open("started", "a") as file:
        print(name, file=file)
    while not os.path.exists(name):
        time.sleep(0.02)
    return Result((os.environ["LAB_HOST"], gpuselect.current_gpu().index))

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
import sys, threading, distributed, gpuselect
from tasks import where, with_slow_reports

with gpuselect.GpuCluster(sys.argv[1], label="mine") as cluster:
    with distributed.Client(cluster) as client:
        print("ready")
        for line in sys.stdin:
            print(eval(line))
"""


class Program(Job):
    """A program with a cluster, which evaluates what it is asked."""

    def __init__(self, hosts):
        Path("tasks.py").write_text(TASKS)
        Path("client.py").write_text(CLIENT)
        super().__init__(sys.executable, "-u", "client.py", hosts)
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
    assert (ended.returncode, "Traceback" in ended.stderr, len(lines_of("started"))) == (
        0,
        False,
        3,
    )
    assert holds(a) == holds(b) == [0, 0]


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
def test_a_result_that_cannot_be_moved_is_not_computed_again_and_again(lab):
    a, program = lab.add("a"), Program("a")
    Path("x").touch()
    program.ask("bool(lock := client.submit(lambda: where('x') and threading.Lock()))")
    program.says("pickle")
    assert program.ask("client.submit(lambda each: each.locked(), lock).result()") == "False"
    assert (lines_of("started"), holder(**a.environment).mask) == (["x"], "0")


@pytest.mark.exhaustive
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
    secret = program.ask("cluster.security.tls_worker_key.splitlines()[5]").encode()
    pids = [program.pid, *(int(each.name) for each in a.processes())]
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            assert (
                secret
                not in (process / "cmdline").read_bytes() + (process / "environ").read_bytes()
            )
    assert not [
        each for each in Path().rglob("*") if each.is_file() and secret in each.read_bytes()
    ]
    assert len({port for pid in pids for port in listening_ports(pid)}) == 2
    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
    for address in program.ask("' '.join([cluster.scheduler_address, *client.nthreads()])").split():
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
