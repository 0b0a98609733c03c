"""Protecting other claims from this Python process, during its claim and after it."""

import contextlib
import gc
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from gpuselect._base.errors import GpuSelectError
from gpuselect._base.helpers import python_command
from gpuselect._base.messages import say
from gpuselect._base.records import Ending
from gpuselect._base.settings import Settings
from gpuselect._base.units import GIB, MIB
from gpuselect._claims.claimant import Grant
from gpuselect._claims.harm import END_REASONS, Guard, Harm
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.gpu import Gpu
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.allocators import read_caches, return_idle_memory
from gpuselect._scheduling.load import BARE_CONTEXT
from gpuselect._store import names
from gpuselect._store.claim_files import keep_as_former
from gpuselect._store.format import encode_claim
from gpuselect._store.notes import mark_ending
from gpuselect._store.scan import scan


def make_guard(grant: Grant, settings: Settings) -> Guard:
    claim, folder, machine = grant.record, grant.files.folder, grant.machine

    def end(harm: Harm) -> None:
        say(harm.ending_message())
        ending = Ending(END_REASONS[harm.kind], cause=harm.kind)
        mark_ending(folder, [claim], scan(folder).claims, ending)
        # A process cannot see its own ending through, so another one does that.
        job = [claim.id, encode_claim(claim).decode(), json.dumps(harm.processes)]
        command = python_command("gpuselect._supervisor.ending", job)
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
        )

    # A command around it has a supervisor, which looks at the other GPUs for both.
    gpus = () if grant.outer and grant.outer.is_command else machine.gpus
    return Guard(
        claim, gpus, machine.backend, folder, settings, say, None if _has_prompt() else end
    )


def _has_prompt() -> bool:
    find_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return bool(sys.flags.interactive or hasattr(sys, "ps1") or (find_shell and find_shell()))


# The memory that this process still has on a GPU when its claim ends.

# The kernels and libraries that a program has loaded can take a context past the usual size.
_LARGEST_CONTEXT = 2 * GIB
# cuBLAS keeps its workspace for good.
_WORKSPACE = 256 * MIB
# By PID and GPUs, the ID of the latest former claim. A loop of blocks needs only that one.
_former: dict[tuple[int, tuple[str, ...]], str] = {}


def free_leftovers(grant: Grant, meter: PeakMeter) -> None:
    """Empty the frameworks' caches before the next job comes, and protect what stays behind.

    The meter's latest sample must be fresh.
    """
    if not grant.machine.backend.is_real:
        return
    for gpu in grant.gpus:
        return_idle_memory(gpu)
    last_on = [gpu for gpu in grant.gpus if not _is_held_by_another_claim(gpu)]
    if not any(_holds_much(meter, gpu) for gpu in last_on):
        return
    # Tensors in reference cycles, as in most models, are freed only by a collection.
    gc.collect()
    for gpu in last_on:
        return_idle_memory(gpu)
    if any(_holds_much(meter, gpu) for gpu in last_on):
        folder, key = grant.files.folder, (os.getpid(), grant.record.gpus)
        keep_as_former(folder, grant.record._replace(context_size=_context_size(meter, last_on)))
        if key in _former:
            folder.remove(_former[key] + names.FORMER)
        _former[key] = grant.record.id


def _context_size(meter: PeakMeter, gpus: Sequence[Gpu]) -> int | None:
    """What the process holds beyond its frameworks' memory, which nothing but its exit can free."""
    if not (sys.modules.get("torch") or sys.modules.get("cupy")):
        return None
    with contextlib.suppress(AttributeError, RuntimeError, GpuSelectError):
        rest = (meter.used.get(g.uuid, 0) - read_caches(g, find_largest=False).held for g in gpus)
        return min(max(0, *rest) + _WORKSPACE, _LARGEST_CONTEXT)
    return None


def _holds_much(meter: PeakMeter, gpu: Gpu) -> bool:
    """The GPU is read again only if the last sample showed much."""
    return (
        meter.used.get(gpu.uuid, 0) > BARE_CONTEXT
        and meter.finish()
        and meter.used.get(gpu.uuid, 0) > BARE_CONTEXT
    )


def _is_held_by_another_claim(gpu: Gpu) -> bool:
    live = (held for held in list(registry.active) if held.pid == os.getpid())
    return any(gpu.uuid in held.grant.record.gpus for held in live)


# multiprocessing's fork server, which starts its workers by default from Python 3.14.

_retired_fork_servers: list[int] = []


def retire_fork_server() -> None:
    """Its workers get the environment that it was started with, so the next need a new server.

    multiprocessing has no public way to do this. The old server ends with its last worker.
    """
    server: Any = getattr(sys.modules["multiprocessing.forkserver"], "_forkserver", None)
    if getattr(server, "_forkserver_pid", None) is None:
        return
    with server._lock:
        _retired_fork_servers.append(server._forkserver_pid)
        os.close(server._forkserver_alive_fd)
        server._forkserver_pid = server._forkserver_alive_fd = server._forkserver_address = None
    _retired_fork_servers[:] = filter(_is_still_running, _retired_fork_servers)


def _is_still_running(child: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitpid(child, os.WNOHANG)[0] == 0
    return False
