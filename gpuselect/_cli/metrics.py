"""`gpuselect metrics`: the status as Prometheus gauges, and the users' GPU time as a counter."""

import argparse
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from types import SimpleNamespace

from gpuselect._base.errors import GpuSelectError, UsageError
from gpuselect._base.messages import printable
from gpuselect._base.proc import user_name
from gpuselect._claims.site import Site
from gpuselect._cli.flags import Subcommand, read_site
from gpuselect._cli.overview import Holding, Overview, read_overview
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._history.logs import build_report, read_claims
from gpuselect._history.totals import Period
from gpuselect._scheduling.load import claims_inside
from gpuselect._store.folder import replacing, write_all
from gpuselect._store.format import kind_name

_METRICS_HELP = """\
Print the GPUs, claims and queue as Prometheus text.

A reading that the driver does not give is left out.

examples:
  gpuselect metrics
  gpuselect metrics --output /var/lib/prometheus/node-exporter/gpuselect.prom
"""


def _add_metrics_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FILE", help="replace this file in one step, for node_exporter"
    )


def _metrics_command(options: argparse.Namespace) -> int:
    try:
        import_module("prometheus_client")
    except ModuleNotFoundError as error:
        raise GpuSelectError(
            f"metrics need prometheus-client ({error})", "run `pip install prometheus-client`"
        ) from None
    site = read_site(options)
    overview = read_overview(site)
    text = exposition(overview, _gpu_seconds(site, overview.machine.gpus))
    if options.output is None:
        sys.stdout.buffer.write(text)
    else:
        _replace(options.output, text)
    return 0


def _gpu_seconds(site: Site, gpus: Sequence[Gpu]) -> dict[int, float]:
    """By user ID. Prometheus would take any decrease for a restart from zero."""
    past, live = read_claims(site.path, only_as_seen=True)
    totals = build_report(past, live, gpus, Period(), None).by_user
    seconds = {uid: older.expired_gpu_seconds for uid, older in past.older.items()}
    return seconds | {uid: seconds.get(uid, 0) + each.gpu_seconds for uid, each in totals.items()}


def _replace(path: str, content: bytes) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"--output: {path} is not a plain file", "name one, like gpuselect.prom")
    try:
        # node_exporter runs as a user of its own. It reads only *.prom, and so never the draft.
        with replacing(path, 0o644) as descriptor:
            write_all(descriptor, content)
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}",
            "give --output a file in a folder you can write",
        ) from None


# The series, and their text.

_MEANINGS = {
    "gpu_memory_total_bytes": "Memory of the GPU.",
    "gpu_memory_free_bytes": "Memory that is not in use.",
    "gpu_memory_claimable_bytes": "The largest budget that fits beside the claims on the GPU.",
    "gpu_utilization_ratio": "Part of the driver's last sample in which a kernel ran.",
    "gpu_fault": "1 if the GPU is lost, forbidden or otherwise unusable.",
    "gpu_offered": "0 if the site's configuration never offers the GPU.",
    "gpu_drained": "1 if the GPU has been taken out of service with `gpuselect drain`.",
    "gpu_claims": "Claims on the GPU, not counting inner ones.",
    "gpu_unclaimed_processes": "Processes that compute on the GPU without a claim.",
    "claim_start_time_seconds": "When the claim began, in Unix time.",
    "claim_expiry_time_seconds": "When the reservation ends, in Unix time.",
    "claim_budget_bytes": "The budget of a share on one GPU.",
    "claim_memory_used_bytes": "What the claim's processes use on one GPU.",
    "claim_idle": "1 if the claim's GPUs showed no work for it at this reading.",
    "claim_idle_seconds": "For how long the claim has been idle; 0 while it works.",
    "claim_end_time_seconds": "When the claim's time limit or reservation runs out, in Unix time.",
    "claim_overdue": "1 if the claim has lasted longer than its time limit.",
    "claim_over_limit": "1 if the claim is beyond one of the site's limits.",
    "claim_preemptible": "1 if the claim is paused when somebody else needs its GPUs.",
    "claim_paused": "1 if the claim is paused, and holds no GPU.",
    "claim_host_memory_bytes": "The host memory that a paused claim's GPU memory was moved to.",
    "user_gpus": "GPUs that the user holds. A share counts as its fraction.",
    "user_unclaimed_memory_bytes": "GPU memory of the user's processes that have no claim on it.",
    "user_waiting_requests": "The user's requests in the queue.",
    "claims": "Claims, inner ones included.",
    "waiting_requests": "Requests in the queue, with each queued job of a sweep.",
    "longest_wait_seconds": "How long the oldest request that is not stopped has waited.",
}

