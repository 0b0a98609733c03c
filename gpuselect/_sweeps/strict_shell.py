"""Running a line as under `bash -e -o pipefail`, with two things that bash has no option for.

A command that was only cut off, as in `yes | head -1`, is no failure. And a command in the
background is waited for, and its failure counts.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence

from gpuselect._jobs.shell_syntax import ShellCommand, commands_in, is_assignment

# Every account can read a program's arguments, but only the owner its environment.
_SCRIPT_VARIABLE = "GPUSELECT_LINE"
_LOADER = f'eval "unset {_SCRIPT_VARIABLE}; ${_SCRIPT_VARIABLE}"'
# Under -c, bash forgets a background pipeline that has ended, except for its last command's status.
# While it runs a script, it remembers all of them.
_LOADER_AS_SCRIPT = f"""exec "$BASH" <(echo '{_LOADER}')"""
# A line of only these is one program with its arguments, which `ps` shows in any case.
_PLAIN = re.compile(r"[\w ./:,+=@%-]+")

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
_KILLS = re.compile(r"\b(p?kill|killall)\s")
# SIGHUP, SIGINT, SIGKILL and SIGTERM.
_KILLED = "129 | 130 | 137 | 143"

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
    operators = {each.operator for each in commands}
    setup = list(map(_hook_loader, dict.fromkeys(_ACTIVATES.findall(line))))
    if operators & {"|", "|&"}:
        setup.append(_PIPES)
    if "&" in operators:
        # What the line itself kills has not failed. Bash forgets what `wait -n` has reported.
        excused = [_KILLED] * bool(_KILLS.search(line))
        excused += ["127"] * any(each.words[:2] == ["wait", "-n"] for each in commands)
        setup.append(_BACKGROUND.replace("EXCUSED", " | ".join(["0", *excused])))
    parts, done = [], 0
    for at, replaced, text in sorted(_edits(commands), key=lambda edit: edit[0]):
        parts += [line[done:at], text]
        done = at + replaced
    return "".join([*setup, "set -e -o pipefail; ", *parts, line[done:]])


def _edits(commands: Sequence[ShellCommand]) -> Iterator[tuple[int, int, str]]:
    """Each has its place in the line, how many characters it replaces, and the new text."""
    for command in commands:
        if command.operator in ("|", "|&"):
            # `tail -f` sees by itself that its reader has gone, which a `cat` would hide from it.
            is_direct = _programs([command]) == {"tail"} and command.operator == "|"
            through = "" if is_direct else f"{command.operator} {_CAT}"
            yield command.start, 0, _WRITER
            yield command.end, len(command.operator), f"{through} ) |"
        elif command.operator == "&":
            yield command.end, 1, "& __gpuselect_started; "


def _hook_loader(program: str) -> str:
    """A function that loads the real one. If that fails, the job must not go on without it."""
    load = f'unset -f {program}; eval "$({_HOOKS[program]})" && {program} "$@" || exit'
    return f"declare -F {program} >/dev/null || {program}() {{ {load}; }}; "
