"""Claims and waiters as plain values: what the store keeps, and what the plan reasons about."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from gpuselect._base.units import Size

Policy = str | Callable[[Any], Any]

# The only stored number that may be negative.
Priority = Annotated[int, "signed"]
# A command that has reached its time limit gets this many seconds between SIGTERM and SIGKILL.
KILL_DELAY = 30.0


class Process(NamedTuple):
    """Names one process for good: a later process with the same PID has another start time."""

    pid: int
    start: int
    # The boot and the PID namespace in which `pid` means something.
    space: str


class Moment(NamedTuple):
    """A point in time that does not move when someone sets the system clock."""

    boot: str
    uptime: float
    wall: float

    def plus(self, seconds: float) -> "Moment":
        return Moment(self.boot, self.uptime + seconds, self.wall + seconds)

    def seconds_until(self, later: "Moment") -> float:
        # Uptime starts again at a reboot, so only the calendar can span one.
        return later.uptime - self.uptime if later.boot == self.boot else later.wall - self.wall


class Seat(NamedTuple):
    """The GPUs that the rank map gives to one rank or worker."""

    gpus: tuple[str, ...]
    # With bind_cpu, the CPUs beside these GPUs are cut into `cpu_parts`, and it gets `cpu_part`.
    cpu_part: int = 0
    cpu_parts: int = 1


class RankId(NamedTuple):
    """One rank of one launch, on this node."""

    launch: str
    local_rank: int
    # Its number in the whole job.
    world_rank: int | None = None

    def is_same(self, other: "RankId | None") -> bool:
        return other is not None and (other.launch, other.local_rank) == self[:2]


class Sweep(NamedTuple):
    """The submission that a job belongs to, and how many of its jobs are still queued."""

    id: str
    queued: int


# Who holds a claim


class PythonCode(NamedTuple):
    """A `with` block, a decorated function or a call of `acquire`."""

    process: Process
    # None for the main thread.
    thread: int | None = None
    # Whether an asyncio task made the claim. Other tasks of its thread are then outside it.
    in_task: bool = False


class Command(NamedTuple):
    """A command that gpuselect started."""

    process: Process


class Shell(NamedTuple):
    """A shell that evaluated `gpuselect env`."""

    process: Process


class Pool(NamedTuple):
    """The owner of a pool of workers."""

    process: Process
    seats: tuple[Seat, ...] = ()


class Member(NamedTuple):
    """A worker or rank that uses its outer claim's GPUs, without competing for them."""

    process: Process
    thread: int | None = None


class Gang(NamedTuple):
    """All the ranks of one launch on this node. Each rank has an inner claim on its own seat."""

    name: str
    launcher: Process | None
    seats: tuple[Seat, ...]
    # Seats are kept until then for ranks that have not started yet.
    expires: Moment
    # The seats that have been taken, whether or not their ranks still run.
    seated: frozenset[int] = frozenset()


class Reservation(NamedTuple):
    """A user, until a stated time. It needs no process."""

    expires: Moment


class Drain(NamedTuple):
    """Root, who takes GPUs out of service. Earlier releases take it for a reservation from now."""

    expires: Moment
    starts: Moment
    reason: str | None = None
    # Whether it lasts until it is released. `expires` is then far away.
    is_open_ended: bool = False


class Unknown(NamedTuple):
    """A holder whose record is missing, or is in a later release's format."""

    process: Process | None = None
    expires: Moment | None = None


Holder = PythonCode | Command | Shell | Pool | Member | Gang | Reservation | Drain | Unknown


# Claims


class TimeLimit(NamedTuple):
    ends: Moment
    # Only commands are ended at their limit. Other holders are merely shown as overdue.
    is_enforced: bool


# "failed" means that the driver could not restore the job, which can then never go on.
Step = Literal["pausing", "paused", "resuming", "failed"]
# What ends a pause: `gpuselect resume`, the job's keeper, or a notebook's next cell.
ResumedBy = Literal["owner", "keeper", "cell"]


