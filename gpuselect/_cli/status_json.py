"""The status as JSON. The result also serves as a --machine file."""

from typing import Any

from gpuselect._base import proc
from gpuselect._base.records import ClaimRecord, Waiter
from gpuselect._claims.harm import Stranger
from gpuselect._cli.overview import Holding, Overview, Queued
from gpuselect._devices.described import describe, describe_wiring
from gpuselect._store.format import kind_name


def status_document(overview: Overview) -> dict[str, Any]:
    machine = overview.machine
    return {
        "machine": machine.description,
        "gpus": [
            {**describe(gpu), "offered": gpu not in overview.never_offered}
            | describe_wiring(gpu, machine)
            for gpu in machine.gpus
        ],
        "claims": [_claim(holding) for holding in overview.holdings],
        "waiting": [_waiter(queued) for queued in overview.queue],
        "unclaimed": [_stranger(stranger) for stranger in overview.strangers],
        "drains": [
            {
                "id": record.id,
                "gpus": list(record.gpus),
                "starts": drain.starts.wall,
                "ends": None if drain.is_open_ended else drain.expires.wall,
                "reason": drain.reason,
            }
            for record, drain in overview.drains()
        ],
    }


def _who(record: ClaimRecord | Waiter, pid: int | None) -> dict[str, Any]:
    return {
        "id": record.id,
        "user": None if record.uid is None else proc.user_name(record.uid),
        "pid": pid,
        "label": record.label,
        "sweep": record.sweep and record.sweep.id,
    }


def _claim(holding: Holding) -> dict[str, Any]:
    record = holding.record
    return {
        **_who(record, holding.pid),
        "kind": kind_name(record),
        "gpus": list(record.gpus),
        "memory": record.largest_budget(),
        "memory_used": holding.most_used(),
        "idle": holding.idle,
        "outer": holding.outer and holding.outer.id,
        "started": record.started,
        "state": "paused" if holding.is_paused else "running",
        "ends_by": holding.ends_by(),
        **holding.flags(),
        "pause_refusal": record.pause and record.pause.refusal,
        "host_memory": record.pause.host_memory if record.pause and holding.is_paused else None,
        "idle_since": holding.idle_since(),
        "launch": record.rank and record.rank.launch,
        "rank": record.rank and record.rank.world_rank,
        "local_rank": record.rank and record.rank.local_rank,
        "expires": record.expires.wall if record.is_reservation and record.expires else None,
    }


def _waiter(queued: Queued) -> dict[str, Any]:
    record = queued.record
    return {
        **_who(record, queued.pid),
        "count": record.requires.gpu_count,
        "requested": record.requested,
        "stopped": queued.record.is_stopped,
        "held_back": queued.held_back,
        "place": queued.place,
        "starts_by": queued.starts_by,
        "reason": queued.reason,
        "jobs": queued.job_count(),
    }


def _stranger(stranger: Stranger) -> dict[str, Any]:
    return {
        "gpu": stranger.gpu.uuid,
        "pid": stranger.pid,
        "memory": stranger.memory,
        "user": stranger.user(),
        "program": stranger.program,
        "claim": stranger.claim and stranger.claim.id,
    }
