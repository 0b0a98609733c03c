"""From a claimant and its request to the waiter that would stand for them in the queue."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuselect._base import proc
from gpuselect._base.errors import NoSuchGpuError, UsageError
from gpuselect._base.messages import say_once
from gpuselect._base.records import (
    ClaimRecord,
    Command,
    Pool,
    Preferences,
    PythonCode,
    Requirements,
    Terms,
    Waiter,
)
from gpuselect._base.settings import Settings
from gpuselect._base.units import Percent, Size
from gpuselect._claims.claimant import Claimant, claims_of_ancestors, find_outer, repeated_claim
from gpuselect._claims.fence import without_stale_masks
from gpuselect._claims.site import Site, read_waiters, take_snapshot
from gpuselect._devices.backend import Machine, no_gpu_remedy
from gpuselect._devices.gpu import Gpu, capacity, summarize
from gpuselect._devices.watchdog import timeout_for_a_look
from gpuselect._scheduling import requirements
from gpuselect._scheduling.availability import least_room
from gpuselect._scheduling.load import outer_claim
from gpuselect._scheduling.plan import Follow, Plan, Start, Wait, make_plan
from gpuselect._scheduling.request import Request, selected
from gpuselect._scheduling.requirements import refuse_long_time
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_need, write_need
from gpuselect._store.privacy import has_own_gpus
from gpuselect._store.scan import Contents

if TYPE_CHECKING:
    from gpuselect._scheduling.rank_map import LocalRanks

_LONGEST_PROGRAM = 40
_HOW_TO_NAME = "give an index from `gpuselect status`, or the start of a UUID like GPU-3fa9"


class NoGpuVisibleError(NoSuchGpuError):
    """There is no GPU at all, which is the one failure that `optional=True` forgives."""


class Match(NamedTuple):
    """A request as it applies to this machine and this claimant."""

    waiter: Waiter
    machine: Machine
    outer: ClaimRecord | None
    # The GPUs that the claimant can see, and the environment that decides this.
    fence: list[Gpu]
    environment: Mapping[str, str]
    # Why each of the other GPUs can never meet the request.
    unfit: dict[Gpu, str]
    ranks: "LocalRanks | None"
    # Whether the claimant becomes a member of its outer claim, and so need not queue.
    joins_outer: bool
    time_limit: float | None
    # The words of `exclude` that name no GPU, or "".
    unknown_exclusions: str
    is_over_outer_budget: bool

    def mask_name(self) -> str:
        return self.machine.backend.narrowest_mask(self.machine, self.environment)

    def hidden_by_mask(self) -> list[Gpu]:
        """The GPUs that the claimant might have, if its mask showed them."""
        unseen = [gpu for gpu in self.unfit if not (gpu.fault or gpu in self.fence)]
        shown = self.machine.backend.visible_gpus(self.machine, self.environment) if unseen else ()
        inside = (gpu for gpu in unseen if not self.outer or gpu.uuid in self.outer.gpus)
        return [gpu for gpu in inside if gpu not in shown]


def match_request(
    request: Request,
    claimant: Claimant,
    settings: Settings,
    machine: Machine,
    folder: Folder | None,
    contents: Contents,
    failed_probes: Mapping[str, str] | None = None,
) -> Match:
    """The waiter comes last in the queue, and has the claimant's ID or else none yet."""
    environment = claimant.environment
    if folder:
        environment = without_stale_masks(environment, folder, contents)
    if paused := claimant.resumes:
        outer, fence = outer_claim(paused, contents.claims), list(machine.gpus)
        request = request._replace(gpu_count=len(paused.gpus), memory=_budget_of(paused, machine))
        others = (gpu.uuid for gpu in fence if gpu.uuid not in paused.gpus)
        hidden = dict.fromkeys(others, "the job was not paused on it")
    else:
        fence, hidden = read_fence(claimant, machine, environment)
        outer = find_outer(claimant, request.reservation, contents.claims, fence)
    ranks = _ranks(claimant, fence, outer)
    repeated = None
    if claimant.may_repeat and not ranks and (outer or any(each.rank for each in contents.claims)):
        repeated = repeated_claim(request, claimant, outer, fence, contents.claims)
        outer = repeated or outer
        # The repeated share already waited for an idle GPU, and now computes there itself.
        request = request._replace(idle=request.idle and not (repeated and request.memory))
    if claimant.ranks and not ranks:
        request = request._replace(gpu_count=claimant.ranks.layout.gpus_per_rank)
    ruled_out = {**(failed_probes or {}), **hidden}
    uses_mps = request.mps or claimant.mps_group
    most_clients = machine.backend.mps.most_clients(environment) if uses_mps else None
    is_reservation = claimant.duration is not None
    requires, unfit, is_over_outer_budget = requirements.find_eligible(
        request, machine.gpus, ruled_out, outer, ranks, settings, is_reservation, most_clients
    )
    requires = _for_sweep(requires, claimant, most_clients)
    can_pause = claimant.holder_type in (Command, PythonCode) and not (ranks and ranks.key)
    if can_pause and request.preemptible and not claimant.may_requeue:
        eligible = [gpu for gpu in machine.gpus if gpu.uuid in requires.gpus]
        can_pause = not machine.backend.pause_obstacle(eligible)
    terms = Terms(
        paused.priority if paused else request.priority,
        reserves=claimant.duration,
        preemptible=paused.preemptible if paused else request.preemptible,
        resumes=paused is not None,
        is_never_paused=request.preemptible and not can_pause,
        is_submitted=claimant.is_submitted,
        may_requeue=claimant.may_requeue,
    )
    time_limit = None
    if not (claimant.duration or paused):
        time_limit = requirements.time_limit(request, settings, terms.is_limited)
    waiter = Waiter(
        claimant.id or "",
        os.geteuid(),
        contents.next_ticket(),
        claimant.process,
        requires,
        _preferences(request, claimant, machine, requires),
        terms._replace(
            time=time_limit, enforced_time=time_limit if claimant.holder_type is Command else None
        ),
        outer=(outer.id, *outer.outer) if outer else (),
        label=paused.label if paused else request.label,
        gang=ranks.gang_key(os.geteuid(), fence, outer) if ranks else None,
        seat=ranks.position if ranks and ranks.key else None,
        sweep=claimant.sweep,
        program=paused.program if paused else _program_of(claimant),
    )
    joins_outer = bool(repeated) or (not ranks and _joins(claimant, requires.gpu_count, outer))
    if unknown := _naming_no_gpu(request.prefer, machine):
        say_once(
            f"prefer names {unknown}, which is no GPU here, so that has no effect; {_HOW_TO_NAME}"
        )
    return Match(
        waiter,
        machine,
        outer,
        fence,
        environment,
        unfit,
        ranks,
        joins_outer,
        time_limit,
        _naming_no_gpu(request.exclude, machine),
        is_over_outer_budget,
    )