class PauseNote(NamedTuple):
    """What the processes that pause and resume a claim tell each other, and everyone else."""

    # Whether the claim may be paused now for someone else's request. It is worked out on reading.
    preemptible: bool = False
    # Why it cannot be paused, if that is known.
    refusal: str | None = None
    # The step that was begun last. None while the job runs.
    step: Step | None = None
    host_memory: int | None = None
    # The pauses that are over, and the start of the present one, by `ClaimRecord.clock`.
    pauses: tuple[tuple[float, float], ...] = ()
    paused_since: float | None = None
    # The process that pauses it for others, and whether a notebook forbids that for now.
    keeper: Process | None = None
    is_in_use: bool = False
    # The process that began `step`.
    worker: Process | None = None
    resumed_by: ResumedBy | None = None
    # The process whose GPU memory is moved, and how much it has on each GPU, by UUID.
    gpu_process: Process | None = None
    gpu_memory: tuple[tuple[str, int], ...] = ()
    # Processes of the job that were seen to use CUDA at the same time.
    seen_together: tuple[Process, ...] = ()

    def spans(self, now: float) -> tuple[tuple[float, float], ...]:
        """The start and end of each pause, the present one included."""
        since = self.paused_since
        return self.pauses if since is None else (*self.pauses, (since, max(since, now)))


class Activity(NamedTuple):
    """What the process that samples a claim's memory has seen. Times are Unix seconds."""

    seen_alive: float | None = None
    idle_since: float | None = None
    memory_peak: int | None = None
    # For how long it has been idle in all, pauses included.
    idle_seconds: float | None = None


# What gpuselect ends a job for.
Cause = Literal["cancel", "time", "budget", "trespass", "failed restore", "preempted"]


class Ending(NamedTuple):
    """Why a claim or a request is ended from outside its job. Whoever ends one leaves this mark."""

    # As `history` shows it, such as "time limit" or "cancelled by root: the fans are replaced".
    reason: str
    # What the job's supervisor is to tell it, if nobody has yet.
    untold: str | None = None
    # None if the claim is only released, and its job goes on.
    cause: Cause | None = None
    # The ID of the claim that was ended, if that is one around this claim or inside it.
    through: str | None = None


def split_reason(reason: str) -> tuple[str, str]:
    """A stored reason is how the job ended and, after a colon, what somebody gave as --reason."""
    how, _, given = reason.partition(": ")
    return how, given


