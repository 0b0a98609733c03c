"""The one rule for which processes belong to a job.

A process belongs to a claim if it holds the claim, carries the claim's tag, has the claim in its
environment, or descends from such a process. It then belongs to the claims around that one too.
What a shell started before it claimed is not that claim's. Two kinds of process belong to no job:
gpuselect's own helpers, and a tmux server.
"""

import contextlib
import itertools
import os
import re
import resource
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.records import ClaimRecord, Process, Reservation, Shell
from gpuselect._claims.fence import claims_named_in
from gpuselect._devices.gpu import Gpu, with_readings
from gpuselect._scheduling.load import Owner

# Every release knows the others' helpers by these names, so they never change.
SUPERVISOR_NAME, DISPATCHER_NAME = "gpuselect-watch", "gpuselect-jobs"
MPS_SUPERVISOR_NAME = "gpuselect-mps"
TMUX_SERVER = "tmux: server"

# A tag is 2**62, plus 30 bits of the outermost claim's ID, plus the 32 bits of the claim's own.
_TAGGED, _ID_BITS, _OUTERMOST = 2**62, 32, 2**30 - 1


def tag_process(pid: int, claim: ClaimRecord | None) -> Callable[[], None]:
    """Tag a process and its future children, or with None untag it. Returns the undoing."""

    def replace(change: Callable[[int, int], int]) -> int | None:
        # Under a lower hard limit there is no tag, and the environment and ancestry have to do.
        with contextlib.suppress(OSError, ValueError):
            soft, hard = resource.prlimit(pid, proc.TAG_LIMIT)
            resource.prlimit(pid, proc.TAG_LIMIT, (change(soft, hard), hard))
            return soft
        return None

    def tag(inherited: int, unlimited: int) -> int:
        if claim is None:
            return unlimited
        # The outermost claim stays in the tag, so that it finds what an inner one leaves behind.
        around = [each for each in claim.outer if _has_tag(inherited, each)]
        outermost = int(around[-1], 16) & _OUTERMOST if around else 0
        return _TAGGED | outermost << _ID_BITS | int(claim.id, 16)

    def undo() -> None:
        if claim and before is not None:
            earlier = before
            replace(lambda present, _: earlier if _has_tag(present, claim.id) else present)

    before = replace(tag)
    return undo


def untag_process(pid: int, claim_id: str) -> None:
    """Take a claim out of a process's tag. The outermost claim around it stays."""
    with contextlib.suppress(OSError, ValueError):
        tag, hard = resource.prlimit(pid, proc.TAG_LIMIT)
        if _has_tag(tag, claim_id):
            outermost = tag >> _ID_BITS << _ID_BITS
            is_inner = tag - outermost == int(claim_id, 16) and outermost != _TAGGED
            resource.prlimit(pid, proc.TAG_LIMIT, (outermost if is_inner else hard, hard))


def is_tagged(pid: int, claim_id: str) -> bool:
    return _has_tag(proc.tag(pid), claim_id)


def _is_id(text: str) -> bool:
    return len(text) == 8 and not text.strip("0123456789abcdef")


def _has_tag(tag: int, claim_id: str) -> bool:
    if tag // _TAGGED != 1 or not _is_id(claim_id):
        return False
    outermost, own = divmod(tag - _TAGGED, 1 << _ID_BITS)
    return own == int(claim_id, 16) or 0 < outermost == int(claim_id, 16) & _OUTERMOST


class _Descent(NamedTuple):
    """What a process has from its ancestors, and passes on to its children."""

    claims: frozenset[str] = frozenset()
    # The claims whose tags and variables came from a tmux server, and so mean nothing.
    from_tmux: frozenset[str] = frozenset()
    is_tmux_server: bool = False
    # When the nearest helper of gpuselect above it started.
    helper_start: int = 0


