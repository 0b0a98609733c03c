"""Claiming collectively, through the caller's communicator. mpi4py is never imported here."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gpuselect._base import proc
from gpuselect._base.config import described_machine, load_settings
from gpuselect._base.errors import GpuBusyError, GpuSelectError, NoSuchGpuError, UsageError
from gpuselect._base.records import ClaimRecord, PythonCode
from gpuselect._base.settings import Settings
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.harm import OtherGpus
from gpuselect._claims.launchers import as_only_rank, binding, identify
from gpuselect._claims.matching import NoGpuVisibleError, read_fence
from gpuselect._claims.peak import PeakMeter
from gpuselect._claims.site import Site
from gpuselect._devices.backend import Machine, find_backend
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._pinning.process import from_this_thread, hold, let_go
from gpuselect._ranks.monitor import print_present_table
from gpuselect._ranks.rows import RankRow, rank_row, with_other_gpus
from gpuselect._scheduling.rank_map import Layout, LocalRanks
from gpuselect._scheduling.request import Request, parse_request
from gpuselect._store.claim_files import remove_files

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

_T = TypeVar("_T")


class _Introduction(NamedTuple):
    """What each rank tells the others before they claim."""

    # The rank's claims folder and the GPUs that it sees. Ranks of one site claim together.
    site: tuple[str, ...]
    binding: frozenset[int] | None
    # Random. That of a site's first rank names the launch in the claims folder.
    token: str


def hold_collectively(
    comm: "Comm", read_layout: Callable[[], Layout], options: Mapping[str, object], optional: bool
) -> PinnedClaim:
    collective = _Collective(comm, optional)
    members = together(comm, lambda: collective.prepare(read_layout, options))
    return collective.claim(members)


class _Collective:
    _settings: Settings
    _request: Request
    _layout: Layout
    _claimant: Claimant

    def __init__(self, comm: "Comm", optional: bool) -> None:
        self._comm = comm
        self._optional = optional
        self._held: PinnedClaim | None = None
        self._absence: NoGpuVisibleError | None = None

    def prepare(
        self, read_layout: Callable[[], Layout], options: Mapping[str, object]
    ) -> _Introduction:
        self._settings = load_settings()
        self._request = parse_request(None, options, self._settings)
        self._layout = read_layout()
        claimant = identify(PythonCode, proc.this_process(), os.environ, None)
        self._claimant = from_this_thread(claimant._replace(may_join=False))
        site = Site.of(self._settings, self._request.backend)
        machine = site.backend.read()
        fence, _ = read_fence(self._claimant, machine, os.environ)
        with site.open(create=True) as folder:
            status = os.fstat(folder.descriptor)
        node = f"{proc.boot_id()}/{status.st_dev}/{status.st_ino}"
        return _Introduction(
            (node, *sorted(gpu.uuid for gpu in fence)), binding(0), os.urandom(8).hex()
        )

    def claim(self, members: Sequence[_Introduction]) -> PinnedClaim:
        sites, own = [member.site for member in members], self._comm.rank
        group = [rank for rank, site in enumerate(sites) if site == sites[own]]
        ranks = LocalRanks(
            members[group[0]].token,
            len(group),
            group.index(own),
            self._layout,
            self._claimant.process,
            lambda: [members[rank].binding for rank in group],
        )
        alone = as_only_rank(self._claimant, self._layout)
        self._claimant = self._claimant._replace(ranks=ranks) if len(group) > 1 else alone
        try:
            self._claim_every_site(sites, leads=own == group[0])
            together(self._comm, lambda: self._take(self._request.timeout))
        except BaseException:
            self._give_back()
            raise
        if self._held is None:
            raise NoGpuVisibleError(str(self._absence))
        return self._held

    def _claim_every_site(self, sites: Sequence[tuple[str, ...]], leads: bool) -> None:
        """Have the first rank of each site claim for that site.

        Sites are sorted, and a job that must wait for one gives back all that come after it. So
        two jobs never wait for each other.
        """
        timeout, own = self._request.timeout, sites[self._comm.rank]
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            served = together(self._comm, lambda: not leads or self._take_if_free())
            busy = [site for site, done in zip(sites, served, strict=True) if not done]
            if not busy:
                return
            if own > min(busy):
                self._give_back()
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            waits = leads and own == min(busy)
            together(self._comm, functools.partial(self._take, left) if waits else bool)

    def _take_if_free(self) -> bool:
        try:
            return self._take(0)
        except GpuBusyError:
            return False

    def _take(self, timeout: float | None) -> bool:
        if self._held is None and self._absence is None:
            try:
                self._held = hold(
                    self._request._replace(timeout=timeout), self._claimant, self._settings
                )
            except NoGpuVisibleError as absence:
                if not self._optional:
                    raise
                self._absence = absence
        return True

    def _give_back(self) -> None:
        if self._held:
            grant = self._held.grant
            if grant.gang:
                # Otherwise the GPUs would be kept for ranks that will now never take them.
                remove_files(grant.files.folder, grant.gang.record)
            let_go(self._held)
            self._held = None


def together(comm: "Comm", step: Callable[[], _T]) -> list[_T]:
    """Every rank's result. If the step fails on one rank, this raises on all."""
    # MPI.COMM_NULL is false.
    if not hasattr(comm, "allgather") or not comm or comm.Is_inter():
        raise UsageError(f"{comm!r} is not an intracommunicator", "pass one such as MPI.COMM_WORLD")
    result, failure, report = None, None, None
    try:
        result = step()
    except BaseException as error:
        failure = error
        kind = type(error) if isinstance(error, GpuSelectError) else GpuSelectError
        # With optional=True, NoGpuVisibleError would make the other ranks fall back to the CPU.
        kind = NoSuchGpuError if kind is NoGpuVisibleError else kind
        cause = str(error) or type(error).__name__
        report = kind(f"rank {comm.rank} on {os.uname().nodename}: {cause}")
    outcomes: list[tuple[Any, GpuSelectError | None]] = comm.allgather((result, report))
    if failure is not None:
        raise failure
    if reports := [report for _, report in outcomes if report]:
        raise reports[0]
    return [result for result, _ in outcomes]


