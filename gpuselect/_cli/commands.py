"""The commands and their parsers.

Each command is a module here with `add_arguments(parser)` and `main(options)`, and its docstring
is its help: a summary, notes that are shown last, and examples.
Only the one that is run gets imported.
"""

import argparse
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from gpuselect._errors import UsageError
from gpuselect._messages import nearest

# The commands with their lines in --help, grouped by what people want to do.
_GROUPS: dict[str, dict[str, str]] = {
    "run something on a GPU": {
        "run": "wait for GPUs, then run a command on them",
        "pick": "show which GPUs a request would get, and why",
    },
    "run a sweep in the background": {
        "submit": "queue a command, or a list of them, with logs and retries",
        "jobs": "list your submitted jobs",
        "logs": "print a submitted job's output",
        "wait": "wait for submitted jobs, with a progress bar",
        "retry": "queue ended jobs again",
        "update": "change submitted jobs, or hold them",
        "clean": "delete ended jobs, with their logs",
    },
    "hold GPUs for a shell, or for later": {
        "env": "claim GPUs for as long as this shell lives",
        "reserve": "claim GPUs for a stated time",
        "release": "give back a claim or a reservation, or end a drain",
    },
    "stop or pause a job": {
        "cancel": "withdraw requests, and end jobs with all their processes",
        "pause": "move a job off its GPUs, with no work lost",
        "resume": "bring a paused job back",
    },
    "give each rank of a parallel job its GPU": {
        "mpirun": "start an MPI job, and report each rank's memory",
        "bind": "pin one rank under any launcher, such as srun",
    },
    "see what is going on": {
        "status": "who holds each GPU, and who waits",
        "history": "past claims, and GPU-hours by user",
        "query": "every property of each GPU",
    },
    "set up and look after the machine": {
        "doctor": "check the driver, the GPUs and the settings",
        "drain": "take GPUs out of service, now or later",
        "metrics": "print metrics for Prometheus",
        "completion": "print the completion script for a shell",
    },
}
COMMANDS = {name: summary for group in _GROUPS.values() for name, summary in group.items()}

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


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(**settings, formatter_class=formatter, allow_abbrev=False)
        self._positionals.title, self._optionals.title = "arguments", "common flags"

    def error(self, message: str) -> NoReturn:
        hint = f"see `{self.prog} --help`"
        unknown = message.partition("unrecognized arguments: ")[2].partition(" ")[0]
        if unknown.startswith("-"):
            meant = nearest(unknown.partition("=")[0], self.flags())
            hint = f"did you mean {meant}?" if meant else hint
        raise UsageError(f"{message}", hint)

    def operands(self) -> list[str]:
        """The arguments that are not flags, as the usage shows them."""
        forms = {"*": "[{}...]", "+": "{}...", "?": "[{}]", argparse.REMAINDER: "{}..."}
        operands = (each for each in self._actions if not each.option_strings)
        return [
            forms.get(str(each.nargs), "{}").format(each.metavar or each.dest.upper())
            for each in operands
        ]

    def flags(self) -> dict[str, bool]:
        """Each flag, and whether it takes a value."""
        shown = (each for each in self._actions if each.help != argparse.SUPPRESS)
        return {flag: each.nargs != 0 for each in shown for flag in each.option_strings}


class _TopParser(Parser):
    def format_help(self) -> str:
        """argparse would list the commands in one long column."""
        width = max(map(len, COMMANDS))
        parts = ["usage: gpuselect [-h] [-V] COMMAND ...", str(self.description)]
        for purpose, names in _GROUPS.items():
            if rows := [f"    {name:{width}}  {COMMANDS[name]}" for name in names]:
                parts.append("\n".join([f"{purpose}:", *rows]))
        return "\n\n".join([*parts, _EXAMPLES]) + "\n"


def command_meant_by(word: str) -> str | None:
    synonyms = (name for name in COMMANDS if word.lower() in _SYNONYMS.get(name, "").split())
    return next(synonyms, None) or nearest(word, COMMANDS)


def load(name: str) -> ModuleType:
    return import_module(f"gpuselect._cli.{name}")


def parser_for(name: str) -> Parser:
    return _fill(Parser(prog=f"gpuselect {name}"), name)


def top_parser() -> Parser:
    """The parser of all commands, for --help and shell completion."""
    from gpuselect import __version__

    parser = _TopParser(
        prog="gpuselect",
        description="Pick the best GPUs, claim them against collisions, and pin work to them.",
    )
    parser.add_argument("-V", "--version", action="version", version=f"gpuselect {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", prog="gpuselect", parser_class=Parser)
    for name in COMMANDS:
        _fill(subparsers.add_parser(name, help=COMMANDS[name]), name)
    return parser


def _fill(parser: Parser, name: str) -> Parser:
    command = load(name)
    text, _, examples = (command.__doc__ or "").partition("\nexamples:")
    summary, _, parser.epilog = text.partition("\n\n")
    parser.description = f"{summary.strip()}\n\nexamples:{examples}"
    command.add_arguments(parser)
    parser.usage = " ".join(["%(prog)s [FLAGS]", *parser.operands()])
    group = parser.add_argument_group("the machine")
    group.add_argument(
        "--machine",
        metavar="NAME|FILE",
        help="work on a bundled machine, such as dgx-a100, or a file from `status --json`",
    )
    group.add_argument(
        "--backend", metavar="NAME", help="cuda, amd or opencl (default: by what the machine has)"
    )
    return parser
