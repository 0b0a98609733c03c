"""Claims and waiters as JSON. docs/design.md describes the format.

Every release in a shared folder must understand every other's budgets and queue. So what is new
is stored under new keys of format 1, which earlier releases pass over. Anyone can write to the
folder, so every value is checked as it is read.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Hashable
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from gpuselect._base.records import (
    ClaimRecord,
    Command,
    Drain,
    Gang,
    Holder,
    Member,
    Pool,
    Preferences,
    Priority,
    PythonCode,
    Reservation,
    Shell,
    Unknown,
    Waiter,
)
from gpuselect._base.settings import POLICIES
from gpuselect._base.units import Percent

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
        # Release 0.1 takes the aliases for further GPUs, and so never shares them.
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
        is_backfill=claim.is_backfill,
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
        fields = {"gpus": [], **json.loads(first)}
        holder: Holder = decode(Unknown, fields)
        if fields["format"] != FORMAT:
            fields = _of_every_format(fields)
        else:
            # The last piece is empty, or a line that is still being written.
            holder = _holder(fields, uid, seated[:-1]) or holder
        limit = fields.get("time_limit")
        fields |= {
            "time_limit": limit and (limit["ends"], limit["enforced"]),
            "rank": fields if "launch" in fields else None,
            "is_measured": fields.get("measured", False),
            "is_submitted": fields.get("submitted", False),
        }
        known = {"id": claim_id, "uid": uid, "holder": holder, "pause": None, "pauses": ()}
        claim = decode(ClaimRecord, fields, **known, aliases=())
    except DAMAGE:
        return None
    if claim.budgets is not None and len(claim.budgets) != len(claim.gpus):
        return None
    half = len(claim.gpus) // 2
    if fields.get("has_aliases"):
        return claim.with_gpus(claim.gpus[:half])._replace(aliases=claim.gpus[half:])
    return claim


def _of_every_format(fields: _Fields) -> _Fields:
    """These keep their meaning in every format. Alone, they describe an exclusive request."""
    return {key: fields.get(key) for key in ("gpus", "process", "label")}


def _holder(fields: _Fields, uid: int, seated: list[bytes]) -> Holder | None:
    """None for a kind that this release does not know."""
    kind = next((each for each, name in _KINDS.items() if name == fields["kind"]), Unknown)
    # From anyone but root a drain is an ordinary reservation, which the site's limits count.
    if kind is Reservation and uid == 0 and (drain := fields.get("drain")):
        return decode(Drain, fields | drain | {"is_open_ended": drain["open_ended"]})
    if kind is Gang:
        taken = frozenset(int(line) for line in seated if line.isdigit())
        names = {"name": fields["gang"], "launcher": fields.get("process")}
        gang = decode(Gang, fields | names, seated=taken)
        return gang if gang.seats else None
    is_whole = ("expires" if kind is Reservation else "process") in fields
    return decode(kind, fields) if is_whole else None


def decode_waiter(content: bytes, waiter_id: str, uid: int, ticket: int) -> Waiter | None:
    """None if the content is damaged."""
    try:
        fields = {"gpus": [], "process": None, **json.loads(content)}
        if fields["format"] != FORMAT:
            fields = _of_every_format(fields) | {"need": {"gpu_count": 1, "gpus": fields["gpus"]}}
        need = {
            name: [each["percent"]] if isinstance(each, dict) else each
            for name, each in fields["need"].items()
        }
        policy = fields["policy"] if fields.get("policy") in POLICIES else "memory"
        prefers = Preferences(policy, decode(tuple[str, ...], fields.get("prefer", [])))
        known = {"id": waiter_id, "uid": uid, "ticket": ticket, "prefers": prefers}
        waiter = decode(Waiter, fields | {"requires": need}, **known, held_back_since=None)
    except DAMAGE:
        return None
    count, gpus = waiter.requires.gpu_count, waiter.requires.gpus
    return waiter if count >= 1 and len(set(gpus)) == len(gpus) else None


def decode(kind: type[_T], value: Any, **known: object) -> _T:
    """A JSON value as this type, checked by the type's annotations. Raises one of DAMAGE.

    A NamedTuple is read from a list or from an object. Of an object, unknown keys are passed over,
    and the `known` fields are not read. A number must be finite, and not negative.
    """
    return cast(_T, _decoder(cast(Hashable, kind))(value, **known))


@functools.cache
def _decoder(kind: Any) -> Callable[..., Any]:
    """History has many thousands of lines, so each type's annotations are gone through once."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        options = [each for each in parts if each is not NoneType]
        return functools.partial(_decode_union, list(map(_decoder, options)), NoneType in parts)
    if origin is tuple and parts[-1] is ...:
        decode_item = _decoder(parts[0])
        return lambda value: tuple(map(decode_item, _checked(value, type(value) in (list, tuple))))
    if origin is tuple:
        decoders = list(map(_decoder, parts))
        return lambda value: tuple(read(each) for read, each in zip(decoders, value, strict=True))
    if origin is Literal:
        return lambda value: _checked(value, value in parts)
    if hasattr(kind, "_fields"):
        return functools.partial(_decode_record, kind, {})
    return _SCALARS[kind]


def _decode_record(
    kind: Any, decoders: dict[str, Callable[..., Any]], value: Any, /, **fields: object
) -> Any:
    stored = value if isinstance(value, dict) else dict(zip(kind._fields, value, strict=True))
    for name in (stored.keys() & kind._fields) - fields.keys():
        if name not in decoders:
            decoders[name] = _decoder(kind.__annotations__[name])
        fields[name] = decoders[name](stored[name])
    return kind(**fields)


def _decode_union(decoders: list[Callable[..., Any]], is_optional: bool, value: Any) -> Any:
    if value is None and is_optional:
        return None
    for read in decoders[:-1]:
        with contextlib.suppress(*DAMAGE):
            return read(value)
    return decoders[-1](value)


def _checked(value: Any, is_right: bool) -> Any:
    if not is_right:
        raise TypeError(value)
    return value


_SCALARS: dict[Any, Callable[[Any], Any]] = {
    # Many thousands of past claims repeat a few strings, so each is kept in memory once.
    str: sys.intern,
    bool: bool,
    int: lambda value: _checked(value, type(value) is int and 0 <= value < 2**62),
    float: lambda value: _checked(value, type(value) in (int, float) and 0 <= value < 2**62),
    Priority: lambda value: _checked(value, type(value) is int),
}