class ClaimRecord(NamedTuple):
    id: str
    # The owner of the record's file, as the kernel reports it. None if the file is missing.
    uid: int | None
    holder: Holder
    gpus: tuple[str, ...]
    # One for each GPU. None for an exclusive claim.
    budgets: tuple[int, ...] | None = None
    # How much of each GPU the claim counts as: less than 1 for a share, or a rank that shares.
    fraction: float = 1.0
    # The IDs of the claims that this one lies inside, nearest first.
    outer: tuple[str, ...] = ()
    label: str | None = None
    requested: float | None = None
    started: float | None = None
    time_limit: TimeLimit | None = None
    # Whether the request asked to be preemptible. `pause` says whether that has worked out.
    preemptible: bool = False
    pause: PauseNote | None = None
    rank: RankId | None = None
    # For a rank of a gang, the number of its seat.
    seat: int | None = None
    sweep: Sweep | None = None
    # Whether it went ahead of an earlier waiter because its process already held GPUs.
    skipped_queue: bool = False
    # For each GPU, its `_alias`. Mostly there are none.
    aliases: tuple[str, ...] = ()
    # The request's, which applies again when a paused claim asks for its GPUs back.
    priority: Priority = 0
    # Whether --memory auto chose its size. Inner claims then note how much they ask for.
    is_measured: bool = False
    # An exclusive claim can let its own sweep's jobs join it. To them it is a share of this size.
    sweep_budget: int | None = None
    # `started`, on a clock that cannot be set as well. Older reservations lack it.
    began: Moment | None = None
    # From when to when it or a claim around it was paused, until the record was read.
    pauses: tuple[tuple[float, float], ...] = ()
    # Shown where there is no label. Arguments can hold secrets, so they are never stored.
    program: str | None = None
    # Under a private MPS server, the ID of the claim, launch, pool or sweep that it serves.
    mps_group: str | None = None
    # Names the workers that keep their claims until every one of them has been served.
    team: str | None = None
    # For a former claim, how much its process holds with nothing allocated, if that is known.
    context_size: int | None = None
    # Whether it is a submitted job's, whose outcome its supervisor has to record.
    is_submitted: bool = False
    # Whether it took a GPU that was held back for an earlier waiter.
    is_backfill: bool = False

    # The traits of its holder

    @property
    def is_reservation(self) -> bool:
        return isinstance(self.holder, Reservation)

    @property
    def is_gang(self) -> bool:
        return isinstance(self.holder, Gang)

    @property
    def is_command(self) -> bool:
        return isinstance(self.holder, Command)

    @property
    def is_shell(self) -> bool:
        return isinstance(self.holder, Shell)

    @property
    def is_member(self) -> bool:
        return isinstance(self.holder, Member)

    @property
    def is_python(self) -> bool:
        """Whether a Python program holds it, which may have several claims in one process."""
        return isinstance(self.holder, PythonCode | Pool)

    @property
    def is_for_later_work(self) -> bool:
        """Whether it is no job itself, but holds GPUs for whatever is started inside it."""
        return isinstance(self.holder, Shell | Reservation)

    @property
    def outlasts_reboots(self) -> bool:
        return isinstance(self.holder, Reservation | Drain)

    @property
    def process(self) -> Process | None:
        """The process that the claim lasts as long as."""
        holder = self.holder
        return None if isinstance(holder, Gang | Reservation | Drain) else holder.process

    @property
    def expires(self) -> Moment | None:
        """For a claim that needs no process, when it ends by itself."""
        holder = self.holder
        has_end = Gang | Reservation | Drain | Unknown
        return holder.expires if isinstance(holder, has_end) else None

    @property
    def ends_by(self) -> Moment | None:
        """When its reservation or its time limit runs out. Time spent paused does not count."""
        if isinstance(self.holder, Reservation):
            return self.holder.expires
        return self.time_limit.ends.plus(self.paused_seconds) if self.time_limit else None

    @property
    def gives_way(self) -> bool:
        """Whether it can be paused for others. A new claim is believed until it has been tried."""
        return self.pause.preemptible if self.pause else self.preemptible

    @property
    def paused_seconds(self) -> float:
        return sum(end - start for start, end in self.pauses)

    def clock(self, now: Moment) -> float:
        """The Unix time, as it would be if nobody had set the clock since the claim began."""
        anchor = self.began or (self.time_limit.ends if self.time_limit else now)
        return anchor.wall + anchor.seconds_until(now)

    def running_time(self, until: float) -> float:
        """The seconds for which it has held its GPUs, up to this time of its `clock`."""
        return max(0.0, until - (self.started or until) - self.paused_seconds)

    def budget(self, uuid: str) -> int | None:
        return None if self.budgets is None else self.budgets[self.gpus.index(uuid)]

    def largest_budget(self) -> int | None:
        return max(self.budgets) if self.budgets else None

    def as_share(self) -> "ClaimRecord":
        """The claim as the jobs of its own sweep see it."""
        if self.sweep_budget is None:
            return self
        return self._replace(budgets=(self.sweep_budget,) * len(self.gpus))

    def with_gpus(self, uuids: tuple[str, ...]) -> "ClaimRecord":
        """The same claim on some of its GPUs, or on them in another order."""
        budgets = self.budgets and tuple(self.budget(uuid) or 0 for uuid in uuids)
        return self._replace(gpus=uuids, budgets=budgets)


def holder_obstacle(claim: ClaimRecord) -> str | None:
    """Why a claim of this kind is never paused, if it is not."""
    if claim.seat is not None or isinstance(claim.holder, Gang):
        return "the ranks of a launch depend on each other"
    if claim.mps_group:
        return "it runs under MPS"
    if isinstance(claim.holder, Member):
        return f"its GPUs belong to claim {claim.outer[0]}"
    if not isinstance(claim.holder, Command | PythonCode):
        return "it is a shell, a pool or a reservation, and not a single job"
    return None


