"""Claims and waiters as JSON. docs/design.md describes the format.

Every release in a shared folder must understand every other's budgets and queue. So what is new
is stored under new keys of format 1, which earlier releases pass over. Anyone can write to the
folder, so every value is checked as it is read.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gpuselect._records import (
    ClaimRecord,
    Command,
    Drain,
    Gang,
    Holder,
    Member,
    Moment,
    Pool,
    Preferences,
    Process,
    PythonCode,
    RankId,
    Requirements,
    Reservation,
    Seat,
    Shell,
    Sweep,
    Terms,
    TimeLimit,
    Unknown,
    Waiter,
)
from gpuselect._settings import POLICIES
from gpuselect._units import Percent, Size

FORMAT = 1
# What decoding raises for content that is damaged.
DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
_KINDS: dict[type[Holder], str] = {
    PythonCode: "python",
    Command: "run",
    Shell: "hook",
    Pool: "pool",
    Member: "member",
    Gang: "gang",
    Reservation: "reservation",
    Drain: "reservation",
    Unknown: "unknown",
}
_EARLIER_TERMS = Terms(knows_drains=False)
_T = TypeVar("_T")
_Fields = dict[str, Any]


def kind_name(claim: ClaimRecord) -> str:
    """The word for its holder in stored records, JSON output and metrics."""
    return _KINDS[type(claim.holder)]


def encode_claim(claim: ClaimRecord) -> bytes:
    """One line. In a gang's file, each later line is the number of a seat that was taken."""
    holder = claim.holder._asdict()
    limit = claim.time_limit
    return _line(
        kind=kind_name(claim),
        # Release 0.1 takes the aliases for further GPUs, and so keeps off them.
        gpus=claim.gpus + claim.aliases,
        budgets=claim.budgets and claim.budgets * (2 if claim.aliases else 1),
        has_aliases=bool(claim.aliases),
        fraction=claim.fraction if claim.fraction < 1 else None,
        process=_as_object(holder.get("process") or holder.get("launcher")),
        thread=holder.get("thread"),
        in_task=holder.get("in_task"),
        expires=_as_object(claim.expires),
        gang=holder.get("name"),
        seats=holder.get("seats"),
        outer=claim.outer,
        label=claim.label,
        requested=claim.requested,
        started=claim.started,
        time_limit=limit and {"ends": _as_object(limit.ends), "enforced": limit.is_enforced},
        preemptible=claim.preemptible,
        launch=claim.rank and claim.rank.launch,
        local_rank=claim.rank and claim.rank.local_rank,
        world_rank=claim.rank and claim.rank.world_rank,
        seat=claim.seat,
        sweep=_as_object(claim.sweep),
        skipped_queue=claim.skipped_queue,
        priority=claim.priority or None,
        measured=claim.is_measured,
        sweep_budget=claim.sweep_budget,
        began=_as_object(claim.began),
        program=claim.program,
        mps_group=claim.mps_group,
        team=claim.team,
        context_size=claim.context_size,
        submitted=claim.is_submitted,
        drain=_drain_fields(claim.holder) if isinstance(claim.holder, Drain) else None,
    )


def _drain_fields(drain: Drain) -> _Fields:
    starts = _as_object(drain.starts)
    return {"starts": starts, "reason": drain.reason, "open_ended": drain.is_open_ended}


def encode_waiter(waiter: Waiter) -> bytes:
    policy = waiter.prefers.policy
    return _line(
        kind="waiter",
        gpus=waiter.requires.gpus,
        process=_as_object(waiter.process),
        need=_as_object(waiter.requires),
        terms=_as_object(waiter.terms),
        policy=policy if isinstance(policy, str) else None,
        prefer=waiter.prefers.prefer,
        outer=waiter.outer,
        label=waiter.label,
        requested=waiter.requested,
        gang=waiter.gang,
        seat=waiter.seat,
        sweep=_as_object(waiter.sweep),
        ancestor_claims=waiter.ancestor_claims,
        program=waiter.program,
    )


