"""The CPUs, NUMA nodes and network cards beside a job's GPUs: choosing and binding them."""

import contextlib
import functools
import itertools
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from gpuselect._base import host_memory, proc
from gpuselect._base.messages import say_once
from gpuselect._base.records import Process, Seat
from gpuselect._base.settings import Settings
from gpuselect._base.units import format_ranges
from gpuselect._claims.claimant import Grant
from gpuselect._claims.launchers import binding, detect_rank, launcher_process
from gpuselect._devices import sysfs
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import Gpu, name_gpus
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._scheduling.rank_map import cpus_of
from gpuselect._scheduling.request import Request
from gpuselect._store.folder import FolderLockedError
from gpuselect._store.scan import scan

# Tells the user why a placement flag has no effect.
Tell = Callable[[str], object]
# No processor has more threads in one core.
_MOST_THREADS = 8
_NAMES_CPUS = re.compile(r"(?i)cpu[-_](set|list)|pe-list|rankfile|^-rf$|\b(taskset|numactl)$")


class Placement(NamedTuple):
    """A part is empty if it was not asked for, or cannot be had."""

    cpus: frozenset[int] = frozenset()
    numa_nodes: tuple[int, ...] = ()
    nics: tuple[str, ...] = ()
    # The variables that tell MPI about the cards.
    variables: Mapping[str, str] = {}


def placement_of(
    grant: Grant, request: Request, seat: Seat | None = None, pid: int = 0, tell: Tell = say_once
) -> Placement:
    """For the process `pid`, or the calling thread. `seat` is given for a pool's worker."""
    if not request.asks_for_placement():
        return Placement()
    seats: Sequence[Seat] = [seat or Seat(grant.record.gpus)]
    rank = 0
    if grant.gang and grant.record.seat is not None:
        seats = grant.gang.gang.seats
        rank = grant.record.seat % len(seats)
    allowed = os.sched_getaffinity(pid)
    return choose_placement(request, grant.machine, seats, rank, allowed, grant.environment, tell)


def choose_placement(
    request: Request,
    machine: Machine,
    seats: Sequence[Seat],
    rank: int,
    allowed: Collection[int] | None,
    environment: Mapping[str, str],
    tell: Tell = say_once,
) -> Placement:
    """The placement of `seats[rank]`. `allowed` has the CPUs that it may use; None means all."""
    by_uuid = {gpu.uuid: gpu for gpu in machine.gpus}
    gpus = [by_uuid[uuid] for uuid in seats[rank].gpus]
    placement = Placement()

    def tell_unknown(flag: str, what: str) -> None:
        tell(f"{flag} changes nothing: the machine does not say {what} the GPU")

    if request.bind_cpu:
        near = cpus_of(gpus, machine.topology)
        usable = near if allowed is None else near.intersection(allowed)
        core_of = _described_cores(gpus, machine).__getitem__ if machine.description else _real_core
        placement = placement._replace(cpus=_part_of(_cores(usable, core_of), seats[rank]))
        if not near:
            tell_unknown("--bind-cpu", "which CPUs are beside")
        elif not usable:
            tell(
                f"--bind-cpu changes nothing: this process may not use CPUs {format_ranges(near)}, "
                f"which are beside GPU {name_gpus(gpus)}; turn the launcher's own binding off"
            )
    if request.bind_memory:
        placement = placement._replace(numa_nodes=numa_nodes_of(gpus, machine))
        if not placement.numa_nodes:
            tell_unknown("--bind-memory", "which NUMA node is beside")
    if request.bind_nic:
        ranks = [[by_uuid[uuid] for uuid in seat.gpus if uuid in by_uuid] for seat in seats]
        cards = choose_nics(machine, ranks, rank)
        if name := users_choice(environment):
            tell(
                f"--bind-nic changes nothing: {name} is already set; unset it for the nearest card"
            )
        elif cards:
            equally_near = next(filter(None, map(machine.topology.nics, gpus)))
            variables = nic_variables(cards, environment, equally_near.index(cards[0]))
            placement = placement._replace(nics=cards, variables=variables)
        else:
            tell_unknown("--bind-nic", "which network card is nearest")
    return placement


def numa_nodes_of(gpus: Sequence[Gpu], machine: Machine) -> tuple[int, ...]:
    return tuple(sorted({node for gpu in gpus for node in machine.topology.numa_nodes(gpu)}))


def _part_of(cores: Sequence[Sequence[int]], seat: Seat) -> frozenset[int]:
    """This rank's part of the cores that it divides with others. It is at least one CPU."""
    if len(cores) < seat.cpu_parts:
        cores = [[cpu] for core in cores for cpu in core]
    first = seat.cpu_part * len(cores) // seat.cpu_parts
    end = (seat.cpu_part + 1) * len(cores) // seat.cpu_parts
    return frozenset().union(*cores[first : max(end, first + 1)])


def _cores(cpus: Collection[int], core_of: Callable[[int], int]) -> list[list[int]]:
    """The CPUs, grouped into the threads of each core."""
    ordered = sorted(sorted(cpus), key=core_of)
    return [list(threads) for _, threads in itertools.groupby(ordered, core_of)]


