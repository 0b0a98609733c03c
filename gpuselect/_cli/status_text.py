"""The status as lines of text."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.text import Text

from gpuselect._base.clock import seconds_until
from gpuselect._base.messages import plural, printable
from gpuselect._base.proc import user_name
from gpuselect._base.records import ClaimRecord, Requirements
from gpuselect._base.units import format_ranges, format_size
from gpuselect._claims.harm import Stranger
from gpuselect._claims.wording import clock_time, describe_drain, lost_record_warning, pause_trouble
from gpuselect._cli import tables
from gpuselect._cli.overview import Holding, Overview, Queued
from gpuselect._cli.tables import Cell, Column, is_ascii, render, table
from gpuselect._devices.gpu import cuda_total, short_name
from gpuselect._scheduling.forecast import circle_of_waits
from gpuselect._scheduling.load import Load


class Section(NamedTuple):
    # The word for its rows in "and 5 more claims".
    noun: str
    title: Text | None
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    # Explanations below the table. They are the first thing to go when room is short.
    remarks: Sequence[Text] = ()


@dataclass
class StatusText:
    overview: Overview
    output: Console
    # When --watch first saw each idle claim idle.
    seen_idle_since: Mapping[str, float] = field(default_factory=dict)
    duration: Callable[[float | None], str] = tables.duration

    def lines(self, clock: str = "", height: int | None = None) -> list[str]:
        """With `height`, the tables are shortened so that all of them stay in view."""
        head = render(self.output, self._head(clock))
        room = None if height is None else max(0, height - len(head))
        sections = [section for section in self._sections() if section.rows]
        return [*head, *lay_out(self.output, sections, room)][:height]

    def _head(self, clock: str) -> Iterator[Text]:
        machine = self.overview.machine
        if machine.gpus:
            parts = ((clock and f"{clock}  ", "dim"), (printable(self._summary()), "bold"))
            yield Text.assemble(*parts, no_wrap=True, overflow="ellipsis")
        else:
            message = str(machine.backend.why_no_gpu())
            yield remark(message[0].upper() + message[1:] + ".", "")
        for path in self.overview.lost_records:
            yield remark(f"Warning: {lost_record_warning(path)}", "red")

    def _summary(self) -> str:
        overview = self.overview
        whose = "" if overview.uid is None else f"{user_name(overview.uid)} has "
        described = overview.machine.description
        return (
            f"{overview.count_gpus()}; {whose}"
            f"{plural(len(overview.holdings), 'claim')}, {overview.waiting_count()} waiting"
            + (f" (described machine {described.rpartition('/')[2]})" if described else "")
        )

    def _sections(self) -> Iterator[Section]:
        overview, ascii_only = self.overview, is_ascii(self.output)
        yield gpu_section(overview, ascii_only)
        yield ClaimsTable(overview, ascii_only, self.duration, self.seen_idle_since).section()
        yield strangers_section(overview)
        yield queue_section(overview, self.duration)


# Fitting the sections of the status into a terminal that is too low for all of them.


def title(name: str, explanation: str) -> Text:
    return Text.assemble((name, "bold"), (f" ({explanation})", "dim"))


def remark(text: str, style: str = "dim") -> Text:
    return Text(printable(text), style)


def lay_out(output: Console, sections: Sequence[Section], height: int | None) -> list[str]:
    """The sections' lines, at most `height` of them. The last section is the last to be cut."""
    if height is None or sum(len(section.rows) for section in sections) < height:
        lines = render(output, (part for section in sections for part in _whole(section)))
        if height is None or len(lines) <= height:
            return lines
    # A section needs its heading, a row, and the line that says how many more there are.
    while len(sections) > 1 and sum(1 + min(2, len(each.rows)) for each in sections) > height:
        sections = sections[1:]
    sizes, room = [len(section.rows) for section in sections], height - len(sections)
    # The first section, the GPUs, stays whole unless that would take over half the room.
    whole = [size for size in sizes[:1] if size <= min(room / 2, room - 2 * len(sizes[1:]))]
    shares = whole + _share_out(sizes[len(whole) :], room - sum(whole))
    parts = (_cut(section, share) for section, share in zip(sections, shares, strict=True))
    return render(output, (part for each in parts for part in each))[:height]


def _whole(section: Section) -> list[RenderableType]:
    titles = [section.title] if section.title else []
    return [Text(), *titles, table(section.columns, section.rows), *section.remarks]


def _cut(section: Section, room: int) -> list[RenderableType]:
    """Without its title and remarks, and in at most `room` lines below its heading."""
    if len(section.rows) <= room:
        return [table(section.columns, section.rows)]
    shown = section.rows[: max(1, room - 1)]
    more = Text(f"and {len(section.rows) - len(shown)} more {section.noun}", "dim", no_wrap=True)
    return [table(section.columns, shown), more]