# The per-rank table, from inside an mpi4py program.


def memory_report(comm: "Comm") -> list[RankRow]:
    """Collective: print every rank's GPU memory on rank 0's stderr, and return the rows."""
    rows = together(comm, lambda: _own_row(comm.rank))
    for rank, row in enumerate(rows):
        row["local_rank"] = sum(earlier["host"] == row["host"] for earlier in rows[:rank])
    if comm.rank == 0:
        print_present_table(rows)
    return rows


def _own_row(rank: int) -> RankRow:
    held = registry.innermost()
    if held is None:
        return _inherited_row(rank)
    held.meter.sample()
    machine = held.grant.machine
    gpus = [machine.backend.read_again(gpu) for gpu in held.gpus]
    return _with_uses_elsewhere(rank_row(rank, 0, gpus, held.meter), held.grant.record, machine)


def _inherited_row(rank: int) -> RankRow:
    """For a rank that got its claim from the wrapper or `bind`. Its peak is unknown here."""
    backend = find_backend(None, described_machine())
    gpus = [backend.read_again(gpu) for gpu in registry.held_gpus()]
    this_process = ClaimRecord(
        "", None, PythonCode(proc.this_process()), tuple(gpu.uuid for gpu in gpus)
    )
    meter = PeakMeter(this_process, gpus, backend)
    meter.sample()
    row = _with_uses_elsewhere(rank_row(rank, 0, gpus, meter), this_process, backend.read())
    return row | {"memory_peak": None}


def _with_uses_elsewhere(row: RankRow, claim: ClaimRecord, machine: Machine) -> RankRow:
    others = OtherGpus(claim, machine.gpus if machine.backend.is_real else (), machine.backend)
    others.look()
    return with_other_gpus(row, others.uses.values())
