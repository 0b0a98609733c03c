"""Messages for people. They go to stderr, since stdout belongs to the job."""

import contextlib
import functools
import sys


def printable(text: str) -> str:
    """Spell out control characters, so that other people's text cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def write_stderr(text: str) -> None:
    # A closed or full log must not cost a job its place in the queue.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            sys.stderr.write(text)
            sys.stderr.flush()


def say(message: str) -> None:
    write_stderr(f"gpuselect: {printable(message)}\n")


say_once = functools.cache(say)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