def _share_out(wanted: Sequence[int], room: int) -> list[int]:
    """Equal shares of the room, where what one does not need goes to the others."""
    shares = [0] * len(wanted)
    for done, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[at] = min(wanted[at], room // (len(wanted) - done))
        room -= shares[at]
    return shares


# The status table of GPUs, with their memory bars.

_BAR_WIDTH = 16
_GPU_COLUMNS = (
    Column("GPU", right=True),
    Column("Name", shrinks=True),
    Column("Memory, GiB"),
    *(Column(heading, right=True) for heading in ("Used", "Total", "Util")),
    Column("State"),
)
# Of the parts of a bar: in use, claimed, and free.
_STYLES = ("green", "cyan", "dim")


def gpu_section(overview: Overview, ascii_only: bool) -> Section:
    shades = "#=." if ascii_only else "█▒·"
    meanings = ("in use", "claimed, not in use", "free")
    key = zip(shades, _STYLES, meanings, strict=True)
    parts = [part for shade, style, text in key for part in ((shade, style), f" {text}   ")]
    remarks = [Text.assemble("     ", *parts, f"{tables.UNKNOWN} unknown")]
    faulty = (gpu for gpu in overview.machine.gpus if gpu.fault)
    remarks += (remark(f"GPU {short_name(gpu)}: {gpu.fault}", "red") for gpu in faulty)
    for record, drain in overview.drains():
        gpus = overview.gpu_list(record.gpus)
        remarks.append(remark(f"Drain {record.id}: GPU {gpus} {describe_drain(drain)}", "magenta"))
    rows = [_gpu_row(load, overview, shades) for load in overview.loads]
    return Section("GPUs", None, _GPU_COLUMNS, rows, remarks)


def _gpu_row(load: Load, overview: Overview, shades: str) -> list[Cell]:
    gpu = load.gpu
    whole = cuda_total(gpu)
    used = None if whole is None or gpu.memory_free is None else max(0, whole - gpu.memory_free)
    return [
        short_name(gpu),
        tables.clipped(tables.model(gpu)),
        _bar(load, used, whole, shades) if whole and used is not None else tables.UNKNOWN,
        tables.gibibytes(used),
        tables.gibibytes(gpu.memory_total),
        tables.percent(gpu.utilization),
        Text(*overview.state_of(load)),
    ]


def _bar(load: Load, used: int, whole: int, shades: str) -> Text:
    if load.is_held_whole():
        taken = whole
    else:
        taken = whole - max(0, load.room or 0) if load.rivals else used
    used_end = min(_BAR_WIDTH, round(_BAR_WIDTH * used / whole))
    taken_end = max(used_end, round(_BAR_WIDTH * taken / whole))
    widths = (used_end, taken_end - used_end, _BAR_WIDTH - taken_end)
    parts = zip(shades, widths, _STYLES, strict=True)
    return Text.assemble(*((shade * width, style) for shade, width, style in parts))


# The status tables of claims, and of the processes that compute without one.

_CLAIM_COLUMNS = (
    *tables.WHO_COLUMNS,
    Column("GPU"),
    *(Column(heading, right=True) for heading in ("Age", "Used", "Budget")),
    Column("Label", shrinks=True),
)
_STRANGER_COLUMNS = (
    Column("GPU", right=True),
    *tables.WHO_COLUMNS[1:],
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
        return Section("claims", heading, _CLAIM_COLUMNS, list(self._rows()), list(self._remarks()))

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
        claim_id, user, pid = tables.who(first.record, first.pid)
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
            self.overview.gpu_list(uuids),
            self._since(first.record.started),
            tables.gibibytes(max(used, default=None)),
            tables.budget(max(budgets, default=None)),
            tables.clipped(first.record.label or first.record.program, notes),
        ]

    def _sweep_notes(self, jobs: Sequence[Holding]) -> Iterator[tables.Note]:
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

    def _notes(self, holding: Holding) -> Iterator[tables.Note]:
        record = holding.record
        if record.pause and record.pause.step in ("pausing", "failed"):
            yield "pausing" if record.pause.step == "pausing" else "restore failed", "magenta"
            return
        if holding.is_paused:
            size = record.pause and record.pause.host_memory
            where = f", {tables.gibibytes(size)} in host memory" if size else ""
            yield f"paused{where}", "magenta"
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
            yield remark(f"{tables.first_of(ids)} is over the site's limit: {limit}", "red")
        for refusal, ids in refused.items():
            yield remark(f"{tables.first_of(ids)} cannot be paused: {refusal}", "yellow")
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
    rows = [_stranger_row(stranger) for stranger in overview.strangers]
    remarks = [_trespass(each, each.claim, overview) for each in overview.strangers if each.claim]
    heading = title("Without a claim on that GPU", "GiB")
    return Section("processes", heading, _STRANGER_COLUMNS, rows, remarks)


def _stranger_row(stranger: Stranger) -> list[Cell]:
    notes = [(f"of claim {stranger.claim.id}", "bold red")] if stranger.claim else []
    return [
        short_name(stranger.gpu),
        stranger.user() or tables.UNKNOWN,
        str(stranger.pid),
        tables.gibibytes(stranger.memory),
        tables.clipped(stranger.program or tables.UNKNOWN, notes),
    ]


def _trespass(stranger: Stranger, claim: ClaimRecord, overview: Overview) -> Text:
    label = f" ({claim.label})" if claim.label else ""
    if claim.seat is None:
        who = f"Claim {claim.id}{label}"
        remedy = f"leave {overview.machine.backend.mask_names[0]} as gpuselect set it"
    else:
        who = f"Rank {_rank_number(claim)}, claim {claim.id}{label},"
        remedy = "use only its own device"
    return remark(
        f"{who} holds GPU {overview.gpu_list(claim.gpus)}, but its process {stranger.pid} "
        f"computes on GPU {short_name(stranger.gpu)}; it should {remedy}.",
        "red",
    )


def _rank_number(record: ClaimRecord) -> int:
    """The number that the program and the wrapper's tables use, where it is known."""
    if record.rank is None:
        return 0
    return record.rank.local_rank if record.rank.world_rank is None else record.rank.world_rank


# The status table of waiting requests, and why each waits.

_QUEUE_COLUMNS = (
    Column("#", right=True),
    *tables.WHO_COLUMNS,
    Column("Waited", right=True),
    Column("Wants"),
    Column("Held back"),
    Column("Starts by"),
    Column("Label", shrinks=True),
)


def queue_section(overview: Overview, duration: Callable[[float | None], str]) -> Section:
    now = time.time()
    rows: list[list[Cell]] = [
        [
            str(queued.place),
            *_who(queued),
            duration(queued.record.requested and now - queued.record.requested),
            _wants(queued.record.requires),
            overview.gpu_list(queued.held_back) or "-",
            _short_time(queued.starts_by, now),
            tables.clipped(queued.record.label or queued.record.program, _notes(queued)),
        ]
        for queued in overview.queue
    ]
    heading = title("Queue", "what is held back is lent only to jobs that will leave it soon")
    columns = list(_QUEUE_COLUMNS)
    if not any(queued.starts_by for queued in overview.queue):
        # Without time limits no start is ever known, and the labels can use the room.
        del columns[-2]
        for row in rows:
            del row[-2]
    return Section("waiting", heading, columns, rows, list(_reasons(overview)))


def _who(queued: Queued) -> list[str]:
    """A sweep goes by its own ID, since cancelling its next job's would leave the others queued."""
    request_id, user, pid = tables.who(queued.record, queued.pid)
    sweep = queued.record.sweep
    return [sweep.id, user, "sweep"] if sweep else [request_id, user, pid]


def _short_time(moment: float | None, now: float) -> str:
    if moment is None:
        return tables.UNKNOWN
    # Within the coming days the weekday says enough.
    return clock_time(moment, "%a" if moment - now < 6 * 86400 else "%d %b")


def _wants(requires: Requirements) -> str:
    count, memory = requires.gpu_count, requires.memory
    return plural(count, "GPU") if memory is None else f"{count} x {format_size(memory)}"


def _notes(queued: Queued) -> Iterator[tables.Note]:
    waiter = queued.record
    if waiter.is_stopped:
        yield "stopped", "yellow"
    if waiter.sweep:
        yield f"{queued.job_count()} queued", "cyan"
    if waiter.outer:
        yield f"in {waiter.outer[0]}", "cyan"
    if waiter.terms.resumes:
        yield "to resume", "magenta"
    elif waiter.terms.preemptible:
        yield "preemptible", "cyan"
    if waiter.terms.priority:
        yield f"priority {waiter.terms.priority}", "cyan"
    if waiter.requires.min_free is not None:
        yield f"{format_size(waiter.requires.min_free)} free", "cyan"
    if waiter.requires.idle:
        yield "wants idle", "cyan"


def _reasons(overview: Overview) -> Iterator[Text]:
    """Requests that wait for the same reason share a line."""
    places: dict[tuple[str, str], list[int]] = {}
    for queued in overview.queue:
        inside = f" in {queued.record.outer[0]}" if queued.record.outer else ""
        places.setdefault((inside, queued.reason), []).append(queued.place)
    for (inside, reason), numbers in places.items():
        verb = "waits" if len(numbers) == 1 else "wait"
        yield remark(f"#{format_ranges(numbers)}{inside} {verb}: {reason}")
    if circle := circle_of_waits(overview.plan):
        yield remark(
            f"A circle of waits ({', '.join(waiter.id for waiter in circle)}): each holds GPUs "
            "that it or another of them waits for; cancel one, and have it claim all at once.",
            "red",
        )
