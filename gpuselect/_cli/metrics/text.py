"""The status as Prometheus gauges."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from gpuselect._claims.overview import Holding, Overview
from gpuselect._devices.gpu import short_name
from gpuselect._messages import printable
from gpuselect._processes import user_name
from gpuselect._records import Reservation
from gpuselect._store.format import kind_name

_HELP = {
    "gpu_memory_total_bytes": "Memory of the GPU.",
    "gpu_memory_free_bytes": "Memory that is not in use.",
    "gpu_memory_claimable_bytes": "The largest budget that fits beside the claims on the GPU.",
    "gpu_utilization_ratio": "Part of the driver's last sample in which a kernel ran.",
    "gpu_fault": "1 if the GPU is lost, forbidden or otherwise unusable.",
    "gpu_offered": "0 if the site's configuration never offers the GPU.",
    "gpu_claims": "Claims on the GPU, not counting inner ones.",
    "gpu_unclaimed_processes": "Processes that compute on the GPU without a claim.",
    "claim_start_time_seconds": "When the claim began, in Unix time.",
    "claim_expiry_time_seconds": "When the reservation ends, in Unix time.",
    "claim_budget_bytes": "The budget of a share on one GPU.",
    "claim_memory_used_bytes": "What the claim's processes use on one GPU.",
    "claim_idle": "1 if the claim's GPUs showed no work for it at this reading.",
    "claims": "Claims, inner ones included.",
    "waiting_requests": "Requests in the queue.",
    "longest_wait_seconds": "How long the oldest request that is not stopped has waited.",
}

_Sample = tuple[str, Mapping[str, str], float | None]


def exposition(overview: Overview) -> bytes:
    registry = CollectorRegistry()
    gauges: dict[str, Gauge] = {}
    for name, labels, value in _samples(overview):
        if value is None:
            continue
        if name not in gauges:
            gauges[name] = Gauge(f"gpuselect_{name}", _HELP[name], labels, registry=registry)
        # A label from a command line may not be UTF-8.
        texts = map(printable, labels.values())
        (gauges[name].labels(*texts) if labels else gauges[name]).set(value)
    return generate_latest(registry)


def _samples(overview: Overview) -> Iterator[_Sample]:
    for load in overview.loads:
        gpu = load.gpu
        labels = {"gpu": short_name(gpu), "uuid": gpu.uuid, "name": gpu.name}
        room = 0 if load.is_held_whole() else load.room and max(0, load.room)
        strangers = sum(each.gpu == gpu for each in overview.strangers)
        yield "gpu_memory_total_bytes", labels, gpu.memory_total
        yield "gpu_memory_free_bytes", labels, gpu.memory_free
        yield "gpu_memory_claimable_bytes", labels, room
        yield "gpu_utilization_ratio", labels, gpu.utilization and gpu.utilization / 100
        yield "gpu_fault", labels, bool(gpu.fault)
        yield "gpu_offered", labels, gpu not in overview.never_offered
        yield "gpu_claims", labels, len(load.rivals)
        yield "gpu_unclaimed_processes", labels, None if gpu.processes is None else strangers
    for holding in overview.holdings:
        yield from _claim_samples(holding, overview)
    now = time.time()
    waits = [
        now - (each.record.requested or now)
        for each in overview.queue
        if not each.record.is_stopped
    ]
    yield "claims", {}, len(overview.holdings)
    yield "waiting_requests", {}, len(overview.queue)
    yield "longest_wait_seconds", {}, max([0, *waits])


def _claim_samples(holding: Holding, overview: Overview) -> Iterator[_Sample]:
    record = holding.record
    labels = {
        "id": record.id,
        "user": "" if record.uid is None else user_name(record.uid),
        "kind": kind_name(record),
        "label": record.label or "",
        "outer": holding.outer.id if holding.outer else "",
    }
    yield "claim_start_time_seconds", labels, record.started
    yield "claim_idle", labels, holding.idle
    if isinstance(record.holder, Reservation) and record.expires:
        yield "claim_expiry_time_seconds", labels, record.expires.wall
    for uuid, used in holding.used.items():
        gpu = overview.plan.snapshot.gpus().get(uuid)
        place = {**labels, "gpu": short_name(gpu) if gpu else "", "uuid": uuid}
        yield "claim_budget_bytes", place, record.budget(uuid)
        yield "claim_memory_used_bytes", place, used
