"""Which rank this process is, from its launcher's variables. MPI is never initialised."""

import contextlib
import functools
import os
import re
import select
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.errors import UsageError
from gpuselect._base.records import Process, RankId
from gpuselect._claims.claimant import Claimant, HolderType
from gpuselect._scheduling.rank_map import Layout, LocalRanks, digest
from gpuselect._scheduling.request import MOST, parse_count


class Launcher(NamedTuple):
    """The names of a launcher's variables. A name is empty if it has no such variable."""

    name: str
    rank: str
    local_rank: str
    local_size: str
    world_size: str
    # Variables that tell one launch from another.
    identity: tuple[str, ...] = ()
    # Whether those suffice. If not, launches are also told apart by their launcher's process.
    identity_is_unique: bool = False
    # A variable that must be set too. Without it, the others come from some other program.
    requires: str | None = None
    # Schedulers number launches for the whole cluster, and may give each task its own GPUs.
    is_scheduler: bool = False
    default_mask: str = "own"


def _scheduler(name: str, *variables: str, identity: tuple[str, ...]) -> Launcher:
    rank, local_rank, local_size, world_size = variables
    return Launcher(
        name, rank, local_rank, local_size, world_size, identity, True, is_scheduler=True
    )


_RUN_ID = "TORCHELASTIC_RUN_ID"

# The first row that matches applies. Inner launchers come first, because the ranks of mpirun in a
# batch job inherit Slurm's variables too.
# fmt: off
LAUNCHERS = (
    Launcher("torchrun", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE",
             (_RUN_ID, "TORCHELASTIC_RESTART_COUNT"),
             requires="LOCAL_WORLD_SIZE", default_mask="job"),
    # Before Lightning, since clusters set NODE_RANK for any trainer.
    Launcher("DeepSpeed", "RANK", "LOCAL_RANK", "LOCAL_SIZE", "WORLD_SIZE",
             requires="LOCAL_SIZE", default_mask="job"),
    Launcher("Lightning", "", "LOCAL_RANK", "", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT"), True,
             requires="NODE_RANK", default_mask="job"),
    Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK",
             "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",), True),
    Launcher("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK",
             "MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    Launcher("MVAPICH", "MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_LOCAL_RANK",
             "MVP_COMM_WORLD_LOCAL_SIZE", "MVP_COMM_WORLD_SIZE"),
    Launcher("Intel MPI", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_SIZE",
             ("I_MPI_HYDRA_UUID",), True, requires="I_MPI_HYDRA_UUID"),
    Launcher("MPICH", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_SIZE",
             requires="PMI_RANK"),
    Launcher("MPICH", "PMI_ID", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_SIZE"),
    Launcher("Cray PALS", "PALS_RANKID", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PMI_SIZE",
             ("PALS_APID",), True),
    _scheduler("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK",
               "JSM_NAMESPACE_LOCAL_SIZE", "JSM_NAMESPACE_SIZE", identity=("PMIX_NAMESPACE",)),
    _scheduler("Flux", "FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID", "", "FLUX_JOB_SIZE",
               identity=("FLUX_JOB_ID",)),
    _scheduler("srun", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
               "SLURM_STEP_NUM_TASKS", identity=("SLURM_JOB_ID", "SLURM_STEP_ID"),
               )._replace(requires="SLURM_STEP_ID"),
    Launcher("Cray PALS", "PMI_RANK", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", "PMI_SIZE",
             ("PALS_APID",), True),
    Launcher("the launcher", "RANK", "LOCAL_RANK", "", "WORLD_SIZE", default_mask="job"),
)
# fmt: on

# Slurm gives the batch script and salloc's shell step numbers just under 2^32.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Rank(NamedTuple):
    launcher: Launcher
    rank: int
    local_rank: int
    # None where the launcher does not say.
    local_size: int | None
    world_size: int | None


