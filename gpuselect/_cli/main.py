"""Choosing the command, and turning errors into one line and an exit status."""

import argparse
import atexit
import contextlib
import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from gpuselect import __version__
from gpuselect._base.config import has_unfinished_jobs
from gpuselect._base.errors import GpuSelectError, UsageError
from gpuselect._base.messages import nearest, say
from gpuselect._cli.flags import OutputError, Parser, Subcommand, add_machine_flags, prepare_streams

# What --hosts runs on each host.
_AGENT_COMMAND = "_agent"
# The commands whose output a shell evaluates.
_EVALUATED = ("env", "release", "reserve")


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        # The process need not search its objects for garbage as it ends.
        atexit.register(gc.freeze)
    # `gpuselect status | head` ends quietly, as other commands do.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    prepare_streams()
    name, rest = "", list(sys.argv[1:] if arguments is None else arguments)
    if rest == [_AGENT_COMMAND]:
        from gpuselect._cli.hosts import run_agent

        return run_agent()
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
        from gpuselect._cli.shell import syntax_in
        from gpuselect._commands.hook import failure

        # `eval "$(...)"` does not see our exit status, so the output itself must fail. Without its
        # claim, a script would go on with every GPU in sight.
        with contextlib.suppress(OutputError):
            print(failure(status, syntax_in(rest), name != "release"), end="", flush=True)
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
    if command.separate:
        arguments = command.separate(arguments, parser)
    options = parser.parse_args(arguments)
    # `cancel` goes first, so that it does not start the very jobs that it is to withdraw.
    if name != "cancel":
        _resume_submitted_jobs()
    status = command.run(options)
    if name == "cancel":
        _resume_submitted_jobs()
    return status


def _resume_submitted_jobs() -> None:
    """With no daemon to do it, every command restarts a dispatcher that has been killed."""
    if has_unfinished_jobs():
        from gpuselect._sweeps.wake import revive_dispatchers

        revive_dispatchers()


# The commands, grouped by what people want to do. Each has the module here that holds it, and its
# line in --help. Only the module of the command that is run gets imported.
_GROUPS: dict[str, dict[str, tuple[str, str]]] = {
    "run something on a GPU": {
        "run": ("run", "wait for GPUs, then run a command on them"),
        "pick": ("pick", "show which GPUs a request would get, and why"),
    },
    "run a sweep in the background": {
        "submit": ("submit", "queue a command, or a list of them, with logs and retries"),
        "jobs": ("jobs", "list your submitted jobs"),
        "logs": ("jobs", "print a submitted job's output"),
        "wait": ("jobs", "wait for submitted jobs, with a progress bar"),
        "retry": ("submit", "queue ended jobs again"),
        "update": ("submit", "change submitted jobs, or hold them"),
        "clean": ("submit", "delete ended jobs, with their logs"),
    },
    "hold GPUs for a shell, or for later": {
        "env": ("shell", "claim GPUs for as long as this shell lives"),
        "reserve": ("shell", "claim GPUs for a stated time"),
        "release": ("shell", "give back a claim or a reservation, or end a drain"),
    },
    "stop or pause a job": {
        "cancel": ("stopping", "withdraw requests, and end jobs with all their processes"),
        "pause": ("stopping", "move a job off its GPUs, with no work lost"),
        "resume": ("stopping", "bring a paused job back"),
    },
    "give each rank of a parallel job its GPU": {
        "mpirun": ("mpirun", "start an MPI job, and report each rank's memory"),
        "bind": ("bind", "pin one rank under any launcher, such as srun"),
    },
    "see what is going on": {
        "status": ("status", "who holds each GPU, and who waits"),
        "history": ("history", "past claims, and GPU-hours by user"),
        "query": ("pick", "every property of each GPU"),
    },
    "set up and look after the machine": {
        "doctor": ("doctor", "check the driver, the GPUs and the settings"),
        "drain": ("drain", "take GPUs out of service, now or later"),
        "metrics": ("metrics", "print metrics for Prometheus"),
        "completion": ("main", "print the completion script for a shell"),
    },
}
COMMANDS = {name: row for group in _GROUPS.values() for name, row in group.items()}