_Labels = tuple[tuple[str, str], ...]
_Sample = tuple[str, Mapping[str, str], float | None]


def exposition(overview: Overview, gpu_seconds: Mapping[int, float]) -> bytes:
    """It makes families of samples, since the library's `Gauge` and `Counter` keep state.

    They write files if PROMETHEUS_MULTIPROC_DIR is set, and a `Counter` adds a time of creation.
    """
    from prometheus_client import generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

    families: list[Metric] = []
    if gpu_seconds:
        meaning = "GPU time that the user has held. A share counts as its fraction."
        counter = CounterMetricFamily("gpuselect_user_gpu_seconds", meaning, labels=["user"])
        for uid, seconds in sorted(gpu_seconds.items()):
            counter.add_metric([user_name(uid)], round(seconds, 3))
        families.append(counter)
    for name, values in _series(overview).items():
        gauge = GaugeMetricFamily(f"gpuselect_{name}", _MEANINGS[name])
        for pairs, value in values.items():
            gauge.add_sample(gauge.name, dict(pairs), value)
        families.append(gauge)
    return generate_latest(SimpleNamespace(collect=lambda: families))


def _series(overview: Overview) -> dict[str, dict[_Labels, float]]:
    """Prometheus refuses a series that appears twice, so each set of labels keeps one value."""
    series: dict[str, dict[_Labels, float]] = defaultdict(dict)
    for name, labels, value in _samples(overview):
        if value is not None:
            # A label from a command line may not be UTF-8.
            series[name][tuple((key, printable(text)) for key, text in labels.items())] = value
    return series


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
        yield "gpu_drained", labels, overview.is_drained(gpu)
        yield "gpu_claims", labels, len(load.rivals)
        yield "gpu_unclaimed_processes", labels, None if gpu.processes is None else strangers
    for holding in overview.holdings:
        yield from _claim_samples(holding, overview)
    yield from _user_samples(overview)
    now = time.time()
    waits = [
        now - (each.record.requested or now)
        for each in overview.queue
        if not each.record.is_stopped
    ]
    yield "claims", {}, len(overview.holdings)
    yield "waiting_requests", {}, overview.waiting_count()
    yield "longest_wait_seconds", {}, max([0, *waits])


def _user_samples(overview: Overview) -> Iterator[_Sample]:
    outermost = claims_inside(None, overview.plan.snapshot.claims)
    uids = {each.record.uid for each in overview.holdings} | {q.record.uid for q in overview.queue}
    for uid in sorted(uid for uid in uids if uid is not None):
        labels, own = {"user": user_name(uid)}, [each for each in outermost if each.uid == uid]
        yield "user_gpus", labels, sum(claim.fraction * len(claim.gpus) for claim in own)
        yield "user_waiting_requests", labels, overview.of_user(uid).waiting_count()
    unclaimed: Counter[str] = Counter()
    for stranger in overview.strangers:
        if stranger.memory is not None:
            unclaimed[stranger.user() or ""] += stranger.memory
    for user, size in sorted(unclaimed.items()):
        yield "user_unclaimed_memory_bytes", {"user": user}, size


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
    if idle_since := holding.idle_since():
        yield "claim_idle_seconds", labels, max(0.0, time.time() - idle_since)
    elif holding.idle is False:
        yield "claim_idle_seconds", labels, 0
    yield "claim_end_time_seconds", labels, holding.ends_by()
    for flag, is_set in holding.flags().items():
        if f"claim_{flag}" in _MEANINGS:
            yield f"claim_{flag}", labels, is_set
    yield "claim_paused", labels, holding.is_paused
    if holding.is_paused and record.pause:
        yield "claim_host_memory_bytes", labels, record.pause.host_memory
    if record.is_reservation and record.expires:
        yield "claim_expiry_time_seconds", labels, record.expires.wall
    for uuid, used in holding.used.items():
        gpu = overview.plan.snapshot.gpus().get(uuid)
        place = {**labels, "gpu": short_name(gpu) if gpu else "", "uuid": uuid}
        yield "claim_budget_bytes", place, record.budget(uuid)
        yield "claim_memory_used_bytes", place, used


SUBCOMMANDS = {"metrics": Subcommand(_METRICS_HELP, _add_metrics_arguments, _metrics_command)}
