"""Looking at the lines of a list before they are queued. People often write them as in a script."""

import itertools
import re
from collections.abc import Sequence

from gpuselect._errors import UsageError
from gpuselect._jobs.escapes import why_it_escapes
from gpuselect._jobs.shell_syntax import ShellCommand, commands_in, is_assignment
from gpuselect._sweeps.strict_shell import why_not_judged

# These change only the shell that runs them.
_SETS_UP = re.compile(
    r"(cd|pushd|popd|export|unset|ulimit|umask|alias|module|ml|shopt|source|\.)( .*)?"
    r"|(conda|mamba|micromamba) (de)?activate\b.*"
)
_SOURCES = re.compile(r"(source|\.) ")
_LOOKED_AT = 1000
_SYSTEM_FOLDER = re.compile(r"^(/usr)?/bin/")
_ENDING = r";?(\s+#.*)?$"


def check_lines(lines: Sequence[str], numbers: Sequence[int], name: str, has_claim: bool) -> None:
    """Refuse a line that leaves its claim, could fail unnoticed, or is meant for the later ones."""
    shapes: set[str] = set()
    for line, number in zip(lines, numbers, strict=True):
        # A long list is mostly one line with different figures, which is looked at only once.
        if (shape := re.sub(r"[\d.]+", "0", line)) in shapes:
            continue
        shapes.add(shape)
        commands = commands_in(line)
        if number != numbers[-1] and _only_sets_up(commands):
            raise UsageError(
                f"line {number} of {name} has no effect on the others, since each line is a "
                "job with a shell of its own; do it before you submit, or begin each line "
                f"with `{re.sub(_ENDING, '', line)[:200]} && `"
                + (" (to run a file as a job, write `bash FILE`)" if _SOURCES.match(line) else "")
            )
        words = [each.words for each in commands if each.words]
        if reason := why_it_escapes(words, has_claim) or why_not_judged(commands):
            raise UsageError(f"line {number} of {name}: {reason}")


def _only_sets_up(commands: Sequence[ShellCommand]) -> bool:
    """The commands in a `$(...)` only give a value. A loop or a subshell has no words."""
    outermost = [each.words for each in commands if not each.is_nested]
    texts = map(_text, outermost)
    return bool(outermost) and all(outermost) and all(not t or _SETS_UP.fullmatch(t) for t in texts)


def _text(words: Sequence[str]) -> str:
    """A command's program and arguments, without the variables that are set before it."""
    return _SYSTEM_FOLDER.sub("", " ".join(itertools.dropwhile(is_assignment, words)))


def program_of(line: str) -> str | None:
    """The first program that a line runs, beyond setting things up. It has no arguments in it."""
    for words, *_, is_nested in commands_in(line[:_LOOKED_AT]):
        if (
            not is_nested
            and (text := _text(words))
            and not _SETS_UP.fullmatch(text)
            and words[0] != "set"
        ):
            name = next(itertools.dropwhile(is_assignment, words))
            return name if re.fullmatch(r"[\w./~+-]+", name) else None
    return None
