"""Waiting for submitted jobs: a progress bar on a terminal, and occasional lines in a log."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from gpuselect._cli.submitted import describe_failures, still_held
from gpuselect._messages import say, say_once, write_stderr
from gpuselect._sweeps.following import (
    follow,
    note_reported,
    shown_state,
    tell_of_bad_gpus,
    tell_of_trouble,
)
from gpuselect._sweeps.progress import describe_counts, time_left
from gpuselect._sweeps.selection import Chosen, by_submission
from gpuselect._units import format_duration

_MOST_NAMED = 20
_SECONDS_BETWEEN_LINES = 30.0

# Takes the number of jobs that have ended, and the text that says more.
_Show = Callable[[int, str], None]


def wait_for(chosen: Sequence[Chosen]) -> int:
    """Returns the exit status: 0 if all the jobs succeeded."""
    if not chosen:
        say("you have no submitted jobs to wait for")
        return 0
    jobs = [each.job for each in chosen]
    submissions = list(by_submission(chosen))
    try:
        with _display(len(jobs)) as show:
            for _ in follow(submissions):
                states: Counter[str] = Counter(map(shown_state, jobs))
                left = sum(not job.is_finished() for job in jobs)
                text = describe_counts(states, always=("done", "failed"))
                if (seconds := time_left(jobs, time.time())) is not None:
                    text += f", about {format_duration(seconds)} left"
                show(len(jobs) - left, text)
                if not left:
                    break
                tell_of_trouble(submissions)
                if held := sum(job.is_held for job in jobs if job.state == "queued"):
                    say_once(still_held(held))
    except KeyboardInterrupt:
        say("the jobs go on; `gpuselect wait` waits again, and `gpuselect cancel` ends them")
        raise
    say(text)
    tell_of_bad_gpus(submissions)
    _explain_failures([each for each in chosen if each.job.has_failed() or each.job.is_blocked])
    note_reported(chosen)
    return 0 if states["done"] == len(jobs) else 1


def _explain_failures(unsuccessful: Sequence[Chosen]) -> None:
    for headline, lines in describe_failures(unsuccessful):
        say(headline)
        write_stderr("".join(f"{line}\n" for line in lines))
    if failed := [each for each in unsuccessful if each.job.has_failed()]:
        is_short = len(failed) <= _MOST_NAMED
        ids = dict.fromkeys(each.job.id if is_short else each.submission.id for each in failed)
        say(f"to run {'it' if len(failed) == 1 else 'them'} again: gpuselect retry {' '.join(ids)}")


@contextlib.contextmanager
def _display(total: int) -> Iterator[_Show]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield _occasional_lines(total)
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    from gpuselect._tables import console

    columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console(sys.stderr), auto_refresh=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda ended, text: bar.update(task, completed=ended, description=text, refresh=True)


def _occasional_lines(total: int) -> _Show:
    last_ended, next_line_at = 0, 0.0

    def show(ended: int, text: str) -> None:
        nonlocal last_ended, next_line_at
        is_news = ended != last_ended or not next_line_at
        if is_news and ended < total and time.monotonic() >= next_line_at:
            say(text)
            last_ended, next_line_at = ended, time.monotonic() + _SECONDS_BETWEEN_LINES

    return show
