"""The calling process as a claimant: alone, or one rank of a launch."""

import contextlib
import functools
import os
import select
from collections.abc import Iterator, Mapping

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, HolderType
from gpuselect._errors import UsageError
from gpuselect._processes import Process
from gpuselect._ranks.launchers import Launcher, Rank, detect_rank
from gpuselect._records import RankId
from gpuselect._scheduling.gang import LocalRanks, digest
from gpuselect._scheduling.rank_map import Layout
from gpuselect._scheduling.request import MOST, parse_count


def identify(
    holder_type: HolderType,
    process: Process,
    environment: Mapping[str, str],
    layout: Layout | None,
    local_size: int | str | None = None,
) -> Claimant:
    """Describe who is asking.

    Given a layout, a rank claims together with the other ranks on its node. Without one it claims
    for itself alone.
    """
    claimant = Claimant(holder_type, process, environment)
    given = None if local_size is None else parse_count(local_size, "the local size")
    rank = detect_rank(environment)
    claimant = claimant._replace(is_rank=rank is not None)
    if rank is None or (size := given or rank.local_size) == 1:
        return as_only_rank(claimant, layout)

    claimant = claimant._replace(reruns_script=rank.launcher.name == "Lightning")
    launcher = launcher_process(rank.launcher, process, environment)
    rank_id = RankId(_launch_key(rank.launcher, launcher, environment), rank.local_rank, rank.rank)
    if layout is None:
        return claimant._replace(rank=rank_id, may_join=True)
    size = _checked_size(rank, size, environment)
    ranks = LocalRanks(
        rank_id.launch,
        size,
        rank.local_rank,
        layout._replace(mask=layout.mask or rank.launcher.default_mask),
        launcher,
        functools.cache(functools.partial(_bindings, rank, size, process, launcher)),
        rank.launcher.is_scheduler,
    )
    return claimant._replace(rank=rank_id, ranks=ranks)


def as_only_rank(claimant: Claimant, layout: Layout | None) -> Claimant:
    """A node's only rank makes an ordinary claim. Flags such as --gpus-per-rank still apply."""
    if layout is None or layout._replace(mask=None) == Layout():
        return claimant
    return claimant._replace(ranks=LocalRanks(None, 1, 0, layout))


def binding(pid: int) -> frozenset[int] | None:
    """The CPUs that a process is bound to; None if it may run on them all."""
    try:
        cpus = frozenset(os.sched_getaffinity(pid))
    except OSError:
        return None
    return None if len(cpus) >= (os.cpu_count() or 0) else cpus


def stay_for_first_rank(claimant: Claimant, seconds: float) -> None:
    """Wait for the first rank to end. In a dry run it reads this rank's CPUs from the kernel."""
    rank, ranks = detect_rank(claimant.environment), claimant.ranks
    if rank is None or ranks is None or not rank.local_rank or binding(0) is None:
        return
    if first := dict(siblings(rank.launcher, ranks.launcher)).get(ranks.local_rank(0)):
        with contextlib.suppress(OSError), open(_processes.open_pidfd(first), "rb") as end:
            select.select([end], [], [], seconds)


def _checked_size(rank: Rank, size: int | None, environment: Mapping[str, str]) -> int:
    # Lightning gives only the whole job's size, which is the node's too if there is one node.
    # If there are more, the ranks on the other nodes get the error below.
    if size is None and rank.launcher.name == "Lightning" and environment["NODE_RANK"] == "0":
        size = rank.world_size
    if size is None:
        raise UsageError(
            f"{rank.launcher.name} sets {rank.launcher.local_rank}, but does not say how many "
            "ranks are on this node",
            "give --local-size N (in Python, local_size=N)",
        )
    if not rank.local_rank < size <= MOST:
        raise UsageError(
            f"local rank {rank.local_rank} of {size} is out of range (at most {MOST} a node)",
            "give the right --local-size N (in Python, local_size=N)",
        )
    return size


def launcher_process(
    launcher: Launcher, process: Process, environment: Mapping[str, str]
) -> Process | None:
    """The launcher is the nearest ancestor that lacks this rank's variables.

    It need not be the parent, since a shell script around the rank has those variables too.
    """
    names = (launcher.rank, launcher.local_rank, launcher.local_size, *launcher.identity)
    for ancestor in _processes.lineage(process.pid):
        inherited = _processes.environment(ancestor.pid)
        if ancestor != process and any(inherited.get(n) != environment.get(n) for n in names):
            return ancestor
    return None


def _launch_key(launcher: Launcher, process: Process | None, environment: Mapping[str, str]) -> str:
    """A name that all the ranks of this launch on this node compute alike, and no other does."""
    identity = [environment.get(name) for name in launcher.identity]
    parts: list[object] = [launcher.name, identity]
    if not (launcher.identity_is_unique and all(identity)):
        parts.append(process)
    elif not launcher.is_scheduler:
        # These identities are made from a PID, which another container may have too.
        parts.append(_processes.own_space())
    return digest(parts, 24)


def _bindings(
    rank: Rank, size: int, process: Process, launcher: Process | None
) -> list[frozenset[int] | None]:
    """The CPUs of each rank on this node. None for one that is unbound, or has not started yet."""
    bindings: list[frozenset[int] | None] = [None] * size
    own = binding(process.pid)
    if own is not None:
        for local_rank, pid in siblings(rank.launcher, launcher):
            if local_rank < size:
                bindings[local_rank] = binding(pid)
    bindings[rank.local_rank] = own
    return bindings


def siblings(launcher: Launcher, process: Process | None) -> Iterator[tuple[int, int]]:
    """The local rank and the PID of each rank that the launcher has started."""
    for pid in _processes.children(process.pid) if process else ():
        local_rank = _processes.environment(pid).get(launcher.local_rank, "")
        if local_rank.isascii() and local_rank.isdigit():
            yield int(local_rank), pid
