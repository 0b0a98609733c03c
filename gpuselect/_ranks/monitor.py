"""What the wrapper knows of its ranks while the job runs, and what it says about them."""

import time
from collections.abc import Sequence

from gpuselect._messages import say
from gpuselect._ranks.rank_row import RankRow
from gpuselect._ranks.rank_table import print_first_table, print_last_table
from gpuselect._ranks.timeline import Timeline
from gpuselect._ranks.trace import Trace
from gpuselect._ranks.warn_at import MemoryWarnings
from gpuselect._units import Size, parse_ranges


class Monitor:
    def __init__(
        self,
        trace: Trace | None,
        warn_at: Size | None,
        shows_placement: bool,
        shows_tables: bool = True,
    ) -> None:
        self._shows_tables = shows_tables
        self._shows_placement = shows_placement
        self.timeline = Timeline()
        self._trace = trace
        self._warnings = None if warn_at is None else MemoryWarnings(warn_at)
        self._rows: dict[int, RankRow] = {}
        # The timeline goes by the wrapper's clock, since the nodes' clocks may differ.
        self._launched = time.monotonic()
        self._step_ends = self._launched + self.timeline.step
        self._notices: set[str] = set()
        self._was_interrupted = False

    def rows(self) -> list[RankRow]:
        return [row for _, row in sorted(self._rows.items())]

    def note(self, news: RankRow) -> None:
        if "gpus" in news:
            self._note_start(news)
        elif row := self._rows.get(news["rank"]):
            used = news.pop("used", None)
            if news.pop("was_ended", False):
                self._was_interrupted = True
            row.update(news)
            if used is not None:
                self._note_use(row, used)
            if "ended" in news:
                self._note_use(row, {})

    def note_interruption(self) -> None:
        """The job is being ended from outside, so no rank that ends now has caused its failure."""
        self._was_interrupted |= not any(row["ended"] for row in list(self._rows.values()))

    def note_exit_order(self, ranks: Sequence[int]) -> None:
        """Hand these ranks' end times out again, in the order in which they really ended."""
        rows = [row for rank in ranks if (row := self._rows[rank])["ended"]]
        for row, ended in zip(rows, sorted(row["ended"] for row in rows), strict=True):
            row["ended"] = ended

    def tick(self) -> float:
        """End the timeline's step if it is due. Returns the seconds until the next one is."""
        if time.monotonic() >= self._step_ends:
            self._end_step()
        return max(0.0, self._step_ends - time.monotonic())

    def finish(self, failed: bool) -> None:
        self._end_step()
        rows = self.rows()
        ended = [row for row in rows if row["ended"]]
        if ended and failed and not self._was_interrupted:
            min(ended, key=lambda row: row["ended"])["ended_first"] = True
        if rows and self._shows_tables:
            print_last_table(rows, self.timeline)

    def _note_start(self, row: RankRow) -> None:
        world_size = row.pop("world_size")
        for notice in row.pop("notices", ()):
            if notice not in self._notices:
                self._notices.add(notice)
                say(notice)
        row["cpus"] = parse_ranges(row["cpus"])
        self._rows[row["rank"]] = row | {
            "other_gpus": {},
            "ended": None,
            "ended_first": False,
            # For a rank with a budget this is unknown until its memory has been measured.
            "over_budget": None if row["memory_budget"] else False,
        }
        if len(self._rows) == world_size and self._shows_tables:
            print_first_table(self.rows(), self._shows_placement)

    def _note_use(self, row: RankRow, used: dict[str, int]) -> None:
        self.timeline.note(row["rank"], used)
        if row["memory_budget"] and row["memory_peak"] is not None:
            row["over_budget"] = row["memory_peak"] > row["memory_budget"]
        for warning in self._warnings.check(row, used) if self._warnings else ():
            say(warning)

    def _end_step(self) -> None:
        now = time.monotonic()
        self.timeline.end_step(now - self._launched)
        if self._trace:
            self._trace.add_last_step(self.timeline, self._rows)
        if self.timeline.is_full():
            self.timeline.merge_steps()
            if self._trace:
                self._trace.rewrite(self.timeline, self._rows)
        self._step_ends = now + self.timeline.step
