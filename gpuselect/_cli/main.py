"""Choosing the command, and turning errors into one line and an exit status."""

import contextlib
import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from gpuselect._cli.commands import COMMANDS, command_meant_by, load, parser_for, top_parser
from gpuselect._cli.streams import OutputError, prepare_streams
from gpuselect._errors import GpuSelectError, UsageError
from gpuselect._messages import say
from gpuselect._sweeps.location import has_unfinished_jobs

# What --hosts runs on each host.
_AGENT_COMMAND = "_agent"
# The commands whose output a shell evaluates.
_EVALUATED = ("env", "release", "reserve")


def main(arguments: Sequence[str] | None = None) -> int:
    # Imports make many objects and no garbage, so collecting during them only delays the job.
    gc.set_threshold(50_000)
    # `gpuselect status | head` ends quietly, as other commands do.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    prepare_streams()
    name, rest = "", list(sys.argv[1:] if arguments is None else arguments)
    if rest == [_AGENT_COMMAND]:
        return int(import_module("gpuselect._cli.hosts.agent").main())
    try:
        try:
            name, rest = _split(rest)
            if name in _EVALUATED:
                # These signals would end the process silently, and could leave a claim behind
                # that the shell never heard of. As exceptions they release it and say so.
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                signal.signal(signal.SIGPIPE, signal.SIG_IGN)
            status = _run(name, rest)
        finally:
            sys.stdout.flush()
    except GpuSelectError as error:
        say(str(error))
        status = error._exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    if status and name in _EVALUATED and not sys.stdout.isatty():
        from gpuselect._cli.shell_flags import syntax_in
        from gpuselect._jobs.shell import failure

        # `eval "$(...)"` does not see our exit status, so the output itself must fail. Without its
        # claim, a script would go on with every GPU in sight.
        with contextlib.suppress(OutputError):
            print(failure(status, syntax_in(rest), name != "release"), end="", flush=True)
    if arguments is None:
        # The process ends now, and need not search its objects for garbage first.
        gc.freeze()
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
        meant = command_meant_by(word)
        hint = f"did you mean {meant!r}? See" if meant else "see"
        raise UsageError(f"{word!r} is not a command", f"{hint} `gpuselect --help`")
    return word, arguments[:at] + arguments[at + 1 :]


def _run(name: str, arguments: list[str]) -> int:
    command, parser = load(name), parser_for(name)
    if hasattr(command, "separate"):
        arguments = command.separate(arguments, parser)
    options = parser.parse_args(arguments)
    # `cancel` goes first, so that it does not start the very jobs that it is to withdraw.
    if name != "cancel":
        _resume_submitted_jobs()
    status: int = command.main(options)
    if name == "cancel":
        _resume_submitted_jobs()
    return status


def _resume_submitted_jobs() -> None:
    """With no daemon to do it, every command restarts a dispatcher that has been killed."""
    if has_unfinished_jobs():
        from gpuselect._sweeps.wake import revive_dispatchers

        revive_dispatchers()
