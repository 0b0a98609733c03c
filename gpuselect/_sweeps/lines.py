"""The lines of a list, as people write them: with pipes, with conda, and as if in a script."""

import itertools
import re
from collections.abc import Sequence

from gpuselect._errors import UsageError
from gpuselect._jobs.escapes import why_it_escapes
from gpuselect._jobs.shell_syntax import Pipeline, is_assignment, pipelines
from gpuselect._messages import say

# These change only the shell that runs them.
_SETS_UP = re.compile(
    r"(cd|pushd|popd|export|unset|ulimit|umask|alias|module|ml)( .*)?"
    r"|(conda|mamba|micromamba) (de)?activate\b.*|(source|\.) (\S*/)?activate\b.*"
)
# These may be meant for the later lines, but a list that has them can still be right.
_MAY_SET_UP = re.compile(r"(set|shopt|source|\.) .*")
_MOST_WARNINGS = 3
_LOOKED_AT = 1000
_SYSTEM_FOLDER = re.compile(r"^(/usr)?/bin/")
_ENDING = r";?(\s+#.*)?$"

# These read all of their input, so the program before them is never cut off.
_READS_ALL = re.compile(r"(tee|cat|tail|ts|gzip|pigz|bzip2|xz|zstd)( .*)?")
# These may stop reading early, and Python then exits with an error of its own.
_STOPS_READING = re.compile(r"head\b.*|[ef]?grep\b.* -\w*[qml].*|sed\b.*q.*|awk\b.*exit.*")
# For these, a status other than 0 usually means only that they found nothing, or a difference.
_ONLY_LOOKS = re.compile(r"([efz]?grep|rg|pgrep|ls|find|diff|cmp)( .*)?")
# Quotes can hide another pipe, as in "$(ls | head -1)".
_HIDES_PIPE = re.compile(r"(\$\(|`).*\|")
_KILLED_BY_SIGPIPE = 141

# `conda activate` is a shell function, which a new bash lacks. The program prints it on request.
_HOOKS = {
    "conda": '"${CONDA_EXE:-conda}" shell.bash hook',
    "mamba": '"${MAMBA_EXE:-mamba}" shell hook --shell bash',
    "micromamba": '"${MAMBA_EXE:-micromamba}" shell hook --shell bash',
}
_ACTIVATES = re.compile(rf"\b({'|'.join(_HOOKS)})\s+activate\b")


def check_lines(lines: Sequence[str], numbers: Sequence[int], name: str, has_claim: bool) -> None:
    """Refuse a line that leaves its claim, or can only be meant for the later ones."""
    warnings: dict[str, int] = {}
    shapes: set[str] = set()
    for line, number in zip(lines, numbers, strict=True):
        # A long list is mostly one line with different figures, which is looked at only once.
        if (shape := re.sub(r"[\d.]+", "0", line)) in shapes:
            continue
        shapes.add(shape)
        parts = pipelines(line)
        commands = [_text(each) for part in parts if not part.is_nested for each in part.commands]
        if number != numbers[-1] and commands:
            if all(not each or _SETS_UP.fullmatch(each) for each in commands):
                raise UsageError(
                    f"line {number} of {name} has no effect on the others, since each line is a "
                    "job with a shell of its own; do it before you submit, or begin each line "
                    f"with `{re.sub(_ENDING, '', line)[:200]} && `"
                )
            if all(map(_MAY_SET_UP.fullmatch, commands)):
                warnings.setdefault(
                    "it has no effect on the others, which are separate jobs", number
                )
        if reason := why_it_escapes([each for part in parts for each in part.commands], has_claim):
            raise UsageError(f"line {number} of {name}: {reason}")
    for warning, number in list(warnings.items())[:_MOST_WARNINGS]:
        say(f"line {number} of {name}: {warning}")


def command_for(line: str, shell: str) -> list[str]:
    if not shell.endswith("bash"):
        return [shell, "-c", line]
    loaders = "".join(map(_hook_loader, dict.fromkeys(_ACTIVATES.findall(line))))
    return [shell, "-c", loaders + _failing_with_its_pipes(line)]


def _hook_loader(program: str) -> str:
    """A function that loads the real one. If that fails, the job must not go on without it."""
    load = f'unset -f {program}; eval "$({_HOOKS[program]})"; {program} "$@" || exit'
    return f"declare -F {program} >/dev/null || {program}() {{ {load}; }}; "


def _failing_with_its_pipes(line: str) -> str:
    """Bash goes by the last command of a pipe, so `train | tee log` would hide a crash.

    Its option `pipefail` mends that, but would also fail `yes | head -1 && train`. Where it is not
    safe, the statuses of the line's last pipe are checked once the line has run.
    """
    if "|" not in line or "pipefail" in line:
        return line
    parts = pipelines(line)
    if any(len(part.commands) > 1 for part in parts) and all(map(_suits_pipefail, parts)):
        return f"set -o pipefail; {line}"
    commands = [_text(each) for part in parts[-1:] for each in part.commands]
    judged = [
        # In the check, $1 is the line's status, and those of the pipe's commands follow.
        f"${{{at + 2}}}"
        for at, command in enumerate(commands[:-1])
        if not _ONLY_LOOKS.fullmatch(command)
        and not any(map(_STOPS_READING.fullmatch, commands[at + 1 :]))
    ]
    if not judged or not all(commands) or commands[0].startswith("!"):
        return line
    return (
        f'{line}\nset -- $? "${{PIPESTATUS[@]}}"\n'
        f'[ "$1 $#" = "0 {len(commands) + 1}" ] || exit $1\n'
        f"for status in {' '.join(reversed(judged))}; do "
        f"case $status in 0|{_KILLED_BY_SIGPIPE}) ;; *) exit $status;; esac; done"
    )


def _suits_pipefail(pipeline: Pipeline) -> bool:
    commands = list(map(_text, pipeline.commands))
    return (
        all(map(_READS_ALL.fullmatch, commands[1:]))
        and not any(map(_ONLY_LOOKS.fullmatch, commands[:-1]))
        and not any(_HIDES_PIPE.search(word) for each in pipeline.commands for word in each)
    )


def _text(words: Sequence[str]) -> str:
    """A command's program and arguments, without the variables that are set before it."""
    return _SYSTEM_FOLDER.sub("", " ".join(itertools.dropwhile(is_assignment, words)))


def program_of(line: str) -> str | None:
    """The first program that a line runs, beyond setting things up. It has no arguments in it."""
    for part in pipelines(line[:_LOOKED_AT]):
        for words in () if part.is_nested else part.commands:
            if (text := _text(words)) and not (_SETS_UP.fullmatch(text) or _MAY_SET_UP.match(text)):
                name = next(itertools.dropwhile(is_assignment, words))
                return name if re.fullmatch(r"[\w./~+-]+", name) else None
    return None
