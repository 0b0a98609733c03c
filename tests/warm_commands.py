"""Starting `gpuselect` and `python -c` as forks of a warm Python, which saves most of their cost.

A fork has its own pipes, session, environment and command line, and ends as any Python does. Unlike
a new process, it finds all of gpuselect imported, and is the test's grandchild.
"""

import atexit
import io
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from gpuselect._base.proc import open_pidfd

ENABLED = True
# A warm Python costs as much as five new ones, so only these folders of libraries get one.
LIBRARIES = {"", *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)}

_SCRIPT = Path(sysconfig.get_path("scripts"), "gpuselect")
# Python and the dynamic linker read these only as they start.
_READ_AT_START = re.compile(r"(PYTHON|LC_|LD_(?!LIBRARY_PATH)).*|TZ")
# Code depends on the order of imports if it looks at what is imported, replaces a part of it,
# registers something for its exit, or has a framework, whose limits gpuselect reads on import.
_DEPENDS_ON_IMPORTS = re.compile(
    r"sys\.(modules|path\[)|\bpatch|setattr|\.\w+(, \S+)* = |atexit|import .*\b(torch|cupy)\b"
)
# The most bytes of arguments, and of variables.
_ROOM = 8192

_servers = {}


def start(command, environment, folder=None, has_own_session=False):
    """A fork that runs this command, or None if only a new process will do."""
    libraries = dict.fromkeys(environment.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    variables = [f"{name}={value}" for name, value in environment.items()]
    # LC_ALL changes nothing where it repeats LANG.
    needless = {"LC_ALL"} if environment.get("LC_ALL") == environment.get("LANG") else set()
    if (
        not ENABLED
        or not LIBRARIES.issuperset(libraries)
        or any(map(_READ_AT_START.fullmatch, environment.keys() - needless))
        or any(len(os.fsencode(" ".join(words))) > _ROOM for words in (command, variables))
        or not (program := _program(command, environment))
    ):
        return None
    os.umask(umask := os.umask(0o022))
    request = program | {
        "environment": environment,
        "folder": os.path.abspath(folder or "."),
        "has_own_session": has_own_session,
        "umask": umask,
        "cpus": list(os.sched_getaffinity(0)),
    }
    return Fork(_server(environment.get("LANG", ""), os.pathsep.join(libraries)), command, request)


def _program(command, environment):
    match command:
        # The claim of `env` belongs to its parent.
        case ["gpuselect", *arguments] if "env" not in arguments[:1]:
            if shutil.which("gpuselect", path=environment.get("PATH")) != str(_SCRIPT):
                return None
            code, argv = _SCRIPT.read_text(), [str(_SCRIPT), *arguments]
            shown, search_first = [sys.executable, *argv], str(_SCRIPT.parent)
        case [sys.executable, *rest] if rest[:1] == ["-c"] or rest[:2] == ["-u", "-c"]:
            code, *arguments = rest[rest.index("-c") + 1 :]
            if _DEPENDS_ON_IMPORTS.search(code):
                return None
            argv, shown, search_first = ["-c", *arguments], command, ""
        case _:
            return None
    return {
        "code": code,
        "argv": argv,
        "command": shown,
        "name": os.path.basename(command[0]),
        "search_first": search_first,
        "is_unbuffered": shown[1] == "-u",
    }


def _server(language, libraries):
    """The socket of the warm Python that has started with these two variables."""
    process, ours = _servers.get((language, libraries), (None, None))
    if process is None or process.poll() is not None:
        ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with its:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.warm_server", " " * 2 * _ROOM],
                cwd=Path(__file__).parents[1],
                env={"LANG": language, "LD_LIBRARY_PATH": libraries, "ROOM": " " * _ROOM},
                stdin=its,
                stdout=subprocess.DEVNULL,
            )
        atexit.register(process.wait)
        atexit.register(process.kill)
        _servers[language, libraries] = process, ours
    return ours


class Fork:
    """The part of `subprocess.Popen` that the tests use, with unbuffered pipes."""

    def __init__(self, server, command, request):
        self._server, self.args, self.returncode = server, command, None
        (its_in, stdin), (stdout, its_out), (stderr, its_err) = os.pipe(), os.pipe(), os.pipe()
        self.stdin, self.stdout, self.stderr = map(io.FileIO, (stdin, stdout, stderr), "wrr")
        self.pid = self._ask(request, its_in, its_out, its_err)

    def _ask(self, request, *descriptors):
        """The descriptors are handed over."""
        answer, its_end = os.pipe()
        socket.send_fds(self._server, [json.dumps(request).encode()], [its_end, *descriptors])
        for each in (its_end, *descriptors):
            os.close(each)
        with open(answer) as pipe:
            return json.load(pipe)

    def waitid(self, options):
        """The code and the status that `os.waitid` gives its parent."""
        return self._ask({"pid": self.pid, "options": options})

    def poll(self):
        if self.returncode is None and (end := self.waitid(os.WEXITED | os.WNOHANG)):
            self.returncode = end[1] if end[0] == os.CLD_EXITED else -end[1]
        return self.returncode

    def wait(self, timeout=None):
        deadline = timeout and time.monotonic() + timeout
        while self.returncode is None:
            with open(open_pidfd(self.pid)) as end:
                self._select([end], [], deadline, timeout)
            self.poll()
        return self.returncode

    def _select(self, readers, writers, deadline, timeout):
        left = deadline and deadline - time.monotonic()
        if (deadline and left <= 0) or not any(ready := select.select(readers, writers, [], left)):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return ready[:2]

    def communicate(self, input=b"", timeout=None):
        deadline = timeout and time.monotonic() + timeout
        said = {self.stdout: b"", self.stderr: b""}
        while True:
            if not input:
                self.stdin.close()
            pipes = [each for each in said if not each.closed]
            if not (pipes or input):
                break
            readable, writable = self._select(pipes, [self.stdin] * bool(input), deadline, timeout)
            for pipe in readable:
                said[pipe] += (chunk := pipe.read(2**16))
                if not chunk:
                    pipe.close()
            if writable:
                try:
                    input = input[self.stdin.write(input[: select.PIPE_BUF]) :]
                except BrokenPipeError:
                    input = b""
        self.wait(timeout)
        return said[self.stdout], said[self.stderr]

    def send_signal(self, number):
        # Its PID stays its own until `poll` has seen its end.
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
