"""Talking to the control daemon of a private MPS server."""

import contextlib
import glob
import os
import re
import signal
import time
from collections.abc import Collection, Iterable, Sequence

from gpuselect._base import proc
from gpuselect._base.proc import as_user
from gpuselect._base.records import ClaimRecord, Process
from gpuselect._devices.nvidia.mps import CONTROL_PROGRAM, PIPE_VARIABLE, private_folders
from gpuselect._store.folder import open_directory, try_flock

# Commands take some 10 ms, but a daemon can also hang for good.
_PATIENCE = 5.0
# A daemon serves one caller at a time. It turns the others away with these words or with none, and
# no words are also its answer to `ps` when it has no client. So each command is followed by a
# probe, which a caller who is being served always gets a number for.
BUSY = "Cannot send command"
PROBE = "get_default_active_thread_percentage"
# The supervisors of all of a server's clients may be ending their jobs at once.
_PATIENCE_WHILE_BUSY = 30.0
# In place of a group, for processes whose claim is not known.
ANY_GROUP = "any"


class NoAnswerError(OSError):
    """The daemon hangs, or stays busy."""


def ask(folder: str, command: str) -> list[str] | None:
    """The lines with which the daemon of this pipe folder answers. None if there is no daemon."""
    deadline = time.monotonic() + _PATIENCE_WHILE_BUSY
    while (answer := _send(folder, f"{command}\n{PROBE}\n")) is not None:
        if answer.strip() and BUSY not in answer:
            return answer.splitlines()[:-1]
        if time.monotonic() > deadline:
            raise NoAnswerError
        time.sleep(0.02)
    return None


def _send(folder: str, commands: str) -> str | None:
    # Every supervisor has this module, and few of them ever talk to a daemon.
    import subprocess

    try:
        answer = subprocess.run(
            [CONTROL_PROGRAM],
            input=commands,
            env=os.environ | {PIPE_VARIABLE: folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_PATIENCE,
            check=False,
            # Root does not connect to a socket that a user controls.
            **as_user(os.lstat(os.path.dirname(folder)).st_uid),
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError from None
    except OSError:
        return None
    return None if answer.returncode and BUSY not in answer.stdout else answer.stdout


def stop_daemon(folder: str) -> bool:
    """False if it hangs."""
    with contextlib.suppress(NoAnswerError):
        ask(folder, "quit")
        return True
    return False


def clients(folder: str) -> dict[int, int]:
    """By PID, the server of each process that has a context."""
    lines = map(str.split, ask(folder, "ps") or ())
    rows = (row for row in lines if row[2:] and (row[0] + row[2]).isdigit())
    # After a fault, the server goes on listing dead clients, with ? for their names.
    living = (row for row in rows if row[-1] != "?" or proc.find(int(row[0])))
    return {int(row[0]): int(row[2]) for row in living}


def stop_abandoned() -> None:
    """Stop the caller's daemons that have no client, and have lost both supervisor and deputy."""
    import shutil

    for folder in _folders_of(os.geteuid()):
        with contextlib.suppress(OSError), open_directory(folder) as lock:
            if try_flock(lock) and os.listdir(lock) and not clients(folder):
                stop_daemon(folder)
                shutil.rmtree(folder)


def _folders_of(uid: int) -> list[str]:
    return glob.glob(f"{private_folders(uid)}/*-*")


def pipe_folders(claims: Sequence[ClaimRecord], processes: Sequence[Process]) -> list[str]:
    """Those of the servers that a job may use. `claims` are the job's own and its inner ones."""
    owners = {proc.owner(each.pid) for each in processes}
    if not (folders := [each for uid in owners if uid is not None for each in _folders_of(uid)]):
        return []
    # A pool's workers are given the variable only after their start, so /proc does not show it.
    groups = {claim.mps_group for claim in claims}
    named = {proc.environment(each.pid).get(PIPE_VARIABLE) for each in processes}
    return [
        folder
        for folder in folders
        if folder in named or groups & {os.path.basename(folder).partition("-")[0], ANY_GROUP}
    ]


def end_contexts(processes: Iterable[Process], folders: Collection[str], silent: set[str]) -> None:
    """Take those that are clients off their GPUs. A busy client's death would fail the others.

    A daemon that hangs is added to `silent`, and is not waited for again.
    """
    by_pid = {each.pid: each for each in processes} if folders else {}
    for folder in set(folders) - silent if by_pid else ():
        try:
            for pid, server in clients(folder).items():
                # The daemon would wait for a stopped client, and answer nobody meanwhile.
                if pid in by_pid and proc.send_signal(by_pid[pid], signal.SIGCONT):
                    ask(folder, f"terminate_client {server} {pid}")
        except NoAnswerError:
            silent.add(folder)


# Recognising the errors that one MPS client can cause in all the others.

# CUDA's errors 46, 226, 700, 714 to 719, 805 to 809, 811 and 999, by their texts and their names,
# and those of its libraries. Running out of memory and failed assertions reach no neighbour.
_TEXTS = (
    r"MPS (server|client|control)|required to support device connections|CUDA Dynamic Parallelism"
    r"|an illegal (memory access|instruction) was encountered|unspecified launch failure"
    r"|device\(s\) is/are busy or unavailable|Invalid access of peer GPU memory"
    r"|(CUDA|cuda).*(illegal memory|misaligned address|hardware stack error|invalid program counter"
    r"|global/shared address space|[Ee]rror.{1,2}unknown)|[Ee]rror:? (code )?80[5-9]\b"
    r"|_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR\b)"
)
_NAMES = (
    r"CUDA_?ERROR_?(MPS|ILLEGAL|LAUNCH_?FAIL|MISALIGNED|HARDWARE_?STACK|INVALID_?PC|CONTAINED"
    r"|INVALID_?ADDRESS_?SPACE|DEVICES?_?UNAVAILABLE|CDP_?NOT|UNKNOWN)"
)
_SHARED_FAULT = re.compile(f"{_TEXTS}|(?i:{_NAMES})")


def shows_shared_fault(text: str) -> bool:
    """CUDA gives the same error to the client that caused a fault and to its neighbours."""
    return bool(_SHARED_FAULT.search(re.sub(r"(?m)^gpuselect: .*", "", text)))
