"""Starting the agent on a host with the user's own ssh, and reading its answer."""

import asyncio
import contextlib
import json
import os
import random
import re
import shlex
import shutil
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpuselect import __version__
from gpuselect._errors import GpuSelectError, Problem, UsageError
from gpuselect._messages import printable
from gpuselect._units import MIB

# A login script may print anything, so the agent's answer is the line that begins with this.
ANSWER = "gpuselect answers: "
_MISSING = "gpuselect is missing"
_MOST_HOSTS = 64
_LONGEST_LINE = 32 * MIB
_LONGEST_COMPLAINT = 300
_PATIENCE = 5.0
# The longest wait, in seconds, before each new try of a connection that was dropped.
_SECONDS_BEFORE_RETRIES = (0.3, 0.6, 1.2, 1.8)
_DROPPED = re.compile(r"(\w+_exchange_identification: .*)?Connection (closed|reset)")
# ssh would take a name that begins with a dash for an option.
_NAME = re.compile(r"[\w\[:][\w.@:%+/\[\]-]{0,254}", re.ASCII)
# Without the first, the user's later sessions could come to depend on our connection.
_OF_EVERY_HOP = ("-oControlMaster=no", "-oBatchMode=yes", "-oLogLevel=ERROR")
_OF_THE_LAST_HOP = (
    *("-T", "-oServerAliveInterval=5", "-oServerAliveCountMax=3"),
    *("-oForwardAgent=no", "-oForwardX11=no", "-oClearAllForwardings=yes"),
)
# The login shell may be fish or tcsh, so it only starts sh.
_FIND_AND_RUN = (
    'for p in "$@" gpuselect; do command -v "$p" >/dev/null && exec "$p" _agent; done; '
    f"echo >&2; echo {_MISSING} >&2"
)


class HostError(GpuSelectError):
    """One host cannot be used. The message does not name it."""


class RefusalError(HostError):
    """A host has answered that it cannot do the work."""


class MissingFolderError(RefusalError):
    """A host lacks the folder in which the work is to run."""


def parse_hosts(value: object, spelled: str = "--hosts") -> list[str]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = (name for item in items for name in str(item).replace(",", " ").split())
    hosts = list(dict.fromkeys(names))
    if value is None or not 0 < len(hosts) <= _MOST_HOSTS:
        raise UsageError(f"{spelled} needs 1 to {_MOST_HOSTS} machines", "write it like a,b,me@c")
    for host in (each for each in hosts if not _NAME.fullmatch(each)):
        raise UsageError(f"{spelled}: {host[:80]!r} is not a host's name", "write it like a,b,me@c")
    return hosts


def ask_all(
    hosts: Sequence[str], question: Mapping[str, Any]
) -> dict[str, dict[str, Any] | HostError]:
    async def ask(host: str) -> dict[str, Any] | HostError:
        try:
            async with session(host, question, _PATIENCE) as (answer, _):
                return answer
        except HostError as error:
            return error

    async def ask_each() -> dict[str, dict[str, Any] | HostError]:
        # A command lets SIGPIPE end it, which an ssh that fails at once must not cause.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        return dict(zip(hosts, await asyncio.gather(*map(ask, hosts)), strict=True))

    # The caller's thread may have an event loop of its own, as a notebook's has.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, ask_each()).result()


@contextlib.asynccontextmanager
async def session(
    host: str, question: Mapping[str, Any], seconds: float
) -> AsyncIterator[tuple[dict[str, Any], Process]]:
    """One run of the agent. The question goes to its stdin, where other users cannot see it."""
    line = json.dumps({**question, "version": __version__}).encode() + b"\n"
    command = shlex.join(["sh", "-c", _FIND_AND_RUN, "sh", *_own_programs()])
    delays = list(_SECONDS_BEFORE_RETRIES)
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(seconds):
                arguments = [*await _options_for(host), *_OF_THE_LAST_HOP, host, command]
                while True:
                    process = await stack.enter_async_context(_ssh(arguments))
                    assert process.stdin and process.stderr
                    process.stdin.write(line)
                    if (answer := await _read_answer(process)) is not None:
                        break
                    said = (await process.stderr.read()).decode(errors="replace").splitlines()
                    causes = [each for each in said if each and not _DROPPED.match(each)]
                    # A jump host drops some connections when many arrive at once.
                    if causes or not delays:
                        raise HostError(*_explain(host, ["ssh ended", *(causes or said)][-1]))
                    await asyncio.sleep(delays.pop(0) * random.uniform(0.3, 1))
        except TimeoutError:
            raise HostError(
                f"no answer within {seconds:g} s", f"try `ssh {host} gpuselect`"
            ) from None
        yield answer, process


