"""One row for each piece of work: a launch with all its ranks, a claim with all inside it."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuselect._store.history import FINISHED, PastClaim


class Row(NamedTuple):
    # The claim itself, or the ranks of a launch.
    parts: list[PastClaim]
    inner: list[PastClaim]

    def as_claim(self) -> PastClaim:
        first = self.parts[0]
        if len(self.parts) == 1 and not self.inner:
            return first
        everyone = (*self.parts, *self.inner)
        ends = [each.ended for each in self.parts if each.ended is not None]
        peaks = [each.memory_peak for each in everyone if each.memory_peak is not None]
        budgets = [each.memory for each in self.parts if each.memory is not None]
        unusual = (
            each.end_reason for each in self.parts if each.end_reason not in (None, FINISHED)
        )
        return first._replace(
            gpus=tuple(dict.fromkeys(uuid for each in self.parts for uuid in each.gpus)),
            ended=max(ends, default=None),
            memory=max(budgets, default=None),
            memory_peak=max(peaks, default=None),
            label=next((each.label for each in everyone if each.label), None),
            end_reason=next(unusual, first.end_reason),
        )

    def is_over_budget(self) -> bool:
        everyone = (*self.parts, *self.inner)
        return any(each.memory and (each.memory_peak or 0) > each.memory for each in everyone)


def fold(claims: Sequence[PastClaim]) -> list[Row]:
    """The claims are in the order of their starts. One whose outer claim still runs has a row."""
    rows: list[Row] = []
    # By user and by the ID of a claim or a launch. A job's later attempt replaces the earlier one.
    row_of: dict[tuple[int, str | None], Row] = {}
    for claim in claims:
        if claim.outer and (row := row_of.get((claim.uid, claim.outer))):
            row.inner.append(claim)
        elif claim.launch and (row := row_of.get((claim.uid, claim.launch))):
            row.parts.append(claim)
        else:
            rows.append(row := Row([claim], []))
            row_of[claim.uid, claim.launch] = row
        row_of[claim.uid, claim.id] = row
    return rows
