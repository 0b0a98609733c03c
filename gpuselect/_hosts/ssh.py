"""Starting the agent on a host with the user's own ssh, and reading its answer."""

import asyncio
import contextlib
import functools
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
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from gpuselect import __version__
from gpuselect._base import proc
from gpuselect._base.config import load_settings
from gpuselect._base.errors import GpuSelectError, NoSuchGpuError, Problem, UsageError
from gpuselect._base.messages import printable, say_once
from gpuselect._base.records import Command
from gpuselect._base.units import MIB
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.fence import without_any_claim
from gpuselect._scheduling.request import parse_request, whole_number
from gpuselect._sweeps.submitting import Spell, refuse_impossible, refuse_words_of_one_host
from gpuselect._sweeps.wake import refuse_if_killed_at_logout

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


# Checking, before any work is queued, that the hosts can do it.


@functools.cache
def own_versions(with_python: bool) -> dict[str, str]:
    """What a host must have alike. Only a cluster's tasks travel as Python's own byte code."""
    try:
        version("cryptography")
        found = {name: version(name) for name in ("dask", "distributed")}
    except PackageNotFoundError:
        raise GpuSelectError(
            "work on several machines needs the dask extra",
            "run `pip install distributed cryptography`",
        ) from None
    return found | ({"Python": "{}.{}".format(*sys.version_info)} if with_python else {})


def require_versions(wanted: Mapping[str, str]) -> None:
    for name, own in own_versions("Python" in wanted).items():
        if own != wanted[name]:
            raise GpuSelectError(f"it has {name} {own}", f"install {name} {wanted[name]} there")


def require_place(folder: str, paths: Sequence[str]) -> None:
    """Raise unless a job finds its folder and its active environment on this host."""
    if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
        raise MissingFolderError(
            f"{folder} is missing there", "make that folder, or submit from one that all hosts have"
        )
    for path in (each for each in paths if not os.path.exists(each)):
        raise NoSuchGpuError(
            f"{path} is missing there, so the jobs might use another Python or other modules",
            "install it there, or submit from an environment that all hosts have",
        )


def accept(
    typed: object, words: Mapping[str, Any], others: Mapping[str, Any], spell: Spell, folder: str
) -> list[str]:
    """The hosts of a submission. `others` has its `gpus`, `machine` and `memory` as given."""
    hosts, gpus = parse_hosts(typed, spell("hosts")), others["gpus"]
    if whole_number(gpus) == 0:
        raise UsageError("a job without GPUs runs on this machine", f"leave out {spell('hosts')}")
    refuse_words_of_one_host({**words, **others}, spell)
    place = (folder, active_paths(os.environ))
    check_hosts(hosts, own_versions(False), gpus=gpus and str(gpus), words=words, place=place)
    return hosts


def check_hosts(hosts: Sequence[str], versions: Mapping[str, str], **work: Any) -> list[str]:
    """Name the hosts that cannot do the work, and return the addresses of the others."""
    answers = ask_all(hosts, {"task": "check", "versions": versions, **work})
    faults = {host: each for host, each in answers.items() if isinstance(each, HostError)}
    if lacking := [host for host in faults if isinstance(faults[host], MissingFolderError)]:
        raise UsageError(f"{', '.join(lacking)}: {faults[lacking[0]]}")
    leave_out(faults, hosts)
    return [each["address"] for each in answers.values() if not isinstance(each, HostError)]


def leave_out(faults: Mapping[str, BaseException], hosts: Sequence[str]) -> None:
    """Name the hosts that have a fault. Raise if that leaves none."""
    if len(faults) == len(hosts):
        causes = " ".join(f"{host}: {fault}." for host, fault in faults.items())
        raise NoSuchGpuError(f"no host can do this work. {causes}")
    name_faults(faults)


def name_faults(faults: Mapping[str, BaseException]) -> None:
    for host, fault in faults.items():
        say_once(f"{host} is not used for now: {fault}")


def check_this_host(question: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's part."""
    if "place" in question:
        require_place(*question["place"])
        refuse_if_killed_at_logout()
    require_versions(question["versions"])
    settings = load_settings()
    request = parse_request(question["gpus"], question["words"], settings)
    refuse_impossible(request, Claimant(Command, proc.this_process(), os.environ), settings)
    # The third word is the address at which ssh has reached this host.
    return {"address": [*os.environ.get("SSH_CONNECTION", "").split()[2:], os.uname().nodename][0]}


# Which of the submitter's variables a job gets on another host, and what they need there.

# These describe a login, and would be wrong or dangerous in a job that outlives it.
_OF_A_LOGIN = re.compile(r"SSH_.*|(WAYLAND_)?DISPLAY|XAUTHORITY|TMUX(_PANE)?|STY|GPG_AGENT_INFO")
# Each host keeps its own: those of its GPUs, of gpuselect, of the account and of a scheduler.
_OF_A_HOST = re.compile(
    r".*_VISIBLE_DEVICES|.*_DEVICE_(ORDER|ORDINAL)|PYOPENCL_CTX|ZE_AFFINITY_MASK"
    r"|(GPUSELECT|CUDA_MPS|SLURM|PBS|LSB|FLUX|XDG_SESSION)_.*|(OMPI_COMM|PMI|PMIX|PALS)_.*"
    r"|HOME|USER|LOGNAME|HOST(NAME)?|TMPDIR|XDG_RUNTIME_DIR|DBUS_SESSION_BUS_ADDRESS|KRB5CCNAME"
)
_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")


def travelling(environment: Mapping[str, str]) -> dict[str, str]:
    unclaimed = without_login(without_any_claim(environment))
    return {name: value for name, value in unclaimed.items() if not _OF_A_HOST.fullmatch(name)}


def without_login(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _OF_A_LOGIN.fullmatch(name)}


def active_paths(environment: Mapping[str, str]) -> list[str]:
    """Where a job finds its Python and its modules. Without them it would quietly use others."""
    paths = [environment.get(name, "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    paths += environment.get("PYTHONPATH", "").split(os.pathsep)
    found = (shutil.which(name, path=environment.get("PATH", "")) for name in ("python", "python3"))
    # A system's own Python may be in another place on each host.
    paths += [each for each in found if each and os.path.dirname(each) not in _SYSTEM_FOLDERS]
    return [each for each in paths if os.path.isabs(each) and os.path.exists(each)]
