"""One rank as the table and `--report` show it."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpuselect._devices.gpu import Gpu, short_name

if TYPE_CHECKING:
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
    }