def _line(**fields: object) -> bytes:
    given = {
        key: each for key, each in fields.items() if each not in (None, ()) and each is not False
    }
    return json.dumps({"format": FORMAT, **given}).encode() + b"\n"


def _as_object(value: Any) -> _Fields | None:
    if value is None:
        return None
    return {
        name: {"percent": float(each.value)} if isinstance(each, Percent) else each
        for name, each in value._asdict().items()
    }


# A waiter reads the same records at every look.
@functools.lru_cache(maxsize=256)
def decode_claim(content: bytes, claim_id: str, uid: int) -> ClaimRecord | None:
    """None if the content is damaged."""
    first, *seated = content.split(b"\n")
    try:
        fields = json.loads(first)
        process, expires = _part(fields, "process", _process), _part(fields, "expires", _moment)
        # These fields keep their meaning in every format. Alone, they make an exclusive claim.
        claim = ClaimRecord(
            claim_id,
            uid,
            Unknown(process, expires),
            tuple_of(fields.get("gpus", []), str),
            label=optional(fields.get("label"), str),
        )
        if fields["format"] != FORMAT:
            return claim
        claim = claim._replace(
            # The last piece is empty, or a line that is still being written.
            holder=_holder(fields, process, expires, seated[:-1]),
            budgets=tuple_of(fields["budgets"], int) if "budgets" in fields else None,
            fraction=typed(fields.get("fraction", 1.0), float),
            outer=tuple_of(fields.get("outer", []), str),
            requested=optional(fields.get("requested"), float),
            started=optional(fields.get("started"), float),
            time_limit=_part(fields, "time_limit", _time_limit),
            preemptible=bool(fields.get("preemptible")),
            rank=_rank(fields),
            seat=optional(fields.get("seat"), int),
            sweep=_part(fields, "sweep", _sweep),
            skipped_queue=bool(fields.get("skipped_queue")),
            priority=_priority(fields.get("priority", 0)),
            is_measured=bool(fields.get("measured")),
            sweep_budget=optional(fields.get("sweep_budget"), int),
            began=_part(fields, "began", _moment),
            mps_group=optional(fields.get("mps_group"), str),
            program=optional(fields.get("program"), str),
            team=optional(fields.get("team"), str),
            context_size=optional(fields.get("context_size"), int),
            is_submitted=bool(fields.get("submitted") or fields.get("sweep")),
        )
        # From anyone but root it is an ordinary reservation, which the site's limits count.
        if expires and uid == 0 and (drain := fields.get("drain")):
            starts, reason = _moment(drain["starts"]), optional(drain["reason"], str)
            claim = claim._replace(holder=Drain(expires, starts, reason, bool(drain["open_ended"])))
    except DAMAGE:
        return None
    if claim.budgets is not None and len(claim.budgets) != len(claim.gpus):
        return None
    half = len(claim.gpus) // 2
    if fields.get("has_aliases"):
        return claim.with_gpus(claim.gpus[:half])._replace(aliases=claim.gpus[half:])
    return claim


def _rank(fields: dict[str, Any]) -> RankId | None:
    if fields.get("launch") is None:
        return None
    launch, local_rank = typed(fields["launch"], str), typed(fields.get("local_rank"), int)
    return RankId(launch, local_rank, optional(fields.get("world_rank"), int))


def _holder(
    fields: _Fields, process: Process | None, expires: Moment | None, seated: list[bytes]
) -> Holder:
    thread = optional(fields.get("thread"), int)
    seats = tuple(
        Seat(tuple_of(gpus, str), typed(part, int), typed(parts, int))
        for gpus, part, parts in fields.get("seats", [])
    )
    match typed(fields["kind"], str):
        case "python" if process:
            return PythonCode(process, thread, bool(fields.get("in_task")))
        case "run" if process:
            return Command(process)
        case "hook" if process:
            return Shell(process)
        case "pool" if process:
            return Pool(process, seats)
        case "member" if process:
            return Member(process, thread)
        case "gang" if expires and seats:
            taken = frozenset(int(line) for line in seated if line.isdigit())
            return Gang(typed(fields["gang"], str), process, seats, expires, taken)
        case "reservation" if expires:
            return Reservation(expires)
    return Unknown(process, expires)


