"""Past claims and their totals, as tables."""

import time
from collections.abc import Mapping, Sequence

from gpuselect._cli import cells
from gpuselect._cli.history.totals import Total, totals_by_gpu, totals_by_user
from gpuselect._devices.gpu import Gpu
from gpuselect._messages import plural
from gpuselect._processes import user_name
from gpuselect._store.history import PastClaim
from gpuselect._tables import Cell, Column, print_table

_CLAIM_COLUMNS = (
    Column("Started"),
    Column("User"),
    Column("GPU"),
    *(Column(heading, right=True) for heading in ("Waited", "Ran", "Peak", "Budget")),
    Column("Label", shrinks=True),
)
_TOTAL_COLUMNS = tuple(Column(heading, right=True) for heading in ("Claims", "Whole", "Shared"))


def print_history(claims: Sequence[PastClaim], gpus: Mapping[str, Gpu], since: float) -> None:
    rows = (_claim_row(claim, gpus) for claim in claims)
    print_table(_CLAIM_COLUMNS, rows, "Past claims (GiB on each GPU; ? was not observed)")

    by_user = totals_by_user(claims, since)
    users = sorted((user_name(uid), total) for uid, total in by_user.items())
    _print_totals("User", users, "GPU time by user")

    by_gpu = totals_by_gpu(claims, since)
    uuids = [uuid for uuid in {**gpus, **by_gpu} if uuid in by_gpu]
    _print_totals("GPU", [(cells.gpu_list([u], gpus), by_gpu[u]) for u in uuids], "Time by GPU")

    if untimed := sum(total.untimed for total in by_user.values()):
        print(f"\nThe times leave out {plural(untimed, 'claim')} whose end was not observed.")


def _claim_row(claim: PastClaim, gpus: Mapping[str, Gpu]) -> list[Cell]:
    notes = {
        "reservation": claim.kind == "reservation",
        "inner": claim.outer is not None,
        "over budget": claim.memory is not None and (claim.memory_peak or 0) > claim.memory,
    }
    return [
        _moment(claim.started),
        user_name(claim.uid),
        cells.gpu_list(claim.gpus, gpus),
        cells.duration(claim.waited()),
        cells.duration(claim.ran()),
        cells.gibibytes(claim.memory_peak),
        cells.budget(claim.memory),
        cells.clipped(claim.label, [(note, "cyan") for note, holds in notes.items() if holds]),
    ]


def _moment(seconds: float | None) -> str:
    try:
        return time.strftime("%d %b %H:%M", time.localtime(seconds)) if seconds else cells.UNKNOWN
    except (OSError, OverflowError):
        return cells.UNKNOWN


def _print_totals(heading: str, totals: Sequence[tuple[str, Total]], title: str) -> None:
    def row(name: str, total: Total) -> list[str]:
        observed = total.untimed < total.claims
        times = (total.exclusive_seconds, total.shared_seconds)
        return [name, str(total.claims), *(cells.duration(t if observed else None) for t in times)]

    print()
    print_table([Column(heading), *_TOTAL_COLUMNS], (row(*each) for each in totals), title)
