"""Choosing the command, and turning errors into one line and an exit status."""

import gc
import signal
import sys
from collections.abc import Sequence

from gpuselect._cli.commands import COMMANDS, load, parser_for, top_parser
from gpuselect._errors import GpuSelectError, UsageError
from gpuselect._messages import say

_EVALUATED = ("env", "release", "reserve")


def main(arguments: Sequence[str] | None = None) -> int:
    # Imports make many objects and no garbage, and collecting among them delays every job.
    gc.set_threshold(50_000)
    # `gpuselect status | head` ends quietly, as other commands do.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    name, rest = "", list(sys.argv[1:] if arguments is None else arguments)
    try:
        name, rest = _split(rest)
        if name in _EVALUATED:
            # Under `timeout`, a silent end would leave `eval` nothing to fail on.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        status = _run(name, rest)
    except GpuSelectError as error:
        say(str(error))
        status = error._exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    if status and name in _EVALUATED:
        from gpuselect._jobs.shell import failure

        # `eval "$(...)"` sees only the output, never the status.
        print(failure(status), end="")
    return status


def _split(arguments: list[str]) -> tuple[str, list[str]]:
    """The command and its arguments. --machine and --backend may stand before it."""
    at = 0
    while at < len(arguments) and arguments[at].partition("=")[0] in ("--machine", "--backend"):
        at += 1 if "=" in arguments[at] else 2
    word = arguments[at] if at < len(arguments) else "-"
    if word in ("-h", "--help", "-V", "--version", "help"):
        top_parser().parse_args([*arguments[at + 1 :], "--help"] if word == "help" else [word])
    if word.startswith("-"):
        return "status", arguments
    if word not in COMMANDS:
        from difflib import get_close_matches

        nearest = get_close_matches(word, COMMANDS, n=1, cutoff=0)[0]
        raise UsageError(
            f"{word!r} is not a command; did you mean {nearest!r}? See gpuselect --help"
        )
    return word, arguments[:at] + arguments[at + 1 :]


def _run(name: str, arguments: list[str]) -> int:
    command, parser = load(name), parser_for(name)
    if hasattr(command, "separate"):
        arguments = command.separate(arguments, parser)
    options = parser.parse_args(arguments)
    status: int = command.main(options)
    return status
