"""What `history` shows for one period: its rows and its totals."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from gpuselect._devices.gpu import Gpu, capacity
from gpuselect._processes import user_name
from gpuselect._store import clock, history_files
from gpuselect._store.folder import Folder, explain_failures
from gpuselect._store.gpu_time import (
    Period,
    Total,
    by_gpu,
    count_of,
    idle_and_waiting_time,
    time_on_one_gpu,
)
from gpuselect._store.history import PastClaim, as_past, is_worth_keeping
from gpuselect._store.history_files import History
from gpuselect._store.hourly_totals import ANY_GPU, KEPT_DAYS, HourlyTotals
from gpuselect._store.notes import read_activity
from gpuselect._store.scan import scan

_Row = TypeVar("_Row")


class Report(NamedTuple):
    period: Period
    # The one user who was asked for.
    uid: int | None
    gpus: Mapping[str, Gpu]
    ended: Sequence[PastClaim]
    # Claims that still run, each as if it ended now.
    live: Sequence[PastClaim]
    by_user: Mapping[int, Total]
    by_gpu: Mapping[str, Total]
    older: Mapping[int, HourlyTotals]

    def rows_missing_before(self) -> float | None:
        """Some of the period's claims that ended before this may not be listed."""
        moments = (
            max(each.rows_dropped_until, each.incomplete_until) for each in self.older.values()
        )
        return max((moment for moment in moments if self._reaches_back_to(moment)), default=None)

    def notes_on_missing_rows(self) -> Iterator[str]:
        for uid, older in sorted(self.older.items()):
            if self._reaches_back_to(older.rows_dropped_until):
                yield (
                    f"Rows of {user_name(uid)} up to {_date(older.rows_dropped_until)} are "
                    f"missing: only their totals are kept, by the hour, for {KEPT_DAYS} days."
                )
            if self._reaches_back_to(older.incomplete_until):
                yield (
                    f"Claims of {user_name(uid)} before {_date(older.incomplete_until)} may be "
                    "missing, from the totals too: gpuselect 0.1 dropped old claims uncounted, "
                    "or a file was damaged."
                )

    def _reaches_back_to(self, moment: float) -> bool:
        return moment > max(0, self.period.since)


def latest(rows: Sequence[_Row], count: int | None) -> Sequence[_Row]:
    return rows if count is None else rows[max(0, len(rows) - count) :]


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(min(moment, time.time())))


def read_claims(path: str, only_as_seen: bool = False) -> tuple[History, list[PastClaim]]:
    """The claims that have ended, and the live ones as if they ended now.

    With `only_as_seen`, a live job counts as it would if it were killed now.
    """
    with explain_failures(path), contextlib.suppress(FileNotFoundError), Folder(path) as folder:
        contents, live = scan(folder), []
        for claim in filter(is_worth_keeping, (*contents.claims, *contents.paused)):
            activity, now = read_activity(folder, claim), clock.time_of(claim)
            until = (
                (activity.seen_alive or claim.started) if only_as_seen and claim.process else now
            )
            live.append(as_past(claim, until, idle_seconds=activity.idle_seconds))
        return history_files.read(folder, contents.ended), live
    return History([], {}), []


def build_report(
    past: History,
    live: Sequence[PastClaim],
    gpus: Sequence[Gpu],
    period: Period,
    uid: int | None,
) -> Report:
    sizes = {gpu.uuid: capacity(gpu) for gpu in gpus}

    def chosen(claims: Sequence[PastClaim]) -> list[PastClaim]:
        wanted = (each for each in claims if uid in (None, each.uid) and period.includes(each))
        return [_with_fraction(claim, sizes) for claim in wanted]

    # A claim that ended while the folder was being read would otherwise count twice.
    live_keys = {claim.key() for claim in live}
    ended = [claim for claim in chosen(past.claims) if claim.key() not in live_keys]
    live = chosen(live)
    older = {owner: totals for owner, totals in past.older.items() if uid in (None, owner)}
    by_user, gpu_totals = _add_up([*ended, *live], older, period)
    known = {gpu.uuid: gpu for gpu in gpus}
    return Report(period, uid, known, ended, live, by_user, gpu_totals, older)


def _with_fraction(claim: PastClaim, sizes: Mapping[str, int | None]) -> PastClaim:
    """Release 0.1 recorded a share's budget, but not how much of the GPU that was."""
    if claim.fraction is None and claim.memory is not None:
        size = max((sizes.get(uuid) or 0 for uuid in claim.gpus), default=0)
        if size:
            return claim._replace(fraction=min(1.0, claim.memory / size))
    return claim


def _add_up(
    claims: Sequence[PastClaim], older: Mapping[int, HourlyTotals], period: Period
) -> tuple[dict[int, Total], dict[str, Total]]:
    """The totals of each user, and of each GPU."""
    claims_of = defaultdict(list)
    for claim in claims:
        claims_of[claim.uid].append(claim)
    users: dict[int, Total] = defaultdict(Total)
    for uid, own in claims_of.items():
        users[uid] = count_of(own)
        for _, total in idle_and_waiting_time(own, period):
            users[uid] = users[uid].plus(total)
        for on_gpu in by_gpu(own).values():
            users[uid] = users[uid].plus(time_on_one_gpu(on_gpu, period))
    gpus: dict[str, Total] = defaultdict(Total)
    for uuid, on_gpu in by_gpu(claims).items():
        gpus[uuid] = count_of(on_gpu).plus(time_on_one_gpu(on_gpu, period))

    for uid, totals in older.items():
        for uuid, total in totals.within(period):
            if uuid == ANY_GPU:
                users[uid] = users[uid].plus(total)
            else:
                # A claim of several GPUs is still one of the user's claims.
                users[uid] = users[uid].plus(total._replace(claims=0, untimed=0))
                gpus[uuid] = gpus[uuid].plus(total)
    return dict(users), dict(gpus)