async def _options_for(host: str, *given: str) -> list[str]:
    """ssh passes no option on to the ssh that it runs for a jump host, so that one is spelt out."""
    async with _ssh(["-G", *given, host]) as process:
        lines = os.fsdecode((await process.communicate(b""))[0]).splitlines()
    configured = {key: value for key, _, value in (each.partition(" ") for each in lines)}
    options = [*_OF_EVERY_HOP]
    # An ssh that is too old to know this option has none configured.
    options += ["-oRemoteCommand=none"] * ("remotecommand" in configured)
    if "proxyjump" in configured:
        earlier, _, last = configured["proxyjump"].rpartition(",")
        jump = "ssh://" + last.removeprefix("ssh://")
        inner = await _options_for(jump, *[f"-J{earlier}"] * bool(earlier))
        proxy = shlex.join(["ssh", *inner, jump]).replace("%", "%%")
        options.append(f"-oProxyCommand={proxy} -W '[%h]:%p'")
    elif found := re.match(r"(\S*\bssh) (.*)", configured.get("proxycommand", "")):
        options.append(f"-oProxyCommand={found[1]} {' '.join(_OF_EVERY_HOP)} {found[2]}")
    return options


@contextlib.asynccontextmanager
async def _ssh(arguments: Sequence[str]) -> AsyncIterator[Process]:
    try:
        # Without a terminal and a dialog, not even a proxy command can ask for a password.
        process = await asyncio.create_subprocess_exec(
            *("ssh", *arguments),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=os.environ | {"SSH_ASKPASS_REQUIRE": "never", "SSH_ASKPASS": "false"},
            limit=_LONGEST_LINE,
            start_new_session=True,
        )
    except OSError as error:
        raise HostError(f"ssh cannot be run ({error.strerror})", "install OpenSSH") from None
    try:
        yield process
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        # The user's own ControlMaster may be holding the pipes open.
        with contextlib.suppress(OSError):
            async with asyncio.timeout(1):
                assert process.stdin
                process.stdin.close()
                await process.wait()
                # asyncio would print the error of a broken pipe, if nobody took it.
                await process.stdin.wait_closed()


async def _read_answer(process: Process) -> dict[str, Any] | None:
    """None if the session ends without one."""
    assert process.stdout
    try:
        await process.stdout.readuntil(f"\n{ANSWER}".encode())
        answer = dict(json.loads(await process.stdout.readline()))
    except EOFError:
        return None
    except (ValueError, TypeError, asyncio.LimitOverrunError):
        raise HostError("its answer was garbled", "keep its login scripts from printing") from None
    if "error" in answer:
        kind = MissingFolderError if answer.get("lacks_folder") else RefusalError
        raise kind(answer["error"], answer.get("remedy"))
    return answer


def _explain(host: str, last_words: str) -> Problem:
    if last_words == _MISSING:
        return Problem(
            "gpuselect is not installed there", "install it at the same path, or on its PATH"
        )
    remedy = f"`ssh {host} gpuselect` must work without asking for anything"
    return Problem(printable(last_words[:_LONGEST_COMPLAINT]).rstrip("."), remedy)


def _own_programs() -> list[str]:
    beside_python = os.path.join(os.path.dirname(sys.executable), "gpuselect")
    found = filter(None, map(shutil.which, (beside_python, "gpuselect")))
    return list(dict.fromkeys(map(os.path.abspath, found)))
