"""The status tables of claims, and of the processes that compute without one."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.text import Text

from gpuselect._claims.overview import Holding, Overview
from gpuselect._claims.pause_trouble import pause_trouble
from gpuselect._cli import cells
from gpuselect._cli.status.layout import Section, remark, title
from gpuselect._devices.gpu import short_name
from gpuselect._records import ClaimRecord
from gpuselect._store.clock import seconds_until
from gpuselect._tables import Cell, Column

_COLUMNS = (
    *cells.WHO_COLUMNS,
    Column("GPU"),
    *(Column(heading, right=True) for heading in ("Age", "Used", "Budget")),
    Column("Label", shrinks=True),
)
_STRANGER_COLUMNS = (
    Column("GPU", right=True),
    *cells.WHO_COLUMNS[1:],
    Column("Used", right=True),
    Column("Program", shrinks=True),
)


# The note for each of a claim's flags, and those for which a sweep's row counts its jobs.
_FLAGS = {
    "over_budget": ("over budget", "bold red"),
    "over_limit": ("over limit", "bold red"),
    "overdue": ("overdue", "bold red"),
    "idle": ("idle", "yellow"),
    "preemptible": ("preemptible", "cyan"),
    "mps": ("MPS", "cyan"),
}
_COUNTED_FLAGS = ("over_budget", "overdue", "idle")


@dataclass
class ClaimsTable:
    overview: Overview
    ascii_only: bool
    duration: Callable[[float | None], str]
    # For claims that nothing samples, when --watch first saw them idle.
    seen_idle_since: Mapping[str, float]

    def section(self) -> Section:
        heading = title("Claims", "GiB on each GPU")
        return Section("claims", heading, _COLUMNS, list(self._rows()), list(self._remarks()))

    def _rows(self) -> Iterator[list[Cell]]:
        holdings = _with_ranks_together(self.overview.holdings)
        order = {holding.record.id: place for place, holding in enumerate(holdings)}

        def path(holding: Holding) -> list[int]:
            """Sorting by this puts each claim below those that it lies inside."""
            chain = (*reversed(holding.record.outer), holding.record.id)
            return [order[each] for each in chain if each in order]

        sweeps: dict[tuple[int | None, str], list[Holding]] = {}
        for holding in holdings:
            if sweep := holding.record.sweep:
                sweeps.setdefault((holding.record.uid, sweep.id), []).append(holding)
        jobs_of = {jobs[0].record.id: jobs for jobs in sweeps.values()}
        in_sweeps = {job.record.id for jobs in sweeps.values() for job in jobs}

        for holding in sorted(holdings, key=path):
            record, depth = holding.record, len(path(holding)) - 1
            if record.id in jobs_of:
                yield self._row(jobs_of[record.id], depth)
            elif in_sweeps.isdisjoint((record.id, *record.outer)):
                yield self._row([holding], depth)

    def _row(self, jobs: Sequence[Holding], depth: int) -> list[Cell]:
        """The row of one claim, or of all the jobs of one sweep."""
        first, records = jobs[0], [job.record for job in jobs]
        claim_id, user, pid = cells.who(first.record, first.pid)
        notes = [*self._sweep_notes(jobs)] if first.record.sweep else []
        if len(jobs) == 1:
            notes += self._notes(first)
        elif first.record.sweep:
            claim_id, pid = first.record.sweep.id, "sweep"
        branch = " " * (depth - 1) + ("`-" if self.ascii_only else "└ ") if depth else ""
        uuids = dict.fromkeys(uuid for record in records for uuid in record.gpus)
        used = [size for job in jobs if (size := job.most_used()) is not None]
        budgets = [size for record in records if (size := record.largest_budget()) is not None]
        return [
            *(branch + claim_id, user, pid),
            cells.gpu_list(uuids, self.overview.plan.snapshot.gpus()),
            self._since(first.record.started),
            cells.gibibytes(max(used, default=None)),
            cells.budget(max(budgets, default=None)),
            cells.clipped(first.record.label or first.record.program, notes),
        ]

    def _sweep_notes(self, jobs: Sequence[Holding]) -> Iterator[cells.Note]:
        paused = sum(job.is_paused for job in jobs)
        counts = [f"{len(jobs) - paused} running", *[f"{paused} paused"] * bool(paused)]
        yield ", ".join([*counts, *self._queued_jobs(jobs)]), "cyan"
        if any(job.record.sweep_budget for job in jobs):
            yield "GPU kept for the sweep", "cyan"
        if len(jobs) > 1:
            each_jobs = [job.flags() | {"idle": job.idle} for job in jobs]
            for flag, (text, style) in _FLAGS.items():
                if count := sum(bool(flags[flag]) for flags in each_jobs):
                    yield f"{count} {text}" if flag in _COUNTED_FLAGS else text, style

    def _queued_jobs(self, jobs: Sequence[Holding]) -> list[str]:
        latest = max((job.record for job in jobs), key=lambda record: record.started or 0)
        sweep = latest.sweep
        for queued in self.overview.queue:
            if sweep and queued.record.sweep and queued.record.sweep.id == sweep.id:
                return [f"{queued.job_count()} queued"]
        # The sweep is not asking for a GPU now, so we know only what was left when a job started.
        return [f"up to {sweep.queued - 1} queued"] if sweep and sweep.queued > 1 else []

    def _notes(self, holding: Holding) -> Iterator[cells.Note]:
        record = holding.record
        if record.pause and record.pause.step in ("pausing", "failed"):
            yield "pausing" if record.pause.step == "pausing" else "restore failed", "magenta"
            return
        if holding.is_paused:
            size = record.pause and record.pause.host_memory
            yield f"paused, {cells.gibibytes(size)} in host memory" if size else "paused", "magenta"
            return
        if holding.is_on_lost_gpu:
            yield "GPU lost", "bold red"
        if record.uid is None:
            yield "record missing", "yellow"
        if record.is_gang:
            yield "kept for ranks", "cyan"
        elif record.rank:
            yield f"rank {_rank_number(record)}", "cyan"
        flags = holding.flags()
        yield from (_FLAGS[each] for each in ("over_budget", "over_limit") if flags[each])
        if flags["overdue"]:
            yield f"overdue {self.duration(holding.seconds_overdue)}", "bold red"
        elif record.ends_by:
            yield f"{self.duration(seconds_until(record.ends_by))} left", "cyan"
        if holding.idle:
            since = holding.idle_since() or self.seen_idle_since.get(record.id)
            is_known = since is not None and time.time() - since >= 1
            yield f"idle {self._since(since)}" if is_known else "idle", "yellow"
        yield from (_FLAGS[each] for each in ("preemptible", "mps") if flags[each])

    def _remarks(self) -> Iterator[Text]:
        refused: dict[str, list[str]] = {}
        over: dict[str, list[str]] = {}
        for holding in self.overview.holdings:
            record = holding.record
            if trouble := pause_trouble(record):
                yield remark(f"{record.id}: {trouble.cause}; run `{trouble.remedy}`", "red")
            if record.pause and record.pause.refusal:
                refused.setdefault(record.pause.refusal, []).append(record.id)
            for limit in holding.broken_limits:
                over.setdefault(limit, []).append(record.id)
        for limit, ids in over.items():
            yield remark(f"{cells.first_of(ids)} is over the site's limit: {limit}", "red")
        for refusal, ids in refused.items():
            yield remark(f"{cells.first_of(ids)} cannot be paused: {refusal}", "yellow")
        if any(holding.idle for holding in self.overview.holdings):
            yield remark("idle: it holds no GPU memory, or its GPUs are at 0%")

    def _since(self, moment: float | None) -> str:
        return self.duration(None if moment is None else time.time() - moment)


def _with_ranks_together(holdings: Sequence[Holding]) -> list[Holding]:
    """The same order, but each launch's ranks follow one another where its first one stood."""
    groups: dict[str, list[Holding]] = {}
    for holding in holdings:
        rank = holding.record.rank
        groups.setdefault(rank.launch if rank else holding.record.id, []).append(holding)
    return [
        holding
        for group in groups.values()
        for holding in sorted(group, key=lambda each: _rank_number(each.record))
    ]


