"""The processes that a claim leaves behind, and what they keep from other requests.

If a claim's holder ends without releasing it, the claim goes on for as long as it has leftovers.
A claim that was released or has expired is over. While its processes keep memory on its GPUs it is
a former claim, and those GPUs are given to no exclusive request.
"""

from collections.abc import Iterator, Sequence

from gpuselect import _processes
from gpuselect._claims.job_processes import Membership, find_owners, is_tagged, processes_of
from gpuselect._devices.gpu import Gpu
from gpuselect._processes import Process
from gpuselect._records import ClaimRecord, Unknown
from gpuselect._scheduling.load import is_beyond_context, memory_used_by
from gpuselect._store import names
from gpuselect._store.scan import Contents


def with_leftovers(contents: Contents, gpus: Sequence[Gpu] | None) -> Contents:
    """Sort the ended claims by what they have left behind. None means that no GPU was read."""
    claims, ended = list(contents.claims), list[ClaimRecord]()
    for claim in contents.ended:
        goes_on = may_go_on(claim, claims) and leftovers_of(claim, gpus or (), contents.claims)
        (claims if goes_on else ended).append(claim)
    contents = contents._replace(claims=tuple(claims), ended=tuple(ended))
    if gpus is None:
        return contents
    former = [claim for claim in ended if keeps_memory(claim, gpus)]
    litter = list(contents.litter)
    for claim in contents.former:
        if keeps_memory(claim, gpus) or not _can_be_judged(claim, gpus):
            former.append(claim)
        else:
            litter.append(claim.id + names.FORMER)
    return contents._replace(former=tuple(former), litter=tuple(litter))


def may_go_on(claim: ClaimRecord, others: Sequence[ClaimRecord]) -> bool:
    """Not if another claim has taken its place."""
    if claim.process is None or isinstance(claim.holder, Unknown):
        return False
    rivals = (
        other
        for other in others
        if other.id not in (claim.id, *claim.outer) and claim.id not in other.outer
        if not set(other.gpus).isdisjoint(claim.gpus)
    )
    # The ranks of a launch may share a GPU without budgets.
    return all(
        (claim.budgets and other.budgets) or (claim.seat is not None and claim.outer == other.outer)
        for other in rivals
    )


def leftovers_of(
    claim: ClaimRecord, gpus: Sequence[Gpu], claims: Sequence[ClaimRecord]
) -> list[Process]:
    """Those on its GPUs, and a shell's background jobs. An inner command is another job."""
    found = list(_on_its_gpus(claim, gpus))
    if claim.is_shell:
        found += _background_jobs(claim)
    inner = Membership(c for c in claims if claim.id in c.outer and c.is_command)
    return [process for process in found if not inner.claims_of(process.pid)]


def keeps_memory(claim: ClaimRecord, gpus: Sequence[Gpu]) -> bool:
    """Whether a process of this ended claim has more than a context on one of its GPUs."""
    own = [gpu for gpu in gpus if gpu.uuid in claim.gpus]
    large = {
        each.pid for gpu in own for each in gpu.processes or () if is_beyond_context(each, claim)
    }
    owners = find_owners(own, (), described=False, former=[claim]) if large else {}
    return any(owners[pid].former for pid in large & owners.keys())


def _can_be_judged(claim: ClaimRecord, gpus: Sequence[Gpu]) -> bool:
    """A container may not show the claim's GPUs, or the processes on them."""
    own = [gpu for gpu in gpus if gpu.uuid in claim.gpus]
    pids = (each.pid for gpu in own for each in gpu.processes or ())
    return bool(own) and (_processes.in_host_namespace() or all(map(_processes.stat, pids)))


def _on_its_gpus(claim: ClaimRecord, gpus: Sequence[Gpu]) -> Iterator[Process]:
    own = [gpu for gpu in gpus if gpu.uuid in claim.gpus]
    owners = find_owners(own, [claim], described=False)
    for each in (each for gpu in own for each in gpu.processes or () if is_beyond_context(each)):
        if (owner := owners.get(each.pid)) and owner.process and claim.id in owner.claims:
            yield owner.process
    if any(memory_used_by(claim.id, gpu, owners) is None for gpu in own):
        # The driver does not say whose memory is whose, as in some containers.
        yield from (each for each in processes_of(claim) if _processes.has_loaded_cuda(each.pid))


def _background_jobs(claim: ClaimRecord) -> list[Process]:
    """They count from their start, since a program takes seconds to reach the GPU."""
    tagged = [p for p in processes_of(claim) if p != claim.process and is_tagged(p.pid, claim.id)]
    daemons = {each.pid for each in tagged if _processes.is_daemon(each.pid)}
    return [each for each in tagged if _processes.session(each.pid) not in daemons]
