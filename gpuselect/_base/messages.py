"""Messages for people. They go to stderr, since stdout belongs to the job."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that other people's text cannot drive a terminal."""
    if text.isprintable():
        return text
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


def in_columns(rows: Sequence[Sequence[str]], is_right: Sequence[bool]) -> Iterator[str]:
    """The lines of a plain table, for where rich would be too slow: long tables and launches."""
    widths = (max(len(row[at]) for row in rows) for at in range(len(is_right)))
    layout = "  ".join(f"{{:{'<>'[r]}{width}}}" for r, width in zip(is_right, widths, strict=True))
    return (layout.format(*row).rstrip() for row in rows)


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word of which this one is a slip or the beginning. None if there is any doubt."""
    typed = _bare(word)
    names = {name: _bare(name) for name in known}
    for resembles in (str.__eq__, _is_slip, _is_beginning):
        if found := [name for name, bare in names.items() if resembles(typed, bare)]:
            return found[0] if len(found) == 1 else None
    return None


def _bare(word: str) -> str:
    return word.lower().replace("-", "").replace("_", "").replace(" ", "")


def _is_beginning(typed: str, name: str) -> bool:
    return len(typed) >= 3 and name.startswith(typed)


def _is_slip(typed: str, name: str) -> bool:
    """One letter missing, added, wrong or out of place. A long word may miss or add two."""
    shorter = min(len(typed), len(name))
    if shorter < 3 or abs(len(typed) - len(name)) > 2:
        return False
    # `--cpus` is no slip for `--gpus`: it means another thing, which other tools do have.
    if ("cpu" in typed and "gpu" in name) or ("gpu" in typed and "cpu" in name):
        return False
    from difflib import SequenceMatcher

    shared = sum(block.size for block in SequenceMatcher(None, typed, name).get_matching_blocks())
    unshared = len(typed) + len(name) - 2 * shared
    if unshared != 2:
        return unshared < 2
    # Short words are often two letters apart by chance, as `tier` and `time` are.
    one_wrong = len(typed) == len(name) == 4 and sum(map(str.__ne__, typed, name)) == 1
    return shorter >= 5 or one_wrong or sorted(typed) == sorted(name)
