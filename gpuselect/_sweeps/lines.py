"""The lines of a list of jobs: reading them, checking them, and running them strictly."""

import bisect
import codecs
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuselect._base.errors import UsageError
from gpuselect._base.units import KIB, MIB
from gpuselect._commands.escapes import is_assignment, why_it_escapes
from gpuselect._commands.shell_lines import ShellCommand, commands_in

# Reading a list of jobs: one shell command a line.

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
    # By the number of the line on which each ends.
    commands: dict[int, str] = {}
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
            commands[number] = line.strip()
        if len(commands) > MOST_JOBS:
            raise UsageError(f"{name} has more than {MOST_JOBS:,} commands", "submit it in parts")
    if unfinished:
        raise UsageError(f"{name} ends in a backslash, so it may be cut short", "finish the line")
    if not commands:
        raise UsageError(f"{name} holds no command", "write one shell command a line")
    _check_lines(commands, name, has_claim)
    return list(commands.values())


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
        _check_lines(lines, "the commands", has_claim)
    return checked


def shell_for_lines() -> str:
    """Lists are usually written for bash, with `source` and the like."""
    return shutil.which("bash") or "/bin/sh"


# Looking at the lines of a list before they are queued. People often write them as in a script.

# These change only the shell that runs them.
_SETS_UP = re.compile(
    r"(cd|pushd|popd|export|unset|ulimit|umask|alias|module|ml|shopt|source|\.)( .*)?"
    r"|(conda|mamba|micromamba) (de)?activate\b.*"
)
_SOURCES = re.compile(r"(source|\.) ")
_MAY_BE_UNFINISHED = re.compile(
    r"(^|[;&|] *)(for|while|until|if|case|do|done|then|else|fi|esac)\b|[{(|&]$|^[})]|<<|['\"]"
)
# Each starts a shell. A list with more kinds of line than this was written by a program.
_MOST_SYNTAX_CHECKS = 100
_LOOKED_AT = 1000
_SYSTEM_FOLDER = re.compile(r"^(/usr)?/bin/")
_ENDING = r";?(\s+#.*)?$"


def _check_lines(lines: Mapping[int, str], name: str, has_claim: bool) -> None:
    """Refuse a line that leaves its claim, could fail unnoticed, or is meant for the later ones."""
    shapes: set[str] = set()
    syntax_checks, last_number = 0, max(lines)
    for number, line in lines.items():
        # A long list is mostly one line with different figures, which is looked at only once.
        if (shape := re.sub(r"[\d.]+", "0", line)) in shapes:
            continue
        shapes.add(shape)
        commands = commands_in(line)
        if syntax_checks < _MOST_SYNTAX_CHECKS and _MAY_BE_UNFINISHED.search(line):
            syntax_checks += 1
            if error := _syntax_error(line):
                raise UsageError(
                    f"line {number} of {name} is not a whole command ({error})",
                    "each line is a job with a shell of its own, so write a loop on one line, "
                    "or put it in a script",
                )
        if number != last_number and _only_sets_up(commands):
            raise UsageError(
                f"line {number} of {name} has no effect on the others, since each line is a "
                "job with a shell of its own; do it before you submit, or begin each line "
                f"with `{re.sub(_ENDING, '', line)[:200]} && `"
                + (" (to run a file as a job, write `bash FILE`)" if _SOURCES.match(line) else "")
            )
        words = [each.words for each in commands if each.words]
        if reason := why_it_escapes(words, has_claim, line) or why_not_judged(commands):
            raise UsageError(f"line {number} of {name}: {reason}")


def _syntax_error(line: str) -> str | None:
    """The body of a loop that spans lines would run as a job, with its variables empty."""
    shell = shell_for_lines()
    options = ["-O", "extglob"] if shell.endswith("bash") else []
    checked = subprocess.run(
        [shell, *options, "-n"], input=os.fsencode(line), capture_output=True, env={}, check=False
    )
    errors = re.findall(r"\d+: (.*)", os.fsdecode(checked.stderr))
    return errors[0] if errors else None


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
        text = _text(words)
        if text and not (is_nested or _SETS_UP.fullmatch(text) or words[0] == "set"):
            name = next(itertools.dropwhile(is_assignment, words))
            return name if re.fullmatch(r"[\w./~+-]+", name) else None
    return None


