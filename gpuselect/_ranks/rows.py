"""What is known of each rank's memory: its row in the tables, and its timeline."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpuselect._devices.gpu import Gpu, short_name

if TYPE_CHECKING:
    from gpuselect._claims.harm import UseElsewhere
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


def with_other_gpus(row: RankRow, uses: Iterable["UseElsewhere"]) -> RankRow:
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


# Each rank's memory over time, in a size that does not grow with the length of the job.

# A rank's number, and the UUID of one of its GPUs.
Key = tuple[int, str]
# One size for each step. None where the rank was not running, or its use was unknown.
Series = list[int | None]

FIRST_STEP = 0.1
MOST_STEPS = 2_000
MOST_VALUES = 200_000


class Timeline:
    """Time goes in steps, and each step keeps the highest use that was reported during it.

    When the timeline is full, neighbouring steps are merged and later ones last twice as long.
    """

    def __init__(self) -> None:
        self.step = FIRST_STEP
        # When each step ended, in seconds since the launch.
        self.times: list[float] = []
        self._began = 0.0
        self.series: dict[Key, Series] = {}
        self._latest: dict[int, Mapping[str, int]] = {}
        self._highest: dict[Key, int] = {}

    def note(self, rank: int, used: Mapping[str, int]) -> None:
        """Record a rank's use of each GPU. It counts for every step until the next report."""
        self._latest[rank] = used
        for uuid, size in used.items():
            self._highest[rank, uuid] = max(size, self._highest.get((rank, uuid), 0))

    def end_step(self, time: float) -> None:
        standing = {
            (rank, uuid): size for rank, used in self._latest.items() for uuid, size in used.items()
        }
        sizes, self._highest = standing | self._highest, {}
        # While ranks wait for their GPUs there is nothing to keep, and steps should stay short.
        if not sizes and not self.series:
            self._began = time
            return
        for key in sizes.keys() - self.series.keys():
            self.series[key] = [None] * len(self.times)
        self.times.append(time)
        for key, series in self.series.items():
            series.append(sizes.get(key))

    def duration(self) -> float:
        """The seconds that the steps cover. A wait for GPUs before the first is not counted."""
        return self.times[-1] - self._began if self.times else 0.0

    def is_full(self) -> bool:
        steps = len(self.times)
        return steps >= MOST_STEPS or (steps > 1 and steps * len(self.series) >= MOST_VALUES)

    def merge_steps(self) -> None:
        starts = range(0, len(self.times), 2)
        self.step *= 2
        self.times = [self.times[at : at + 2][-1] for at in starts]
        for series in self.series.values():
            series[:] = [highest(series[at : at + 2]) for at in starts]

    def by_rank(self) -> dict[int, Series]:
        """For a rank with several GPUs, the use of whichever was fullest at each step."""
        grouped: dict[int, list[Series]] = {}
        for (rank, _), series in sorted(self.series.items()):
            grouped.setdefault(rank, []).append(series)
        return {rank: list(map(highest, zip(*each, strict=True))) for rank, each in grouped.items()}


def highest(sizes: Iterable[int | None]) -> int | None:
    return max((size for size in sizes if size is not None), default=None)
