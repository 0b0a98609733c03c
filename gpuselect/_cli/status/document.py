"""The status as JSON. The result also serves as a --machine file."""

from typing import Any

from gpuselect import _processes
from gpuselect._claims.overview import Holding, Overview, Queued
from gpuselect._devices.described.saving import describe, describe_wiring
from gpuselect._records import ClaimRecord, Reservation, Waiter
from gpuselect._store.clock import seconds_until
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
        "unclaimed": [{**each._asdict(), "gpu": each.gpu.uuid} for each in overview.strangers],
    }


def _who(record: ClaimRecord | Waiter) -> dict[str, Any]:
    return {
        "id": record.id,
        "user": None if record.uid is None else _processes.user_name(record.uid),
        "pid": record.process and record.process.pid,
        "label": record.label,
    }


def _claim(holding: Holding) -> dict[str, Any]:
    record = holding.record
    return {
        **_who(record),
        "kind": kind_name(record),
        "gpus": list(record.gpus),
        "memory": record.largest_budget(),
        "memory_used": holding.most_used(),
        "idle": holding.idle,
        "outer": holding.outer and holding.outer.id,
        "started": record.started,
        "state": "paused" if holding.is_paused else "running",
        "ends_by": record.ends_by and record.ends_by.wall,
        "overdue": bool(record.ends_by and seconds_until(record.ends_by) < 0),
        "preemptible": record.pause.preemptible if record.pause else record.preemptible,
        "idle_since": holding.activity.idle_since if holding.idle else None,
        "expires": record.expires.wall
        if isinstance(record.holder, Reservation) and record.expires
        else None,
    }


def _waiter(queued: Queued) -> dict[str, Any]:
    record = queued.record
    return {
        **_who(record),
        "count": record.requires.gpu_count,
        "requested": record.requested,
        "stopped": queued.record.is_stopped,
        "held_back": queued.held_back,
        "place": queued.place,
        "starts_by": queued.starts_by,
    }