def strangers_section(overview: Overview) -> Section:
    rows: list[list[Cell]] = []
    remarks = []
    for stranger in overview.strangers:
        gpu, claim = short_name(stranger.gpu), stranger.claim
        rows.append(
            [
                gpu,
                stranger.user() or cells.UNKNOWN,
                str(stranger.pid),
                cells.gibibytes(stranger.memory),
                cells.clipped(
                    stranger.program or cells.UNKNOWN,
                    [(f"of claim {claim.id}", "bold red")] if claim else [],
                ),
            ]
        )
        if claim:
            label = f" ({claim.label})" if claim.label else ""
            claimed = cells.gpu_list(claim.gpus, overview.plan.snapshot.gpus())
            who, remedy = (
                f"Claim {claim.id}",
                f"leave {overview.machine.backend.mask_names[0]} as gpuselect set it",
            )
            if claim.seat is not None:
                who, remedy = (
                    f"Rank {_rank_number(claim)}, claim {claim.id}",
                    "use only its own device",
                )
                label += ","
            text = (
                f"{who}{label} holds GPU {claimed}, but its process {stranger.pid} "
                f"computes on GPU {gpu}; it should {remedy}."
            )
            remarks.append(remark(text, "red"))
    heading = title("Without a claim on that GPU", "GiB")
    return Section("processes", heading, _STRANGER_COLUMNS, rows, remarks)


def _rank_number(record: ClaimRecord) -> int:
    """The number that the program and the wrapper's tables use, where it is known."""
    if record.rank is None:
        return 0
    return record.rank.local_rank if record.rank.world_rank is None else record.rank.world_rank