def _for_sweep(
    requires: Requirements, claimant: Claimant, most_clients: int | None
) -> Requirements:
    """A sweep keeps off the GPUs that it has set aside, and those whose MPS server is full."""
    others = tuple(uuid for uuid in requires.gpus if uuid not in claimant.set_aside)
    return requires._replace(
        gpus=others if len(others) >= requires.gpu_count else requires.gpus,
        server=(claimant.mps_group, most_clients) if claimant.mps_group and most_clients else None,
    )


def _preferences(
    request: Request, claimant: Claimant, machine: Machine, requires: Requirements
) -> Preferences:
    first = [gpu.uuid for gpu in selected(request.prefer, machine.gpus)]
    if last := claimant.last_choice:
        first = [uuid for uuid in dict.fromkeys([*first, *requires.gpus]) if uuid not in last]
    return Preferences(request.policy, tuple(first))


def refuse_if_hopeless(match: Match, settings: Settings) -> None:
    """Raise if no amount of waiting would help."""
    machine, waiter = match.machine, match.waiter
    have, count = len(waiter.requires.gpus), waiter.requires.gpu_count
    refuse_unknown_exclusions(match)
    if have >= count:
        if waiter.terms.reserves is not None:
            requirements.refuse_long_reservation(waiter.terms.reserves, settings)
        requirements.refuse_long_time(match.time_limit, waiter.terms, settings)
        if waiter.terms.is_limited and not (match.outer or waiter.terms.resumes):
            requirements.refuse_too_many(waiter.requires, machine.gpus, settings)
        return
    if not machine.gpus:
        raise NoGpuVisibleError(*machine.backend.why_no_gpu())
    if not match.fence:
        name = match.mask_name()
        mask = match.environment.get(name)
        cause = f"{name}={mask!r}" if mask is not None else "what CUDA saw when it started"
        remedy = no_gpu_remedy(mask, match.environment) or f"unset {name}, or name a GPU in it"
        raise NoGpuVisibleError(f"no GPU is visible with {cause}", remedy)
    reasons = f" ({summarize(match.unfit.items())})" if match.unfit else ""
    which = f"{count} GPUs are needed, but only {have}" if have else "no GPU"
    raise NoSuchGpuError(
        f"{which} here can ever meet the request{reasons}", "ask for less, or see `gpuselect pick`"
    )