class Membership:
    """Applies the rule for these claims. It remembers its answers, so make one for each look."""

    def __init__(
        self, claims: Iterable[ClaimRecord], known: Mapping[str, Sequence[Process]] = {}
    ) -> None:
        """`known` has each claim's processes of an earlier look, which may be orphans by now."""
        self._claims = list(claims)
        self._found_before: dict[Process, set[str]] = {}
        for claim_id, processes in known.items():
            for process in processes:
                self._found_before.setdefault(process, set()).add(claim_id)
        # No process of a job is older than the one that made its claim.
        self._oldest = min(map(_holder_start, self._claims), default=float("inf"))
        self._known: dict[int, _Descent] = {}
        # Each claim by its process, its ID and the parts of its tag, so that none is searched for.
        self._by_sign: dict[object, list[ClaimRecord]] = {}
        for claim in self._claims:
            number = int(claim.id, 16) if _is_id(claim.id) else None
            outermost = number and ("outermost", number & _OUTERMOST)
            for sign in {claim.process, claim.id, number, outermost} - {None}:
                self._by_sign.setdefault(sign, []).append(claim)
        self._of_shells = {
            claim.holder.process.pid: (claim.id, claim.began.uptime)
            for claim in self._claims
            if isinstance(claim.holder, Shell) and claim.began
        }

    def claims_of(self, pid: int) -> frozenset[str]:
        """The IDs of the claims that this process belongs to."""
        unknown = []
        while pid not in self._known:
            found = proc.stat(pid)
            self._known[pid] = _Descent()
            if found and found.start >= self._oldest:
                unknown.append((pid, found))
                pid = found.parent
        descent = self._known[pid]
        for each, found in reversed(unknown):
            descent = self._known[each] = self._descend(each, found, descent)
        return descent.claims

    def _descend(self, pid: int, found: proc.Stat, above: _Descent) -> _Descent:
        if found.name in (SUPERVISOR_NAME, DISPATCHER_NAME, MPS_SUPERVISOR_NAME):
            return _Descent(helper_start=found.start)
        environment = proc.environment(pid)
        if above.is_tmux_server and environment.get("TMUX_PANE") == "%0":
            # The server's first pane is that of the job which started it. Later ones are not.
            above = above._replace(claims=above.from_tmux, from_tmux=frozenset())
        claim_id, began = self._of_shells.get(found.parent, ("", 0.0))
        if proc.started_before(found.start, began):
            above = above._replace(claims=above.claims - {claim_id})
        process = Process(pid, found.start, proc.own_space())
        own = [
            claim
            for claim in self._held_or_named(process, claims_named_in(environment), above)
            if claim.id not in above.claims and _may_own(claim, pid, found.parent)
        ]
        claims = above.claims.union(*([claim.id, *claim.outer] for claim in own))
        claims = claims.union(self._found_before.get(process, ()))
        if found.name == TMUX_SERVER:
            return _Descent(frozenset(), claims | above.from_tmux, True, above.helper_start)
        return above._replace(claims=claims, is_tmux_server=False)

    def _held_or_named(
        self, process: Process, named: set[str], above: _Descent
    ) -> Iterable[ClaimRecord]:
        tag = proc.tag(process.pid)
        outermost, own = divmod(tag - _TAGGED, 1 << _ID_BITS)
        signs = (process, *named, own, ("outermost", outermost))
        for claim in (each for sign in signs for each in self._by_sign.get(sign, ())):
            if claim.process == process:
                yield claim
            elif (claim.id in named or _has_tag(tag, claim.id)) and claim.id not in above.from_tmux:
                # All attempts of a submitted job have one ID. An earlier one's processes are older
                # than this one's holder, and a later one's are below a younger supervisor.
                start = _holder_start(claim)
                if not start or above.helper_start <= start <= process.start:
                    yield claim


def _holder_start(claim: ClaimRecord) -> int:
    return claim.process.start if claim.process else 0


def _may_own(claim: ClaimRecord, pid: int, parent: int) -> bool:
    """Anyone can write a claim that names another user's process, so the owners must match."""
    uid, owner = os.geteuid() if claim.uid is None else claim.uid, proc.owner(pid)
    # sudo makes itself root's.
    return uid in (0, owner) or (owner == 0 and proc.owner(parent) == uid)


def processes_by_job(
    jobs: Sequence[ClaimRecord],
    claims: Iterable[ClaimRecord] = (),
    known: Mapping[str, Sequence[Process]] = {},
    among: Iterable[int] | None = None,
) -> dict[str, list[Process]]:
    """By ID, each job's running processes but the caller, parents before their children.

    The claims that the jobs have made inside their own are looked for among `claims`. `known` is
    an earlier result, and `among` has the only PIDs that need a look.
    """
    uids = {job.id: job.uid for job in jobs}
    inner = [claim for claim in claims if any(uids.get(o, -1) == claim.uid for o in claim.outer)]
    membership = Membership([*jobs, *inner], known)
    found: dict[str, list[Process]] = {job.id: [] for job in jobs}
    for pid in set(proc.all_pids() if among is None else among) - {os.getpid()}:
        if (ids := [each for each in membership.claims_of(pid) if each in found]) and (
            process := proc.find(pid)
        ):
            for each in ids:
                found[each].append(process)
    return {key: sorted(each, key=lambda p: (p.start, p.pid)) for key, each in found.items()}


def processes_of(
    job: ClaimRecord, claims: Iterable[ClaimRecord] = (), among: Iterable[int] | None = None
) -> list[Process]:
    return processes_by_job([job], claims, among=among)[job.id]


