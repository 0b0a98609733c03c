"""`--warn-at`: naming a rank, once, as it nears its budget or its GPU's size."""

import contextlib
from collections.abc import Mapping

from gpuselect._errors import UsageError
from gpuselect._ranks.rank_row import RankRow, indices_of
from gpuselect._units import Percent, Size, format_size, parse_size, size_in_bytes


def parse_warn_at(text: str) -> Size:
    size: Size = 0
    with contextlib.suppress(UsageError):
        size = parse_size(text)
    with contextlib.suppress(ValueError):
        # Both 90 and 0.9 mean 90%.
        number = float(text)
        size = Percent(number * 100 if number <= 1 else number)
    if not (0 < size.value <= 100 if isinstance(size, Percent) else size):
        raise UsageError(f"--warn-at cannot be {text!r}", "write it like 90%, or as a size: 70GiB")
    return size


class MemoryWarnings:
    def __init__(self, level: Size) -> None:
        self._level = level
        self._named: set[int] = set()
        # For each host and GPU, the use of each rank on it.
        self._sharers: dict[tuple[str, str], dict[int, int]] = {}

    def check(self, row: RankRow, used: Mapping[str, int]) -> list[str]:
        """The warnings not yet given. `used` is the rank's present use of each of its GPUs."""
        warnings = []
        for uuid, index in indices_of(row).items():
            sharers = self._sharers.setdefault((row["host"], uuid), {})
            sharers[row["rank"]] = used.get(uuid, 0)
            if other := row["other_gpus"].get(uuid):
                there = row | {"memory_budget": None, "memory_total": other["memory_total"]}
                rank, text = self._judge(there, f"GPU {index}", sharers)
                if text and rank == row["rank"]:
                    text += f"; its own is GPU {','.join(row['indices'])}"
            else:
                rank, text = self._judge(row, f"GPU {index}", sharers)
            if text and rank not in self._named:
                self._named.add(rank)
                warnings.append(f"rank {rank} on {row['host']} {text}")
        return warnings

    def _judge(self, row: RankRow, gpu: str, sharers: Mapping[int, int]) -> tuple[int, str | None]:
        """The rank to name, and what to say of it if anything."""
        rank, budget, total = row["rank"], row["memory_budget"], row["memory_total"]
        own, together = sharers[rank], sum(sharers.values())
        if self._reaches(own, budget):
            return rank, f"uses {_part(own, budget)}, its budget on {gpu}"
        if self._reaches(own, total):
            return rank, f"uses {_part(own, total)} on {gpu}"
        if isinstance(self._level, Percent) and self._reaches(together, total):
            largest = max(sharers, key=lambda each: sharers[each])
            return largest, (
                f"uses the most, {format_size(sharers[largest])}, of the ranks that share {gpu}; "
                f"together they use {_part(together, total)}"
            )
        device = row["device_memory_peak"]
        if row["memory_peak"] is None and device and self._reaches(device, total):
            return rank, f"is on {gpu}, where all processes together use {_part(device, total)}"
        return rank, None

    def _reaches(self, used: int, limit: int | None) -> bool:
        return bool(limit and used >= size_in_bytes(self._level, limit))


def _part(used: int, limit: int) -> str:
    return f"{format_size(used)}, {used / limit:.0%} of {format_size(limit)}"