@functools.cache
def _real_core(cpu: int) -> int:
    file = sysfs.path(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    first = sysfs.read_text(file).replace("-", ",").partition(",")[0]
    return int(first) if first.isdecimal() else cpu


def _described_cores(gpus: Sequence[Gpu], machine: Machine) -> dict[int, int]:
    """Linux numbers all second threads after all first ones, so 0-55,112-167 is 56 cores."""
    cores: dict[int, int] = {}
    for gpu in gpus:
        cpus = sorted(machine.topology.cpus(gpu) or ())
        half = len(cpus) // 2
        has_threads = len(cpus) % 2 == 0 and half > 1 and cpus[half] > cpus[half - 1] + 1
        cores |= dict(zip(cpus, cpus[:half] * 2 if has_threads else cpus, strict=True))
    return cores


def leave_shared_core(grant: Grant, tell: Tell) -> None:
    """Open MPI binds a small job to the first cores, whoever else is bound to them."""
    own, rank = os.sched_getaffinity(0), detect_rank(grant.environment)
    if rank is None or rank.launcher.is_scheduler or not _is_one_core(own):
        return
    launcher = launcher_process(rank.launcher, proc.this_process(), grant.environment)
    if launcher is None:
        return
    with contextlib.suppress(OSError, FolderLockedError):
        if own == (allowed := os.sched_getaffinity(launcher.pid)):
            return
        # Under the lock, two launches that start together cannot both move to the same core.
        with grant.files.folder.lock():
            holders = filter(None, (each.process for each in scan(grant.files.folder).claims))
            pids = {each.pid for each in holders if proc.is_running(each)}
            # Ranks of its own launch may not have claimed yet, or may have no GPU.
            pids.update(proc.children(launcher.pid))
            pids -= {each.pid for each in proc.lineage(os.getpid())}
            taken = [cpus for cpus in map(binding, pids) if cpus and _is_one_core(cpus)]
            if all(map(own.isdisjoint, taken)):
                return
            if not _has_named_cpus(launcher, grant.environment):
                near = cpus_of(grant.gpus, grant.machine.topology)
                own = _least_used_core(own, allowed, near, taken)
                os.sched_setaffinity(0, own)
        if not all(map(own.isdisjoint, taken)):
            tell(
                f"a rank and another process are both bound to CPU {format_ranges(own)}, so they "
                "slow each other down; give mpirun --bind-to none"
            )


def _is_one_core(cpus: Collection[int]) -> bool:
    return len(cpus) <= _MOST_THREADS and len(set(map(_real_core, cpus))) == 1


def _has_named_cpus(launcher: Process, environment: Mapping[str, str]) -> bool:
    """Whether the user has said which CPUs to take, rather than leaving that to Open MPI."""
    settings = (f"{name}={value}" for name, value in environment.items() if "_MCA_" in name)
    words = [*proc.read(launcher.pid, "cmdline").split("\0"), *settings]
    return "OMPI_COMM_WORLD_RANK" not in environment or any(map(_NAMES_CPUS.search, words))


def _least_used_core(
    own: set[int], allowed: set[int], near: Collection[int], taken: Sequence[Collection[int]]
) -> set[int]:
    """As many threads of one core as it has now. Among equals, one beside its GPU is best."""

    def cost(cpus: set[int]) -> tuple[int, int, bool, int]:
        core = _real_core(min(cpus))
        on_cpus = sum(not cpus.isdisjoint(each) for each in taken)
        on_core = sum(_real_core(min(each)) == core for each in taken)
        return on_cpus, on_core, cpus.isdisjoint(near), abs(min(cpus) - min(own))

    cores = _cores(allowed, _real_core) if len(own) > 1 else [[cpu] for cpu in allowed]
    return min(map(set, cores), key=cost)


def bind_caller(
    placement: Placement, all_threads: bool = False, tell: Tell = say_once
) -> Callable[[], None]:
    """Bind the calling thread's CPUs and memory, and return the function that undoes it.

    What the thread starts afterwards inherits both. With `all_threads`, the process's other
    threads move to the CPUs too, unless they have a binding of their own.
    """
    undo = contextlib.ExitStack()
    thread = threading.get_native_id()

    def move(source: Collection[int], target: Collection[int]) -> None:
        for each in proc.threads("self") if all_threads else [thread]:
            with contextlib.suppress(OSError):
                if os.sched_getaffinity(each) == source:
                    os.sched_setaffinity(each, target)

    if placement.cpus:
        before = os.sched_getaffinity(0)
        move(before, placement.cpus)
        undo.callback(move, placement.cpus, before)
    if placement.numa_nodes:
        undo.callback(_prefer_memory(placement.numa_nodes, tell))
    return undo.close


def _prefer_memory(nodes: tuple[int, ...], tell: Tell) -> Callable[[], None]:
    thread = threading.current_thread()

    def undo() -> None:
        # A thread can change only its own policy.
        if thread is threading.current_thread():
            host_memory.reset_policy()

    try:
        in_force = host_memory.nodes_in_force()
        if in_force is None:
            host_memory.prefer_nodes(nodes)
            return undo
        if in_force != set(nodes):
            tell("--bind-memory changes nothing: a memory policy is already set, as by numactl")
    except OSError as error:
        tell(
            f"--bind-memory changes nothing: the kernel does not let this process prefer "
            f"NUMA node {format_ranges(nodes)} ({error.strerror})"
        )
    return lambda: None


def bind_shell(placement: Placement, pid: int) -> set[int] | None:
    """Bind another process, which has one thread. Returns the CPUs that it had, if they changed."""
    if placement.numa_nodes:
        say_once(
            "--bind-memory changes nothing here, since only the shell itself could set its memory "
            "policy; start the command with `gpuselect run --bind-memory`, or with "
            f"`numactl --preferred={placement.numa_nodes[0]}`"
        )
    if not placement.cpus:
        return None
    before = os.sched_getaffinity(pid)
    os.sched_setaffinity(pid, placement.cpus)
    return before


# Which network card a rank gets, and the variables through which its MPI learns of it.

# Any of these shows that the user or the site has chosen the cards already.
_CHOSEN_BY = (
    "UCX_NET_DEVICES",
    "MV2_IBA_HCA",
    "MVP_IBA_HCA",
    "MPICH_OFI_NIC_POLICY",
    "MPICH_OFI_NIC_MAPPING",
    "OMPI_MCA_opal_common_ofi_accelerator_rank",
)
# MVAPICH's own transport does not go through UCX. Each version marks its ranks with this prefix.
_MVAPICH = ("MV2", "MVP")


def choose_nics(machine: Machine, ranks: Sequence[Sequence[Gpu]], rank: int) -> tuple[str, ...]:
    """The card nearest each GPU of one rank. `ranks` has the GPUs of every rank on the node.

    Among cards that are equally near, a GPU gets the one that the launch uses least. Further ties
    go by the GPU's place on the machine, so that separate jobs do not all use the first card.
    """
    nearest = {gpu.uuid: machine.topology.nics(gpu) for gpu in machine.gpus}
    uuids = list(nearest)
    uses = [(at, gpu.uuid) for at, gpus in enumerate(ranks) for gpu in gpus if nearest[gpu.uuid]]
    load: Counter[str] = Counter()
    chosen = {}
    # GPUs with the fewest cards to choose from go first.
    for at, uuid in sorted(uses, key=lambda use: len(nearest[use[1]])):
        cards = nearest[uuid]
        start = sum(nearest[each] == cards for each in uuids[: uuids.index(uuid)]) % len(cards)
        chosen[at, uuid] = card = min(cards[start:] + cards[:start], key=lambda card: load[card])
        load[card] += 1
    return tuple(dict.fromkeys(chosen[use] for use in uses if use[0] == rank))


def users_choice(environment: Mapping[str, str]) -> str | None:
    """The name of a variable that already says which cards to use."""
    return next((name for name in _CHOSEN_BY if name in environment), None)


def nic_variables(
    nics: Sequence[str], environment: Mapping[str, str], place: int = 0
) -> dict[str, str]:
    """The variables that name these cards to MPI. `place` is the first's among its equals.

    NCCL's are never set. It finds the nearest cards itself, and fails if its ranks are given
    different ones.
    """
    if nics[0].startswith("cxi"):
        # Over Slingshot a card cannot be named for one rank, so MPI is asked for the nearest.
        if "OMPI_COMM_WORLD_RANK" in environment:
            # Open MPI takes this as the card's place among those that are equally near.
            return {"OMPI_MCA_opal_common_ofi_accelerator_rank": str(place)}
        return {"MPICH_OFI_NIC_POLICY": "GPU"}
    variables = {"UCX_NET_DEVICES": ",".join(nics)}
    for prefix in _MVAPICH:
        if f"{prefix}_COMM_WORLD_RANK" in environment:
            variables[f"{prefix}_IBA_HCA"] = card_names(nics, ":")
    return variables


def card_names(nics: Sequence[str], separator: str = ",") -> str:
    """The cards without their ports."""
    return separator.join(dict.fromkeys(nic.partition(":")[0] for nic in nics))


# Placement for a claim that is made in Python, until that claim ends.


def place_in_process(held: PinnedClaim, request: Request, _: Settings, seat: Seat | None) -> None:
    """The main thread's claim places the whole process, and another thread's only that thread."""
    is_main = held.caller.is_on_main_thread
    placement = placement_of(held.grant, request, seat)
    held.undo.append(bind_caller(placement, all_threads=is_main))
    if not placement.variables:
        return
    if not is_main:
        say_once(
            "bind_nic changes nothing here, as all threads share one MPI; claim in the main thread"
        )
    elif _has_mpi_started():
        say_once(
            "bind_nic changes nothing, as MPI has started and chosen its network cards; claim "
            "before importing mpi4py.MPI, or start the job with `gpuselect mpirun --bind-nic`"
        )
    else:
        with registry.lock:
            held.set_variables(placement.variables)


def _has_mpi_started() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and bool(mpi.Is_initialized())
