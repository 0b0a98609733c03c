"""The picture of `--plot`. Only this file needs matplotlib."""

import math
from collections.abc import Sequence

from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure

from gpuselect._ranks.rank_row import RankRow
from gpuselect._ranks.timeline import Timeline
from gpuselect._units import GIB

# More colours than this cannot be told apart, so the ranks with lower peaks are drawn in grey.
_MOST_NAMED = 8
_COLOURS = [colour for name, colour in TABLEAU_COLORS.items() if name != "tab:gray"]


def draw(rows: Sequence[RankRow], timeline: Timeline) -> Figure:
    figure = Figure(figsize=(10, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=_COLOURS)
    unit, seconds = _time_unit(max(timeline.times, default=0))
    times = [time / seconds for time in timeline.times]
    by_rank = timeline.by_rank()
    measured = [row for row in rows if row["rank"] in by_rank]
    fullest = sorted(measured, key=lambda row: -(row["memory_peak"] or 0))[:_MOST_NAMED]
    grey_label = f"{len(measured) - len(fullest)} with lower peaks"

    for row in sorted(measured, key=lambda row: row not in fullest):
        sizes = [math.nan if size is None else size / GIB for size in by_rank[row["rank"]]]
        if row in fullest:
            label = f"rank {row['rank']}: {row['host']}, GPU {','.join(row['indices'])}"
            # A dot ends each line, which also shows a rank that was measured only once.
            last = max(at for at, size in enumerate(sizes) if not math.isnan(size))
            axes.plot(times, sizes, "o-", markevery=[last], markersize=4, label=label, zorder=3)
        else:
            axes.plot(times, sizes, color="0.75", linewidth=0.8, label=grey_label)
            grey_label = ""
    for budget in sorted({row["memory_budget"] for row in measured} - {None}):
        axes.axhline(budget / GIB, color="black", linestyle="--", linewidth=1, label="budget")

    axes.set(title="GPU memory of each rank", xlabel=f"{unit} since the launch", ylabel="GiB")
    axes.set_xlim(left=0)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
    axes.grid(alpha=0.3)
    if measured:
        figure.legend(loc="outside right upper", frameon=False)
    else:
        axes.text(0.5, 0.5, "No rank's memory was measured", ha="center", transform=axes.transAxes)
    return figure


def _time_unit(seconds: float) -> tuple[str, int]:
    if seconds > 3 * 3600:
        return "Hours", 3600
    return ("Minutes", 60) if seconds > 300 else ("Seconds", 1)
