"""Noticing that a job takes what another claim holds: its GPU, or memory out of its budget."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from gpuselect._claims.job_processes import Membership, find_owners
from gpuselect._claims.other_gpus import OtherGpus, Use
from gpuselect._claims.peak import BUDGET_SLACK, Excess
from gpuselect._claims.prompts import has_prompt_in
from gpuselect._config import refreshed
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._processes import Process
from gpuselect._records import ClaimRecord, Gang, Reservation, Shell
from gpuselect._scheduling.load import BARE_CONTEXT, memory_used_by, with_reserved_use
from gpuselect._scheduling.snapshot import claims_inside, outer_claim
from gpuselect._settings import Settings
from gpuselect._store.folder import Folder
from gpuselect._store.scan import scan
from gpuselect._units import format_size

_SECONDS_BETWEEN_LOOKS = 0.15
# While a job stays over its budget and no memory changes hands, only a new claim can matter.
_SECONDS_BETWEEN_SCANS = 1.0
END_REASONS = {"trespass": "used another claim's GPU", "budget": "over budget"}


class Harm(NamedTuple):
    kind: Literal["trespass", "budget"]
    cause: str
    remedy: str
    # Those that do it. A rank that MPI has spawned is in no claim, so it has to be named.
    processes: Sequence[Process]

    def ending_message(self) -> str:
        return f"this job is being ended, because {self.cause}; {self.remedy}"


class Guard:
    """Follows one claim. `gpus` are readings of the whole machine from when that began.

    `end` is called at most once, to end the job. Work that somebody is typing into is only told.
    """

    def __init__(
        self,
        claim: ClaimRecord,
        gpus: Sequence[Gpu],
        backend: Backend,
        folder: Folder,
        settings: Settings,
        tell: Callable[[str], None],
        end: Callable[[Harm], None] | None,
    ) -> None:
        self.other_gpus = OtherGpus(claim, gpus, backend)
        self._claim = claim
        self._mask = backend.mask_names[0]
        self._folder = folder
        self._settings = settings
        self._tell = tell
        self._end = end
        # By UUID and PID, the memory that was taken while it harmed nobody.
        self._harmless = {
            (gpu.uuid, each.pid): each.memory or 0 for gpu in gpus for each in gpu.processes or ()
        }
        self._told: set[str] = set()
        self._has_ended = False
        self._next_look = self._next_scan = 0.0
        self._free_at_scan: int | None = None

    def look(self, excess: Excess | None) -> None:
        """Call it after each look at the claim's own GPUs."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self.other_gpus.look()
        with contextlib.suppress(OSError, ImportError):
            if not self._has_ended and (harm := self._trespass() or self._overspending(excess)):
                self._act_on(harm)

    def _act_on(self, harm: Harm) -> None:
        is_reserved = self._claim.is_reservation
        if self._end and not (is_reserved or has_prompt_in(self._claim, harm.processes)):
            self._has_ended = True
            self._end(harm)
        elif harm.kind not in self._told:
            self._told.add(harm.kind)
            self._tell(f"this job harms another, because {harm.cause}; {harm.remedy}")

    def _trespass(self) -> Harm | None:
        uses = self.other_gpus.uses.values()
        sizes = {(use.gpu.uuid, p.pid): size for use in uses for p, size in use.sizes.items()}
        self._harmless = {key: min(size, self._harmless.get(key, 0)) for key, size in sizes.items()}
        for use in uses:
            own = {key: size for key, size in sizes.items() if key[0] == use.gpu.uuid}
            if sum(size - self._harmless[key] for key, size in own.items()) > BARE_CONTEXT:
                harm = self._judge(use)
                self._harmless |= own
                if harm:
                    return harm
        return None

    def _judge(self, use: Use) -> Harm | None:
        """Whether this use, which has grown, is on a GPU that only other jobs have claimed."""
        from gpuselect._claims.wording import name_holders

        claim, contents = self._claim, scan(self._folder)
        here = [each for each in contents.claims if use.gpu.uuid in each.gpus]
        own = {claim.id, *claim.outer}
        own |= {c.id for c in here if c.is_reservation and c.uid == claim.uid}
        if not here or any(each.id in own for each in here):
            return None
        # A process may have, or have had, a claim there. An inner command answers for itself.
        excusing = {each.id for each in (*here, *contents.former) if use.gpu.uuid in each.gpus}
        excusing |= {
            each.id for each in contents.claims if claim.id in each.outer and each.is_command
        }
        membership = Membership([*contents.claims, *contents.former])
        sizes = {p: n for p, n in use.sizes.items() if not excusing & membership.claims_of(p.pid)}
        if sum(sizes.values()) <= BARE_CONTEXT:
            return None
        largest = max(sizes, key=sizes.__getitem__)
        holders = name_holders([each for each in here if not each.is_gang] or here)
        return Harm(
            "trespass",
            f"process {largest.pid} took {format_size(sum(sizes.values()))} on GPU "
            f"{short_name(use.gpu)}, which is claimed by {holders}",
            f"leave {self._mask} as gpuselect set it, and use only the claimed device",
            list(sizes),
        )

    def _overspending(self, excess: Excess | None) -> Harm | None:
        """Whether the GPU's free memory no longer covers what the other budgets still promise."""
        if excess is None:
            return None
        claim, gpu, now = self._claim, excess.gpu, time.monotonic()
        is_as_before = gpu.memory_free == self._free_at_scan and now < self._next_scan
        if gpu.memory_free is None or is_as_before:
            return None
        self._free_at_scan, self._next_scan = gpu.memory_free, now + _SECONDS_BETWEEN_SCANS
        if refreshed(self._settings).limits.over_budget == "warn":
            return None
        claims = [each.as_share() for each in scan(self._folder).claims if gpu.uuid in each.gpus]
        if (total := excess_of_process(excess, claim, claims)) is None:
            return None
        owners, unused = find_owners([gpu], claims, described=False), {}
        for other in _neighbours(claim, claims):
            used = memory_used_by(other.id, gpu, with_reserved_use(other, owners))
            # Where the driver does not show a neighbour's use, it may have all its budget already.
            if used is not None and (left := (other.budget(gpu.uuid) or 0) - used) > 0:
                unused[other] = left
        if sum(unused.values()) <= gpu.memory_free:
            return None
        from gpuselect._claims.wording import name_holders

        return Harm(
            "budget",
            f"its use of {format_size(total.used)} on GPU {short_name(gpu)} is over its budget of "
            f"{format_size(total.budget)} and takes from that of {name_holders(list(unused))}",
            "ask for a larger budget, or use less",
            [each.process for each in owners.values() if each.process and claim.id in each.claims],
        )


def excess_of_process(
    excess: Excess, claim: ClaimRecord, claims: Iterable[ClaimRecord]
) -> Excess | None:
    """The driver counts memory by process, so the claims of one program's threads add up."""
    if not claim.is_python:
        return excess
    uuid = excess.gpu.uuid
    own = {c.id: c for c in (*claims, claim) if c.process == claim.process and uuid in c.gpus}
    budgets = [each.budget(uuid) for each in own.values() if own.keys().isdisjoint(each.outer)]
    total = sum(filter(None, budgets))
    is_within = None in budgets or excess.used <= total + BUDGET_SLACK
    return None if is_within else excess._replace(budget=total)


def _neighbours(claim: ClaimRecord, claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """Its rivals, and those of the claims around it that nobody ends for their budgets."""
    outer = outer_claim(claim, claims)
    beside = [
        each
        for each in claims_inside(outer, claims)
        if each.id != claim.id and not (each.process and each.process == claim.process)
    ]
    is_unguarded = outer and isinstance(outer.holder, Gang | Reservation | Shell)
    return beside + (_neighbours(outer, claims) if outer and is_unguarded else [])
