"""The commands and their parsers.

Each command is a module here with `add_arguments(parser)` and `main(options)`, and its docstring
is its help. Only the one that is run gets imported.
"""

import argparse
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from gpuselect._errors import UsageError

COMMANDS = (
    "status",
    "pick",
    "run",
    "env",
    "release",
    "mpirun",
    "bind",
    "query",
    "reserve",
    "history",
    "metrics",
    "doctor",
    "completion",
)

_EXAMPLES = """\
examples:
  gpuselect                                  who holds and uses each GPU
  gpuselect run -- python train.py           run on the best free GPU
  gpuselect run --memory 20G -- ./sweep.sh   share a GPU
  eval "$(gpuselect env -g 2)"               claim two for this shell
  gpuselect mpirun -n 4 ./app                one GPU a rank

Each command has its own --help."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(**settings, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        hint = f"see `{self.prog} --help`"
        unknown = message.partition("unrecognized arguments: ")[2].partition(" ")[0]
        if unknown.startswith("-"):
            from difflib import get_close_matches

            for nearest in get_close_matches(unknown.partition("=")[0], self.flags(), n=1):
                hint = f"did you mean {nearest}?"
        raise UsageError(f"{message}; {hint}")

    def flags(self) -> dict[str, bool]:
        """Each flag, and whether it takes a value."""
        shown = (each for each in self._actions if each.help != argparse.SUPPRESS)
        return {flag: each.nargs != 0 for each in shown for flag in each.option_strings}


def load(name: str) -> ModuleType:
    return import_module(f"gpuselect._cli.{name}")


def parser_for(name: str) -> Parser:
    return _fill(Parser(prog=f"gpuselect {name}"), name)


def top_parser() -> Parser:
    """The parser of all commands, for --help and shell completion."""
    from gpuselect import __version__

    parser = Parser(
        prog="gpuselect",
        description="Pick the best GPUs, claim them against collisions, and pin work to them.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("-V", "--version", action="version", version=f"gpuselect {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        summary = (load(name).__doc__ or "").partition("\n")[0]
        _fill(subparsers.add_parser(name, help=summary), name)
    return parser


def _fill(parser: Parser, name: str) -> Parser:
    command = load(name)
    description, _, examples = (command.__doc__ or "").partition("\nexamples:")
    parser.description, parser.epilog = description, f"examples:{examples}"
    command.add_arguments(parser)
    group = parser.add_argument_group("the machine")
    group.add_argument(
        "--machine",
        metavar="NAME|FILE",
        help="work on a bundled machine, such as dgx-a100, or a file from `status --json`",
    )
    group.add_argument(
        "--backend", metavar="NAME", help="cuda or opencl (default: by what the machine has)"
    )
    return parser