# Waiters


class Requirements(NamedTuple):
    """What a request needs of this machine, in a form that other processes can judge too."""

    gpu_count: int
    # The UUIDs of the GPUs that could ever meet it.
    gpus: tuple[str, ...]
    memory: Size | None = None
    min_free: Size | None = None
    # It passes over a GPU of which programs without a claim use more than this.
    threshold: Size | None = None
    idle: bool = False
    # For a sweep's job under MPS: its group, and how many clients one server takes.
    server: tuple[str, int] | None = None


class Preferences(NamedTuple):
    """How a request chooses when more GPUs are available than it needs."""

    policy: Policy = "memory"
    # The UUIDs to take first, in this order.
    prefer: tuple[str, ...] = ()
    # The CPUs that each of its ranks is bound to.
    rank_cpus: tuple[frozenset[int], ...] = ()


class Terms(NamedTuple):
    """What the rules of the queue need to know about a request."""

    priority: Priority = 0
    # The seconds after which gpuselect will end the job. None if nothing will.
    enforced_time: float | None = None
    # For a reservation, its length in seconds.
    reserves: float | None = None
    preemptible: bool = False
    # Whether it is a paused claim that wants its GPUs back.
    resumes: bool = False
    # Whether it asks to be preemptible, but is of a kind that is never paused, such as a shell.
    is_never_paused: bool = False
    # Its time limit in seconds, whether or not anything enforces it.
    time: float | None = None
    # Whether it is a submitted job, for which nobody sits and waits.
    is_submitted: bool = False
    # Whether it may be ended and queued again if it cannot be paused.
    may_requeue: bool = False

    @property
    def is_limited(self) -> bool:
        """Whether the site's limits apply. Only work that makes way for others is free of them."""
        return self.is_never_paused or not self.preemptible


class Waiter(NamedTuple):
    """A request in the queue. Its claim will have the same ID."""

    id: str
    uid: int
    # Tickets rise in the order of arrival.
    ticket: int
    process: Process | None
    requires: Requirements
    prefers: Preferences = Preferences()
    terms: Terms = Terms()
    outer: tuple[str, ...] = ()
    label: str | None = None
    requested: float | None = None
    # The ranks of one launch all wait under one gang key, and each names its own seat.
    gang: str | None = None
    seat: int | None = None
    sweep: Sweep | None = None
    # The IDs of claims that its parent processes hold, although it does not lie inside them.
    ancestor_claims: tuple[str, ...] = ()
    # A stopped or frozen waiter keeps its place, but holds nobody back.
    is_stopped: bool = False
    # The Unix time at which a GPU first stood idle for it while another user wanted that GPU.
    held_back_since: float | None = None
    program: str | None = None


class RecentUse(NamedTuple):
    """One user's ended claims, as far as they matter for taking turns."""

    # GPU-seconds as of the time `at`. They fade, so that last month's work no longer counts.
    gpu_seconds: float = 0.0
    at: float = 0.0
    # The IDs and start times of the latest claims.
    starts: tuple[tuple[str, float], ...] = ()

    def as_of(self, now: float) -> float:
        return self.gpu_seconds * float(0.5 ** (max(0.0, now - self.at) / _HALF_LIFE))

    def with_claim(self, claim: ClaimRecord, ended: float) -> "RecentUse":
        """Add a claim, unless it is counted already or is part of another."""
        is_inner = len(claim.outer) > (claim.seat is not None)
        if is_inner or isinstance(claim.holder, Gang) or claim.preemptible or not claim.started:
            return self
        # A job that is tried again keeps its ID, so the start time tells the attempts apart.
        if (claim.id, claim.started) in self.starts:
            return self
        used = claim.running_time(ended) * claim.fraction * len(claim.gpus)
        at = max(self.at, ended)
        starts = (*self.starts, (claim.id, claim.started))[-_STARTS_KEPT:]
        return RecentUse(self.as_of(at) + RecentUse(used, ended).as_of(at), at, starts)


_HALF_LIFE = 7 * 86400.0
_STARTS_KEPT = 16
