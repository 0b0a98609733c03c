"""The status table of GPUs, with their memory bars."""

from typing import NamedTuple

from rich.text import Text

from gpuselect._claims.overview import Overview
from gpuselect._claims.wording import describe_drain
from gpuselect._cli import cells
from gpuselect._cli.status.layout import Section, remark
from gpuselect._devices.gpu import cuda_total, short_name
from gpuselect._scheduling.load import Load
from gpuselect._tables import Cell, Column

FREE = "free"
_BAR_WIDTH = 16
_COLUMNS = (
    Column("GPU", right=True),
    Column("Name", shrinks=True),
    Column("Memory, GiB"),
    *(Column(heading, right=True) for heading in ("Used", "Total", "Util")),
    Column("State"),
)


class _Shades(NamedTuple):
    used: str
    claimed: str
    free: str


_STYLES = _Shades("green", "cyan", "dim")


def gpu_section(overview: Overview, ascii_only: bool) -> Section:
    shades = _Shades(*("#=." if ascii_only else "█▒·"))
    meanings = ("in use", "claimed, not in use", "free")
    key = zip(shades, _STYLES, meanings, strict=True)
    parts = [part for shade, style, text in key for part in ((shade, style), f" {text}   ")]
    remarks = [Text.assemble("     ", *parts, f"{cells.UNKNOWN} unknown")]
    faulty = (gpu for gpu in overview.machine.gpus if gpu.fault)
    remarks += (remark(f"GPU {short_name(gpu)}: {gpu.fault}", "red") for gpu in faulty)
    for record, drain in overview.drains():
        gpus = cells.gpu_list(record.gpus, overview.plan.snapshot.gpus())
        remarks.append(remark(f"Drain {record.id}: GPU {gpus} {describe_drain(drain)}", "magenta"))
    rows = [_row(load, overview, shades) for load in overview.loads]
    return Section("GPUs", None, _COLUMNS, rows, remarks)


def state_of(load: Load, overview: Overview) -> tuple[str, str]:
    """A few words, and their style."""
    gpu = load.gpu
    if gpu.fault:
        return "fault", "bold red"
    if overview.is_drained(gpu):
        return "draining" if load.rivals else "drained", "magenta"
    if load.is_held_whole():
        reserved = any(rival.is_reservation for rival in load.rivals)
        return "reserved" if reserved else "held", ""
    if load.rivals:
        return f"shared, {cells.gibibytes(load.room and max(0, load.room))} left", ""
    if gpu in overview.never_offered:
        return "never offered", "dim"
    if gpu.compute_mode == "prohibited":
        return "prohibited", "dim"
    if load.has_strangers or load.has_hidden_user():
        return "unclaimed use", "yellow"
    if gpu.uuid in overview.held_back:
        return "held back", "magenta"
    return FREE, "bold green"


def _row(load: Load, overview: Overview, shades: _Shades) -> list[Cell]:
    gpu = load.gpu
    whole = cuda_total(gpu)
    used = None if whole is None or gpu.memory_free is None else max(0, whole - gpu.memory_free)
    return [
        short_name(gpu),
        cells.clipped(gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce ")),
        _bar(load, used, whole, shades) if whole and used is not None else cells.UNKNOWN,
        cells.gibibytes(used),
        cells.gibibytes(gpu.memory_total),
        cells.UNKNOWN if gpu.utilization is None else f"{gpu.utilization}%",
        Text(*state_of(load, overview)),
    ]


def _bar(load: Load, used: int, whole: int, shades: _Shades) -> Text:
    if load.is_held_whole():
        taken = whole
    else:
        taken = whole - max(0, load.room or 0) if load.rivals else used
    used_end = min(_BAR_WIDTH, round(_BAR_WIDTH * used / whole))
    taken_end = max(used_end, round(_BAR_WIDTH * taken / whole))
    return Text.assemble(
        (shades.used * used_end, _STYLES.used),
        (shades.claimed * (taken_end - used_end), _STYLES.claimed),
        (shades.free * (_BAR_WIDTH - taken_end), _STYLES.free),
    )
