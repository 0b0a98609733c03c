"""One rank as the table and `--report` show it."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from gpuselect._devices.gpu import Gpu, short_name

if TYPE_CHECKING:
    from gpuselect._claims.other_gpus import Use
    from gpuselect._claims.peak import PeakMeter

RankRow = dict[str, Any]


def rank_row(
    rank: int, local_rank: int, gpus: Sequence[Gpu], meter: "PeakMeter | None" = None
) -> RankRow:
    """A rank with several GPUs shows the least free and total memory, and the highest use."""

    def least(sizes: list[int | None]) -> int | None:
        return min((size for size in sizes if size is not None), default=None)

    return {
        "rank": rank,
        "local_rank": local_rank,
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "gpus": [gpu.uuid for gpu in gpus],
        "indices": [short_name(gpu) for gpu in gpus],
        "name": gpus[0].name if gpus else None,
        "memory_free": least([gpu.memory_free for gpu in gpus]),
        "memory_total": least([gpu.memory_total for gpu in gpus]),
        "memory_used": meter and meter.latest,
        "memory_peak": meter and meter.peak,
        "device_memory_peak": meter and meter.device_peak,
        "other_gpus": {},
    }


def with_other_gpus(row: RankRow, uses: Iterable["Use"]) -> RankRow:
    """The row with what the rank holds on GPUs that are not its own. Earlier peaks are kept."""
    others = dict(row.get("other_gpus", {}))
    for use in uses:
        peak = max(use.total(), others.get(use.gpu.uuid, {}).get("memory_peak", 0))
        gpu = {"index": short_name(use.gpu), "memory_total": use.gpu.memory_total}
        others[use.gpu.uuid] = gpu | {"memory_peak": peak}
    if not others:
        return row
    peak = max(row["memory_peak"] or 0, *(each["memory_peak"] for each in others.values()))
    return row | {"other_gpus": others, "memory_peak": peak}


def indices_of(row: RankRow) -> dict[str, str]:
    """By UUID, the index of each GPU that the rank has or has used."""
    others = {uuid: each["index"] for uuid, each in row["other_gpus"].items()}
    return dict(zip(row["gpus"], row["indices"], strict=True)) | others