# Running a line as under `bash -e -o pipefail`, with two things that bash has no option for.
#
# A command that was only cut off, as in `yes | head -1`, is no failure. And a command in the
# background is waited for, and its failure counts.

# Every account can read a program's arguments, but only the owner its environment.
_SCRIPT_VARIABLE = "GPUSELECT_LINE"
_LOADER = f'eval "unset {_SCRIPT_VARIABLE}; ${_SCRIPT_VARIABLE}"'
# Under -c, bash forgets a background pipeline that has ended, except for its last command's status.
# While it runs a script, it remembers all of them.
_LOADER_AS_SCRIPT = f"""exec "$BASH" <(echo '{_LOADER}')"""
# A line of only these is one program with its arguments, which `ps` shows in any case.
_PLAIN = re.compile(r"[\w ./:,+=@%-]+")
_PIPE_OPERATORS = {"|", "|&"}

# Python exits with 1 or 120 when it is cut off, just as when it crashes. So each writer is given a
# `cat` to write through, which dies of SIGPIPE, with 141, exactly if the writer was cut off.
_PIPES = """\
__gpuselect_writer() {
    local IFS=' '
    case "$*" in "141 141" | "141 1 141" | "141 120 141" | "141 141 141") exit 0;; esac
    exit $(($# > 2 ? $2 : $1))
}
"""
# `command -p cat` would do, but before bash 5.1 it turns that 141 into 1.
_CAT = shutil.which("cat", path=os.defpath) or "cat"
_WRITER = """ ( builtin trap '__gpuselect_writer $? "${PIPESTATUS[@]}"' EXIT; """

# Each subshell has its own list of PIDs. A bare `wait` would hide every failure. The line's own
# trap for EXIT comes before the waiting, since it may be what ends a server.
_BACKGROUND = """\
__gpuselect_started() {
    __gpuselect_pids[BASHPID]+=" $! "
    builtin trap __gpuselect_exit EXIT
}
__gpuselect_exit() {
    local status=$?
    (exit $status) && :
    eval "${__gpuselect_traps[BASHPID]-}"
    [ $status != 0 ] || __gpuselect_wait || exit $?
}
trap() {
    local IFS=' '
    builtin trap "$@" || return
    [ "${1-}" != -- ] || shift
    if [[ " ${*:2} " =~ \\ (EXIT|0)\\  && $1 != -[lp] ]]; then
        __gpuselect_traps[BASHPID]=${1#-}
        builtin trap __gpuselect_exit EXIT
    fi
}
__gpuselect_wait() {
    local IFS=' ' pid status=0
    for pid in ${__gpuselect_pids[BASHPID]-}; do
        builtin wait $pid || case $? in EXCUSED) ;; *) status=$?;; esac
    done
    __gpuselect_pids[BASHPID]=
    return $status
}
wait() {
    [ $# != 0 ] || { __gpuselect_wait; return $?; }
    local pids=${__gpuselect_pids[BASHPID]-}
    __gpuselect_pids[BASHPID]=${pids/ ${!#} /}
    builtin wait "$@"
}
disown() { :; }
"""
_KILLS = re.compile(r"\b(p?kill|killall)(?![-.\w])")
# SIGHUP, SIGINT, SIGPIPE and SIGTERM.
_KILLED = "129 | 130 | 141 | 143"
# SIGKILL is also how the kernel ends a training when the host's memory is full.
_SENDS_SIGKILL = re.compile(rf"{_KILLS.pattern}[^;&|]* (-[sn] +|--signal[ =]|-)(9|(SIG)?KILL)\b")

# `conda activate` is a shell function, which a new bash lacks. The program prints it on request.
_HOOKS = {
    "conda": '"${CONDA_EXE:-conda}" shell.bash hook',
    "mamba": '"${MAMBA_EXE:-mamba}" shell hook --shell bash',
    "micromamba": '"${MAMBA_EXE:-micromamba}" shell hook --shell bash',
}
_ACTIVATES = re.compile(rf"\b({'|'.join(_HOOKS)})\s+activate\b")