def refuse_unknown_exclusions(match: Match) -> None:
    """A typing error would otherwise put the job on the very GPU that it was to avoid."""
    if unknown := match.unknown_exclusions:
        raise NoSuchGpuError(f"exclude names {unknown}, which is no GPU here", _HOW_TO_NAME)


def refuse_if_late(match: Match, claimant: Claimant) -> None:
    """CUDA reads the mask only as it starts, and libraries take whatever GPUs it shows them."""
    if claimant.thread or not must_hide_gpus(claimant, match.fence, match.outer):
        return
    has_started = claimant.runtime_gpus and claimant.runtime_gpus(match.machine) is not None
    if has_started and len(match.fence) > match.waiter.requires.gpu_count:
        raise UsageError(
            "CUDA has already started in this process, so a claim can no longer hide the other "
            "GPUs from it",
            "claim before the first use of CUDA, or start the script with `gpuselect run`, or "
            "give allow_late=True and use only gpu.torch_device",
        )


def must_hide_gpus(claimant: Claimant, fence: Sequence[Gpu], outer: ClaimRecord | None) -> bool:
    """Whether it sees GPUs that may be other people's, and has not promised to avoid them."""
    # MPI may have started CUDA before a rank could claim.
    if claimant.allow_late or claimant.is_rank or has_own_gpus(claimant.environment):
        return False
    if outer is None:
        return True
    return outer.process != claimant.process and any(gpu.uuid not in outer.gpus for gpu in fence)


def why_hopeless(match: Match, refusal: NoSuchGpuError) -> str:
    """The cause of a refusal, worded for a request that goes on waiting."""
    requires = match.waiter.requires
    if match.unfit and len(requires.gpus) < requires.gpu_count:
        return summarize(match.unfit.items())
    return refusal.cause


def read_fence(
    claimant: Claimant, machine: Machine, environment: Mapping[str, str]
) -> tuple[list[Gpu], dict[str, str]]:
    """The GPUs that the claimant can see, and by UUID why it cannot see the others."""
    started_with = claimant.runtime_gpus(machine) if claimant.runtime_gpus else None
    if started_with is not None and len(started_with) == len(machine.gpus):
        return started_with, {}
    in_mask = machine.backend.visible_gpus(machine, environment)
    fence = in_mask if started_with is None else started_with
    hidden = f"hidden by {machine.backend.narrowest_mask(machine, environment)}"
    too_late = "CUDA had started in this process without it"
    return fence, {
        gpu.uuid: too_late if gpu in in_mask else hidden for gpu in machine.gpus if gpu not in fence
    }


def _naming_no_gpu(words: Sequence[str], machine: Machine) -> str:
    unknown = [word for word in words if machine.gpus and not selected([word], machine.gpus)]
    return ",".join(unknown[:8])


def _program_of(claimant: Claimant) -> str | None:
    if claimant.duration:
        return None
    name = claimant.program or proc.program_name(claimant.process.pid)
    return name and os.path.basename(name)[:_LONGEST_PROGRAM]


