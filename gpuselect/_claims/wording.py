"""Holders and obstacles, in words."""

from collections.abc import Iterable

from gpuselect._claims.admission import Obstacle
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._processes import user_name
from gpuselect._store.record import Record
from gpuselect._units import format_ranges

_MOST_HOLDERS = 2
_MOST_REASONS = 4
_LONGEST_LABEL = 40


def name_holder(record: Record) -> str:
    if record.uid is None:
        return "a job whose record is missing"
    details = []
    if record.kind == "reservation":
        details.append(f"reservation {record.id}")
    elif record.process:
        details.append(f"pid {record.process.pid}")
    if record.label:
        details.append(record.label[:_LONGEST_LABEL])
    return user_name(record.uid) + (f" ({', '.join(details)})" if details else "")


def explain(obstacle: Obstacle) -> str:
    names = [name_holder(holder) for holder in obstacle.holders[:_MOST_HOLDERS]]
    if len(obstacle.holders) > _MOST_HOLDERS:
        names.append(f"{len(obstacle.holders) - _MOST_HOLDERS} more")
    return f"{obstacle.reason} {' and '.join(names)}".strip()


def name_gpus(gpus: Iterable[Gpu]) -> str:
    gpus = list(gpus)
    if any(gpu.mig_index is not None for gpu in gpus):
        return ",".join(map(short_name, gpus))
    return format_ranges(gpu.index for gpu in gpus)


def summarize(reasons: Iterable[tuple[Gpu, str]]) -> str:
    """One line, in which GPUs with the same reason stand together."""
    groups: dict[str, list[Gpu]] = {}
    for gpu, reason in reasons:
        groups.setdefault(reason, []).append(gpu)
    parts = [f"GPU {name_gpus(gpus)}: {reason}" for reason, gpus in groups.items()]
    if len(parts) > _MOST_REASONS:
        parts[_MOST_REASONS - 1 :] = [f"and {len(parts) - _MOST_REASONS + 1} more"]
    return "; ".join(parts)
