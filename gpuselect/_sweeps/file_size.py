"""Keeping a journal within `ulimit -f`, which a process cannot raise past its hard limit."""

import os
import resource
from collections.abc import Sequence

from gpuselect._errors import UsageError
from gpuselect._sweeps.order import Order, first_line
from gpuselect._sweeps.submission import Submission
from gpuselect._units import KIB, format_size

# What one short run of a job adds to the journal, with some room to spare.
_ROOM_FOR_A_RUN = KIB


def is_unlimited(limit: int) -> bool:
    """No limit is -1 up to Python 3.14 and 2**64 - 1 after it, and a journal may hold either."""
    return not 0 <= limit < 2**63


def refuse_if_too_large(order: Order, commands: Sequence[str | list[str]]) -> None:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    if is_unlimited(limit):
        return
    size = len(first_line(order, [("0" * 8, each) for each in commands]))
    size += _ROOM_FOR_A_RUN * (len(commands) + 1)
    if size > limit:
        raise UsageError(
            f"the record of these jobs takes about {format_size(size)}, but `ulimit -f` allows "
            f"{format_size(limit)} for a file",
            "submit them from a shell without that limit, and put `ulimit -f` in the jobs' own "
            "lines",
        )


def file_size_obstacle(submission: Submission) -> str | None:
    """Why this process could not record the ends of the running jobs, and one more job."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    room = _ROOM_FOR_A_RUN * (len(submission.running) + 1)
    if is_unlimited(limit) or os.path.getsize(submission.journal) + room <= limit:
        return None
    return (
        f"{submission.journal} has reached the {format_size(limit)} that `ulimit -f` allows; "
        "run `gpuselect wait` in a shell without that limit"
    )