def _was_made_by_this_rank(outer: ClaimRecord | None, claimant: Claimant) -> bool:
    return outer is not None and outer.rank is not None and outer.rank.is_same(claimant.rank)


def _budget_of(paused: ClaimRecord, machine: Machine) -> Size | None:
    """What a paused claim asks for. Budgets differ only if they are a percentage of unlike GPUs."""
    if len(set(paused.budgets or ())) <= 1:
        return paused.largest_budget()
    sizes = (
        (paused.budget(gpu.uuid), capacity(gpu)) for gpu in machine.gpus if gpu.uuid in paused.gpus
    )
    return Percent(
        max((100 * part / whole for part, whole in sizes if part and whole), default=100)
    )


def _ranks(claimant: Claimant, fence: list[Gpu], outer: ClaimRecord | None) -> "LocalRanks | None":
    """Those that the claimant claims together with. None if it claims alone."""
    ranks = claimant.ranks
    if ranks is None or ranks.key is None:
        return ranks
    if _was_made_by_this_rank(outer, claimant):
        return None
    layout = ranks.layout
    if ranks.may_be_fenced_apart and len(fence) == layout.gpus_per_rank and layout.map is None:
        # The launcher shows this rank just as many GPUs as it needs, so they are probably its own.
        # If other ranks turn out to see the same ones, they join its gang and share them.
        return ranks._replace(size=min(ranks.size, layout.ranks_per_gpu or 1), read_bindings=None)
    return ranks


def _joins(claimant: Claimant, gpu_count: int, outer: ClaimRecord | None) -> bool:
    if outer is None or not claimant.may_join:
        return False
    repeats_outer = gpu_count == len(outer.gpus) and not _was_made_by_this_rank(outer, claimant)
    return isinstance(outer.holder, Pool) or repeats_outer


def completed(match: Match, claimant: Claimant, contents: Contents) -> Waiter:
    """The waiter, with the details that are slow to read and that only the plan needs."""
    waiter, ranks = match.waiter, match.ranks
    if ranks and ranks.read_bindings:
        rank_cpus = tuple(filter(None, ranks.read_bindings()))
        waiter = waiter._replace(prefers=waiter.prefers._replace(rank_cpus=rank_cpus))
    above = claims_of_ancestors(claimant, contents.claims) if contents.queue else []
    return waiter._replace(ancestor_claims=tuple(c.id for c in above if c.id not in waiter.outer))


class Preview(NamedTuple):
    """What would happen to a request if it were made now."""

    match: Match
    plan: Plan
    waiter: Waiter

    @property
    def verdict(self) -> Start | Wait:
        verdict = self.plan.verdicts[self.waiter.id]
        assert not isinstance(verdict, Follow)
        return verdict


def preview(request: Request, claimant: Claimant, settings: Settings) -> Preview:
    """Plan a request without claiming or creating anything."""
    site = Site.of(settings, request.backend)
    machine = site.backend.read(timeout_for_a_look(request.timeout))
    with site.visit(machine) as (folder, contents):
        match = match_request(request, claimant, settings, machine, folder, contents)
        refuse_long_time(match.time_limit, match.waiter.terms, settings)
        # Without its gang key, a rank is planned as if it were the first of its launch.
        waiter = completed(match, claimant, contents)._replace(id="preview", gang=None)
        waiters = [*read_waiters(folder, contents), waiter]
        plan = make_plan(take_snapshot(machine, settings, folder, contents, waiters))
    return Preview(match, plan, waiter)


# Telling --memory auto how much memory a job has asked for from inside its claim.


def note_need(
    folder: Folder, match: Match, request: Request, claims: Sequence[ClaimRecord]
) -> None:
    """A measured budget is only a guess, so it has to grow to what the job itself asks for."""
    # Without a budget of its own, an inner request only inherits the outer claim's.
    memory = request.memory and match.waiter.requires.memory
    for outer in (each for each in claims if each.is_measured and each.id in match.waiter.outer):
        sizes = (capacity(gpu) or 0 for gpu in match.machine.gpus if gpu.uuid in outer.gpus)
        need = least_room(memory, request.min_free, max(sizes, default=0))
        if need > read_need(folder, outer):
            write_need(folder, outer, need)
