"""Starting the agent on a host with the user's own ssh, and reading what it says."""

import contextlib
import json
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpuselect import __version__
from gpuselect._errors import GpuSelectError, UsageError
from gpuselect._messages import printable
from gpuselect._units import MIB

_AGENT_COMMAND = "_agent"
# A login script may print anything, so the agent's answer is the line that begins with this.
ANSWER = "gpuselect answers: "
_MISSING = "gpuselect is missing"
_MOST_HOSTS = 64
_LONGEST_LINE = 32 * MIB
_LONGEST_COMPLAINT = 300
_PATIENCE = 5.0
_PATIENCE_OF_A_LINK = 20.0
_SECONDS_TO_EXIT = 3.0
_LONGEST_DELAY = 60.0
# ssh would take a name that begins with a dash for an option.
_NAME = re.compile(r"[\w\[:][\w.@:%+/\[\]-]{0,254}", re.ASCII)
_OPTIONS = (
    *("BatchMode=yes", "LogLevel=ERROR", "ServerAliveInterval=5", "ServerAliveCountMax=3"),
    *("ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "RemoteCommand=none"),
)
# The login shell may be fish or tcsh, so it only starts sh.
_FIND_AND_RUN = (
    f'for p in "$@" gpuselect; do command -v "$p" >/dev/null && exec "$p" {_AGENT_COMMAND}; done; '
    f"echo; echo {_MISSING}"
)


class HostError(GpuSelectError):
    """One host cannot be used. The message does not name it."""


class MissingFolderError(HostError):
    """A host has answered, and lacks the folder in which the work is to run."""


def parse_hosts(value: object, spelled: str = "--hosts") -> list[str]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = (name for item in items for name in str(item).replace(",", " ").split())
    hosts = list(dict.fromkeys(names))
    if value is None or not 0 < len(hosts) <= _MOST_HOSTS:
        raise UsageError(f"{spelled} needs 1 to {_MOST_HOSTS} machines; write it like a,b,me@c")
    for host in (each for each in hosts if not _NAME.fullmatch(each)):
        raise UsageError(f"{spelled}: {host[:80]!r} is not a host's name; write it like a,b,me@c")
    return hosts


class Session:
    """One run of the agent. The question goes to its stdin, where other users cannot see it."""

    def __init__(self, host: str, question: Mapping[str, Any]) -> None:
        self._host = host
        self._unread = bytearray()
        options = [word for each in _OPTIONS for word in ("-o", each)]
        command = shlex.join(["sh", "-c", _FIND_AND_RUN, "sh", *_own_programs()])
        try:
            self._process = subprocess.Popen(
                ["ssh", "-T", *options, host, command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                # Without a terminal, not even a jump host can ask for a password.
                start_new_session=True,
            )
        except OSError as error:
            raise HostError(f"ssh cannot be run ({error.strerror}); install OpenSSH") from None
        self.send(json.dumps({**question, "version": __version__}))

    def send(self, line: str) -> None:
        assert self._process.stdin
        # `read_line` reports that the session has ended.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())

    def read_line(self, seconds: float) -> str | None:
        """None if none comes in that time. Raises EOFError once the session has ended."""
        assert self._process.stdout
        deadline, poller = time.monotonic() + seconds, select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        while b"\n" not in self._unread and len(self._unread) < _LONGEST_LINE:
            if not poller.poll(1000 * max(0.0, deadline - time.monotonic())):
                return None
            if not (piece := self._process.stdout.read(MIB) or b"\n" * bool(self._unread)):
                raise EOFError
            self._unread += piece
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace").rstrip()

    def answer(self, seconds: float) -> dict[str, Any]:
        deadline, last_words = time.monotonic() + seconds, "ssh ended without a word"
        try:
            while (left := deadline - time.monotonic()) > 0:
                if (line := self.read_line(left) or "").startswith(ANSWER):
                    return _read_answer(line.removeprefix(ANSWER))
                last_words = line or last_words
        except EOFError:
            raise HostError(self._explain(last_words)) from None
        raise HostError(f"no answer within {seconds:g} s; try `ssh {self._host} gpuselect`")

    def _explain(self, last_words: str) -> str:
        if last_words == _MISSING:
            return "gpuselect is not installed there; install it at the same path, or on its PATH"
        if f"'{_AGENT_COMMAND}'" in last_words:
            return f"it runs an earlier release of gpuselect; install {__version__} there"
        remedy = f"`ssh {self._host} gpuselect` must work without asking for anything"
        return f"{printable(last_words[:_LONGEST_COMPLAINT]).rstrip('.')}; {remedy}"

    def close(self, patience: float = 0.0) -> None:
        """The agent ends when its stdin does."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._process.stdout.close()


def _own_programs() -> list[str]:
    beside_python = os.path.join(os.path.dirname(sys.executable), "gpuselect")
    found = filter(None, map(shutil.which, (beside_python, "gpuselect")))
    return list(dict.fromkeys(map(os.path.abspath, found)))


def _read_answer(text: str) -> dict[str, Any]:
    try:
        answer = dict(json.loads(text))
    except (ValueError, TypeError):
        raise HostError("its answer was garbled; keep its login scripts from printing") from None
    if "error" in answer:
        raise (MissingFolderError if answer.get("lacks_folder") else HostError)(answer["error"])
    return answer


def ask_all(
    hosts: Sequence[str], question: Mapping[str, Any]
) -> dict[str, dict[str, Any] | HostError]:
    def ask(host: str) -> dict[str, Any] | HostError:
        # A command lets SIGPIPE end it, which an ssh that fails at once must not cause.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            with contextlib.closing(Session(host, question)) as session:
                return session.answer(_PATIENCE)
        except HostError as error:
            return error

    with ThreadPoolExecutor(len(hosts)) as threads:
        return dict(zip(hosts, threads.map(ask, hosts), strict=True))


def stay_connected(
    host: str,
    question: Mapping[str, Any],
    serve: Callable[[Session, dict[str, Any]], None],
    on_trouble: Callable[[str], None],
    stop: threading.Event,
) -> None:
    """Call `serve` with each new session. The longer a host is away, the less often it is tried."""
    away_since = time.monotonic()
    while not stop.is_set():
        try:
            with contextlib.closing(Session(host, question)) as session:
                answer = session.answer(_PATIENCE_OF_A_LINK)
                try:
                    serve(session, answer)
                except (OSError, EOFError):
                    away_since = time.monotonic()
                    raise HostError("the connection was lost; it is being made again") from None
                session.close(_SECONDS_TO_EXIT)
        except HostError as error:
            on_trouble(str(error))
        stop.wait(min(1 + (time.monotonic() - away_since) / 8, _LONGEST_DELAY))