# What other tools call each command.
_SYNONYMS = {
    "cancel": "kill stop abort terminate end rm remove delete del scancel qdel",
    "jobs": "ls list queue squeue qstat",
    "status": "ps top show who watch smi sinfo",
    "submit": "sbatch qsub batch enqueue sweep",
    "run": "exec start srun",
    "logs": "tail cat output",
    "retry": "rerun requeue resubmit",
    "update": "edit change modify hold stash scontrol qalter qhold",
    "clean": "purge prune gc",
    "pause": "suspend",
    "resume": "continue unpause",
    "release": "free unlock undrain uncordon",
    "history": "usage sacct",
    "mpirun": "mpiexec",
    "doctor": "check",
    "drain": "maintenance cordon offline",
}

_EXAMPLES = """\
examples:
  gpuselect                                  who holds and uses each GPU
  gpuselect run -- python train.py           run on the best free GPU
  gpuselect run --memory 20G -- ./sweep.sh   share a GPU
  gpuselect submit -f jobs.txt               run a list in the background
  eval "$(gpuselect env -g 2)"               claim two for this shell
  gpuselect mpirun -n 4 ./app                one GPU for each rank

Each command has its own --help."""


class _TopParser(Parser):
    def format_help(self) -> str:
        """argparse would list the commands in one long column."""
        width = max(map(len, COMMANDS))
        parts = ["usage: gpuselect [-h] [-V] COMMAND ...", str(self.description)]
        for purpose, group in _GROUPS.items():
            rows = (f"    {name:{width}}  {summary}" for name, (_, summary) in group.items())
            parts.append("\n".join([f"{purpose}:", *rows]))
        return "\n\n".join([*parts, _EXAMPLES]) + "\n"


def command_meant_by(word: str) -> str | None:
    synonyms = (name for name in COMMANDS if word.lower() in _SYNONYMS.get(name, "").split())
    return next(synonyms, None) or nearest(word, COMMANDS)


def load(name: str) -> Subcommand:
    module, _ = COMMANDS[name]
    command: Subcommand = import_module(f"gpuselect._cli.{module}").SUBCOMMANDS[name]
    return command


def parser_for(name: str) -> Parser:
    return _fill(Parser(prog=f"gpuselect {name}"), name)


def top_parser() -> Parser:
    """The parser of all commands, for --help and shell completion."""
    parser = _TopParser(
        prog="gpuselect",
        description="Pick the best GPUs, claim them against collisions, and pin work to them.",
    )
    parser.add_argument("-V", "--version", action="version", version=f"gpuselect {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", prog="gpuselect", parser_class=Parser)
    for name, (_, summary) in COMMANDS.items():
        _fill(subparsers.add_parser(name, help=summary), name)
    return parser


def _fill(parser: Parser, name: str) -> Parser:
    command = load(name)
    text, _, examples = command.help.partition("\nexamples:")
    summary, _, parser.epilog = text.partition("\n\n")
    parser.description = f"{summary.strip()}\n\nexamples:{examples}"
    command.add_arguments(parser)
    parser.usage = " ".join(["%(prog)s [FLAGS]", *parser.operands()])
    add_machine_flags(parser)
    return parser


# gpuselect completion

_COMPLETION_HELP = """\
Print the script that completes commands and flags in a shell.

examples:
  eval "$(gpuselect completion bash)"
  gpuselect completion zsh > ~/.zfunc/_gpuselect
  gpuselect completion fish > ~/.config/fish/completions/gpuselect.fish
"""


def _add_completion_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell")


def _completion_command(options: argparse.Namespace) -> int:
    import shtab

    print(shtab.complete(top_parser(), options.shell))
    return 0


SUBCOMMANDS = {
    "completion": Subcommand(_COMPLETION_HELP, _add_completion_arguments, _completion_command)
}
