"""Reading a list of jobs: one shell command a line."""

import codecs
import os
import shutil
import sys
from collections.abc import Iterable

from gpuselect._errors import UsageError
from gpuselect._sweeps.lines import check_lines
from gpuselect._units import KIB, MIB

MOST_JOBS = 100_000
_LARGEST_LIST = 32 * MIB
# Linux allows one argument of a program 128 KiB, and the line is one argument of the shell.
_LONGEST_LINE = 100 * KIB


def read_list(path: str, has_claim: bool = True) -> list[str]:
    """The commands in a file, or on stdin for `-`."""
    name = "stdin" if path == "-" else path
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            return parse_list(file.read(_LARGEST_LIST + 1), name, has_claim)
    except (OSError, AttributeError) as error:
        cause = getattr(error, "strerror", "it is closed")
        raise UsageError(
            f"cannot read {name}: {cause}", "give -f a file with one command a line"
        ) from None


def parse_list(content: bytes, name: str, has_claim: bool = True) -> list[str]:
    """Blank lines and comments are skipped, and a backslash continues a line, as in a script."""
    if len(content) > _LARGEST_LIST:
        raise UsageError(f"{name} is larger than 32 MiB", "submit it in parts")
    if b"\0" in content:
        raise UsageError(f"{name} is binary or UTF-16", "save it as UTF-8 text")
    commands: list[str] = []
    numbers: list[int] = []
    unfinished = ""
    for number, raw in enumerate(content.splitlines(), 1):
        # Lists that were joined with `cat` have a byte-order mark in the middle too.
        line = os.fsdecode(raw.removeprefix(codecs.BOM_UTF8)).rstrip()
        if line.lstrip().startswith("#"):
            continue
        if len(unfinished) + len(raw) > _LONGEST_LINE:
            raise UsageError(f"line {number} of {name} is over 100 KiB", "put that job in a script")
        line = unfinished + line
        is_continued = (len(line) - len(line.rstrip("\\"))) % 2
        unfinished = line[:-1] if is_continued else ""
        if line and not is_continued:
            commands.append(line.strip())
            numbers.append(number)
        if len(commands) > MOST_JOBS:
            raise UsageError(f"{name} has more than {MOST_JOBS:,} commands", "submit it in parts")
    if unfinished:
        raise UsageError(f"{name} ends in a backslash, so it may be cut short", "finish the line")
    if not commands:
        raise UsageError(f"{name} holds no command", "write one shell command a line")
    check_lines(commands, numbers, name, has_claim)
    return commands


def check_commands(
    commands: Iterable[str | list[str]], has_claim: bool = True
) -> list[str | list[str]]:
    """For commands that Python code gives. They have the limits of a list in a file."""
    checked: list[str | list[str]] = []
    size = 0
    for number, command in enumerate(commands, 1):
        parts = [command.strip()] if isinstance(command, str) else command
        if not (parts and parts[0]):
            raise UsageError(f"command {number} is empty", "give a shell line or a list of words")
        if any("\0" in part for part in parts):
            raise UsageError(f"command {number} has a NUL character, which no program can be given")
        lengths = [len(os.fsencode(part)) for part in parts]
        if max(lengths) > _LONGEST_LINE:
            raise UsageError(f"command {number} is over 100 KiB", "put that job in a script")
        if number > MOST_JOBS or (size := size + sum(lengths)) > _LARGEST_LIST:
            raise UsageError(f"that is over {MOST_JOBS:,} commands or 32 MiB", "submit it in parts")
        checked.append(parts[0] if isinstance(command, str) else command)
    if not checked:
        raise UsageError("there is no command to submit", "give at least one")
    if lines := {at: each for at, each in enumerate(checked, 1) if isinstance(each, str)}:
        check_lines(list(lines.values()), list(lines), "the commands", has_claim)
    return checked


def shell_for_lines() -> str:
    """Lists are usually written for bash, with `source` and the like."""
    return shutil.which("bash") or "/bin/sh"