def detect_rank(environment: Mapping[str, str]) -> Rank | None:
    ranks = enclosing_ranks(environment)
    inner = next(ranks, None)
    if inner and inner.launcher.local_rank == "LOCAL_RANK" and _RUN_ID not in environment:
        # Job scripts often copy their launcher's numbers into torch's variables. That launcher
        # is then still the one to go by, since only its variables tell two launches apart.
        outer = next((rank for rank in ranks if rank.launcher.local_rank != "LOCAL_RANK"), None)
        if outer and _is_copy(inner, outer):
            return outer._replace(launcher=outer.launcher._replace(default_mask="job"))
    return inner


def _is_copy(inner: Rank, outer: Rank) -> bool:
    return (
        inner.local_rank == outer.local_rank
        and inner.local_size in (None, outer.local_size)
        and (outer.local_size or 0) > 1
    )


def enclosing_ranks(environment: Mapping[str, str]) -> Iterator[Rank]:
    """One for each launcher that has left its variables, the innermost first."""
    for launcher in LAUNCHERS:
        local_rank = _number(environment, launcher.local_rank)
        if local_rank is None or (launcher.requires and launcher.requires not in environment):
            continue
        if launcher.name == "srun" and not _is_task_step(environment):
            continue
        rank = _number(environment, launcher.rank)
        world_size = _number(environment, launcher.world_size)
        local_size = _local_size(launcher, environment) or (1 if world_size == 1 else None)
        yield Rank(
            launcher, local_rank if rank is None else rank, local_rank, local_size, world_size
        )


def _number(environment: Mapping[str, str], variable: str) -> int | None:
    text = environment.get(variable, "").strip() if variable else ""
    if re.fullmatch(r"[0-9]{1,12}", text):
        return int(text)
    # Trainers write LOCAL_RANK=-1 for "not distributed".
    if text and not re.fullmatch(r"-[0-9]+", text):
        raise UsageError(f"{variable} is {text!r}, not a number", "correct or unset it")
    return None


def _is_task_step(environment: Mapping[str, str]) -> bool:
    step = _number(environment, "SLURM_STEP_ID")
    return step is not None and step < _FIRST_SPECIAL_STEP and not _in_pty_shell(environment)


def _in_pty_shell(environment: Mapping[str, str]) -> bool:
    """Whether this process was started from the shell of `srun -n 8 --pty bash`.

    Only the first task gets the terminal. The other shells end at once, so their ranks never come.
    """
    if "SLURM_PTY_PORT" not in environment or _number(environment, "SLURM_PROCID"):
        return False
    task = _number(environment, "SLURM_TASK_PID")
    if task is None or all(each.pid != task for each in proc.lineage(os.getpid())):
        return True
    # Every task runs the command that srun was given, and the task prolog before it.
    if task == os.getpid() or (proc.program_name(task) or "").startswith("slurmstepd"):
        return False
    # A step that was started from that shell inherits SLURM_PTY_PORT, but not the terminal.
    stdin = proc.link(task, "fd/0")
    return not stdin or stdin.startswith("/dev/pts/")


def _local_size(launcher: Launcher, environment: Mapping[str, str]) -> int | None:
    if launcher.name == "Flux" and environment.get("FLUX_JOB_NNODES") == "1":
        return _number(environment, launcher.world_size)
    if launcher.name != "srun":
        return _number(environment, launcher.local_size)
    node = _number(environment, "SLURM_NODEID") or 0
    # "2(x3),1" means 2, 2, 2, 1.
    counts = environment.get(launcher.local_size, "")
    for tasks, nodes in re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", counts):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


# The calling process as a claimant: alone, or one rank of a launch.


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
        with contextlib.suppress(OSError), open(proc.open_pidfd(first), "rb") as end:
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
    for ancestor in proc.lineage(process.pid):
        inherited = proc.environment(ancestor.pid)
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
        parts.append(proc.own_space())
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
    for pid in proc.children(process.pid) if process else ():
        local_rank = proc.environment(pid).get(launcher.local_rank, "")
        if local_rank.isascii() and local_rank.isdigit():
            yield int(local_rank), pid