def kept_by_spared(jobs: Sequence[ClaimRecord]) -> frozenset[str]:
    """The IDs of the claims whose files the caller or a tmux server may have. Neither is ended."""
    pids = proc.all_pids() if jobs else ()
    servers = [pid for pid in pids if proc.program_name(pid) == TMUX_SERVER]
    named = (claims_named_in(proc.environment(pid)) for pid in servers)
    return Membership(jobs).claims_of(os.getpid()).union(*named)


def find_owners(
    gpus: Sequence[Gpu],
    claims: Sequence[ClaimRecord],
    described: bool,
    former: Sequence[ClaimRecord] = (),
) -> dict[int, Owner]:
    """Whose the driver's processes are, by PID. One that is not known to be running is left out."""
    if described:
        return {process.pid: Owner() for gpu in gpus for process in gpu.processes or ()}
    membership = Membership(claims)
    owners: dict[int, Owner] = {}
    for pids in ({each.pid for each in gpu.processes or ()} for gpu in gpus):
        # In a container, one PID that does not exist here shows that they are all the host's PIDs.
        if proc.in_host_namespace() or all(map(proc.stat, pids)):
            for process in filter(None, map(proc.find, pids - owners.keys())):
                pid = process.pid
                owners[pid] = Owner(process, membership.claims_of(pid), proc.owner(pid))
    for pid, group in (each for gpu in gpus for each in gpu._private_servers):
        if owner := owners.get(pid):
            served = (c for c in claims if c.mps_group == group and c.uid == owner.uid)
            ids = frozenset(each for claim in served for each in (claim.id, *claim.outer))
            owners[pid] = owner._replace(claims=ids, is_mps_server=True)
    earlier = Membership(former)
    for pid, owner in owners.items() if former else ():
        own = (c for c in former if c.id in earlier.claims_of(pid) or _ran_in_reservation(owner, c))
        owners[pid] = owner._replace(former=tuple(own))
    return owners


def _ran_in_reservation(owner: Owner, claim: ClaimRecord) -> bool:
    """Other users cannot read the environment that would show it, so this goes by the time."""
    if not isinstance(claim.holder, Reservation) or owner.claims or owner.uid != claim.uid:
        return False
    process, ended = owner.process, claim.holder.expires
    is_same_boot = process is not None and process.space.startswith(ended.boot)
    return bool(process and is_same_boot and proc.started_before(process.start, ended.uptime))


class KnownOwners:
    """`find_owners` for one claim that is sampled often. Each process is looked up only once."""

    def __init__(self, claim: ClaimRecord) -> None:
        self._claim = claim
        # By PID, whose each listed process is. None for one that is not running here.
        self.listed: dict[int, Owner | None] = {}

    def find(self, gpus: Sequence[Gpu]) -> dict[int, Owner]:
        known, self.listed = self.listed, {}
        owners: dict[int, Owner] = {}
        for gpu in gpus:
            listed = {each.pid: each for each in gpu.processes or ()}
            for pid in listed.keys() - known.keys():
                alone = with_readings(gpu, processes=(listed[pid],))
                known[pid] = find_owners([alone], [self._claim], described=False).get(pid)
            self.listed |= {pid: known[pid] for pid in listed}
            found = {pid: owner for pid in listed if (owner := known[pid]) is not None}
            # In a container, one PID that is not here shows that they all are the host's PIDs.
            if len(found) == len(listed) or proc.in_host_namespace():
                owners |= found
        return owners


# Recognising the processes that somebody types in: shells, notebooks and Python's prompt.

_KERNEL = re.compile(r"ipykernel(_launcher)?|ipython3?|marimo")


def has_prompt_in(claim: ClaimRecord, processes: Iterable[Process]) -> bool:
    """Whether a notebook or a prompt is among these processes, or above them in the claim."""
    membership = Membership([claim])
    above = (
        itertools.takewhile(
            lambda p: claim.id in membership.claims_of(p.pid), proc.lineage(each.pid)
        )
        for each in processes
    )
    return any(map(_has_prompt, {each.pid for each in itertools.chain(*above)}))


def is_interactive_shell(pid: int) -> bool:
    return proc.is_shell(pid) and proc.has_job_control(pid)


def _has_prompt(pid: int) -> bool:
    if proc.is_shell(pid):
        return is_interactive_shell(pid)
    words = [os.path.basename(each) for each in proc.read(pid, "cmdline").split("\0")[:-1]]
    options = list(itertools.takewhile(lambda word: word.startswith("-"), words[1:]))
    if any(map(_KERNEL.fullmatch, words)):
        return True
    is_at_terminal = proc.link(pid, "fd/0").startswith(("/dev/pts/", "/dev/tty"))
    has_no_script = len(options) + 1 == len(words) and is_at_terminal
    return "".join(words[:1]).startswith("python") and ("-i" in options or has_no_script)