def command_for(line: str, shell: str) -> tuple[list[str], dict[str, str]]:
    """The command that runs this line, and the variables that it needs."""
    if _PLAIN.fullmatch(line) and not (is_assignment(line) or _ACTIVATES.search(line)):
        return [shell, "-c", line], {}
    if not shell.endswith("bash"):
        return [shell, "-c", _LOADER], {_SCRIPT_VARIABLE: f"set -e; {line}"}
    commands = commands_in(line)
    has_background = any(each.operator == "&" for each in commands)
    loader = _LOADER_AS_SCRIPT if has_background else _LOADER
    return [shell, "-c", loader], {_SCRIPT_VARIABLE: _for_bash(line, commands)}


def why_not_judged(commands: Sequence[ShellCommand]) -> str | None:
    """Why a failure in the background of this line would go unnoticed, and the remedy."""
    is_detached = any(each.is_nested and each.operator == "&" for each in commands)
    if is_detached and "wait" not in _programs(commands):
        return (
            "a command that is put in the background inside parentheses could fail unnoticed; "
            "put the & after the parentheses"
        )
    return None


def _programs(commands: Sequence[ShellCommand]) -> set[str]:
    return {word.rpartition("/")[2] for each in commands for word in each.words[:1]}


def _for_bash(line: str, commands: Sequence[ShellCommand]) -> str:
    operators, kills = {each.operator for each in commands}, bool(_KILLS.search(line))
    setup = list(map(_hook_loader, dict.fromkeys(_ACTIVATES.findall(line))))
    if operators & _PIPE_OPERATORS:
        setup.append(_PIPES)
    if "&" in operators:
        # What the line itself kills has not failed. Bash forgets what `wait -n` has reported.
        excused = [_KILLED] * kills + ["137"] * bool(_SENDS_SIGKILL.search(line))
        excused += ["127"] * any(each.words[:2] == ["wait", "-n"] for each in commands)
        setup.append(_BACKGROUND.replace("EXCUSED", " | ".join(["0", *excused])))
    parts, done = [], 0
    for at, replaced, text in sorted(_edits(commands, kills), key=lambda edit: edit[0]):
        parts += [line[done:at], text]
        done = at + replaced
    return "".join([*setup, "set -e -o pipefail; ", *parts, line[done:]])


def _edits(commands: Sequence[ShellCommand], kills: bool) -> Iterator[tuple[int, int, str]]:
    """Each has its place in the line, how many characters it replaces, and the new text."""
    by_start = sorted(commands, key=lambda each: each.start)
    # By the start of each command that writes to a pipe, the command that reads from it.
    readers: dict[int, ShellCommand] = {}
    for writer in (each for each in commands if each.operator in _PIPE_OPERATORS):
        at = bisect.bisect(by_start, writer.end, key=lambda each: each.start)
        if at < len(by_start):
            readers[writer.start] = by_start[at]
    piped = readers.keys() | {each.start for each in readers.values()}
    has_background = any(each.operator == "&" for each in commands)
    for command in commands:
        last = command
        while kills and last.start in readers:
            last = readers[last.start]
        # In a further subshell, `jobs` would list nothing, and `kill %1` would miss the command.
        is_left_alone = command.words[:1] == ["jobs"] or last.operator == "&"
        is_writer = command.operator in _PIPE_OPERATORS and not is_left_alone
        if is_writer:
            yield command.start, 0, _WRITER
        if has_background and command.start in piped and not command.words:
            # A loop in a pipeline runs its trap for EXIT only if it stands in parentheses.
            yield command.start, 0, "( "
            # At the end of a line, a comment may stand before this place.
            yield command.end, 0, " )" if command.operator.strip() else "\n)"
        if is_writer:
            # `tail -f` sees by itself that its reader has gone, which a `cat` would hide from it.
            is_direct = _programs([command]) == {"tail"} and command.operator == "|"
            through = "" if is_direct else f"{command.operator} {_CAT}"
            yield command.end, len(command.operator), f"{through} ) |"
        elif command.operator == "&":
            yield command.end, 1, "& __gpuselect_started; "


def _hook_loader(program: str) -> str:
    """A function that loads the real one. If that fails, the job must not go on without it."""
    load = f'unset -f {program}; eval "$({_HOOKS[program]})" && {program} "$@" || exit'
    return f"declare -F {program} >/dev/null || {program}() {{ {load}; }}; "