def decode_waiter(content: bytes, waiter_id: str, uid: int, ticket: int) -> Waiter | None:
    """None if the content is damaged."""
    try:
        fields = json.loads(content)
        waiter = Waiter(
            waiter_id,
            uid,
            ticket,
            _part(fields, "process", _process),
            Requirements(1, tuple_of(fields.get("gpus", []), str)),
            terms=_EARLIER_TERMS,
            label=optional(fields.get("label"), str),
            is_fifo_only="terms" not in fields,
        )
        if fields["format"] != FORMAT:
            return waiter
        policy = fields.get("policy")
        return waiter._replace(
            requires=_requirements(fields["need"]),
            prefers=Preferences(
                policy if policy in POLICIES else "memory", tuple_of(fields.get("prefer", []), str)
            ),
            terms=_part(fields, "terms", _terms) or _EARLIER_TERMS,
            outer=tuple_of(fields.get("outer", []), str),
            requested=optional(fields.get("requested"), float),
            gang=optional(fields.get("gang"), str),
            seat=optional(fields.get("seat"), int),
            sweep=_part(fields, "sweep", _sweep),
            ancestor_claims=tuple_of(fields.get("ancestor_claims", []), str),
            program=optional(fields.get("program"), str),
        )
    except DAMAGE:
        return None


def _part(fields: _Fields, key: str, decode: Callable[[_Fields], _T]) -> _T | None:
    return None if fields.get(key) is None else decode(fields[key])


def _process(fields: _Fields) -> Process:
    pid, start = typed(fields["pid"], int), typed(fields["start"], int)
    return Process(pid, start, typed(fields["space"], str))


def _moment(fields: _Fields) -> Moment:
    uptime, wall = typed(fields["uptime"], float), typed(fields["wall"], float)
    return Moment(typed(fields["boot"], str), uptime, wall)


def _time_limit(fields: _Fields) -> TimeLimit:
    return TimeLimit(_moment(fields["ends"]), bool(fields["enforced"]))


def _sweep(fields: _Fields) -> Sweep:
    return Sweep(typed(fields["id"], str), typed(fields["queued"], int))


def _requirements(fields: _Fields) -> Requirements:
    def size(key: str) -> Size | None:
        value = fields[key]
        if isinstance(value, dict):
            return Percent(typed(value["percent"], float))
        return optional(value, int)

    count, gpus = typed(fields["gpu_count"], int), tuple_of(fields["gpus"], str)
    if count < 1 or len(set(gpus)) < len(gpus):
        raise ValueError(fields)
    sizes = (size("memory"), size("min_free"), size("threshold"))
    server = fields.get("server")
    limit = (typed(server[0], str), typed(server[1], int)) if server and server[1:] else None
    return Requirements(count, gpus, *sizes, bool(fields["idle"]), limit)


def _priority(value: Any) -> int:
    if type(value) is not int:
        raise TypeError(value)
    return value


def _terms(fields: _Fields) -> Terms:
    times = (optional(fields["enforced_time"], float), optional(fields["reserves"], float))
    flags = (fields["preemptible"], fields["resumes"], fields.get("is_never_paused"))
    return Terms(_priority(fields["priority"]), *times, *map(bool, flags))._replace(
        time=optional(fields.get("time"), float), knows_drains=bool(fields.get("knows_drains"))
    )


def typed(value: Any, kind: type[_T]) -> _T:
    """The value, if it has this type. A number must also be finite and not negative."""
    accepted = (int, float) if kind is float else (kind,)
    if type(value) not in accepted or not (kind is str or 0 <= value < 2**62):
        raise TypeError(value)
    return cast(_T, value)


def optional(value: Any, kind: type[_T]) -> _T | None:
    return None if value is None else typed(value, kind)


def tuple_of(values: Any, kind: type[_T]) -> tuple[_T, ...]:
    if not isinstance(values, list):
        raise TypeError(values)
    return tuple(typed(value, kind) for value in values)
