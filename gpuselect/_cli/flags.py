"""The flags that several commands share."""

import argparse
import io
import os
import pwd
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from gpuselect._base import features
from gpuselect._base.config import load_usable_settings
from gpuselect._base.errors import GpuSelectError, UsageError
from gpuselect._base.messages import nearest
from gpuselect._base.settings import Settings
from gpuselect._claims.site import Site
from gpuselect._scheduling.request import WORDS, Request, Word, parse_request, with_mps

_LONGEST_REASON = 500
_GPUS_OF_A_JOB = "how many GPUs, all or none (default: 1)"
GPUS_OF_A_LAUNCH = "the most GPUs on each node (default: as many as its ranks need)"
_REQUEST = {key: word for key, word in WORDS.items() if word.help}
_COMMON = ("memory", "min_free", "time", "timeout", "label")
_PURPOSES = {
    "which GPUs": "min_cc arch name only exclude prefer idle policy verify",
    "its place in the queue": "priority preemptible reservation",
}
_MPS = {"mps": Word(bool, None, "compute side by side under MPS; the driver enforces the budget")}
_LAYOUT = {
    "gpus_per_rank": Word(str, "N", "GPUs for each rank (default: 1)"),
    "ranks_per_gpu": Word(str, "N", "ranks on each GPU (default: 1, or more if GPUs are too few)"),
    "map": Word(str, "GPUS", "the GPU of each local rank: 3,2,1,0"),
    "mask": Word(
        str, "own|first|job", "a rank sees its own GPUs, its own first, or the job's in rank order"
    ),
    "local_size": Word(str, "N", "ranks on each node, where the launcher does not say"),
    "dry_run": Word(bool, None, "show the map, and neither claim nor run"),
}


def flag(key: str) -> str:
    """A word that is on by default has a flag that turns it off, such as --no-enforce."""
    return ("--no-" if _is_on_by_default(key) else "--") + key.replace("_", "-")


def _is_on_by_default(key: str) -> bool:
    return Request._field_defaults.get(key) is True


def add_request_flags(
    parser: argparse.ArgumentParser,
    gpus_help: str = _GPUS_OF_A_JOB,
    unlisted: Sequence[str] = (),
    offers_mps: bool = False,
    time_help: str | None = None,
) -> None:
    """The `unlisted` words stay out of the help, but are read, so that an error can explain."""
    words = _REQUEST | {key: WORDS[key]._replace(help=argparse.SUPPRESS) for key in unlisted}
    if time_help:
        words["time"] = words["time"]._replace(help=time_help)
    parser.add_argument("-g", "--gpus", metavar="N", help=gpus_help)
    _add(parser, {key: words.pop(key) for key in _COMMON})
    for purpose, keys in _PURPOSES.items():
        _add(parser.add_argument_group(purpose), {key: words.pop(key) for key in keys.split()})
    _add(parser.add_argument_group("inside the job"), (_MPS if offers_mps else {}) | words)
    parser.set_defaults(mps=False)


def add_layout_flags(parser: argparse.ArgumentParser) -> Any:
    """Returns their group."""
    group = parser.add_argument_group("the rank map")
    _add(group, _LAYOUT)
    return group


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the machine")
    group.add_argument(
        "--machine",
        metavar="NAME|FILE",
        help="work on a bundled machine, such as dgx-a100, or a file from `status --json`",
    )
    group.add_argument(
        "--backend", metavar="NAME", help="cuda, amd or opencl (default: by what the machine has)"
    )


def add_hosts(group: Any, text: str) -> None:
    group.add_argument("--hosts", action="append", metavar="HOSTS", help=f"{text}: a,b,me@c")


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help=argparse.SUPPRESS
    )


def _add(group: Any, words: dict[str, Word]) -> None:
    for key, word in words.items():
        shared = {"dest": key, "help": (word.help or "").replace("%", "%%")}
        if word.metavar is None:
            action = "store_false" if _is_on_by_default(key) else "store_true"
            group.add_argument(flag(key), action=action, **shared)
        else:
            action = "append" if word.repeats else "store"
            group.add_argument(flag(key), action=action, metavar=word.metavar, **shared)


def request_words(options: argparse.Namespace) -> dict[str, Any]:
    """What the flags say, under the keywords of a request and still unchecked."""
    given = {key: getattr(options, key) for key in (*_REQUEST, "backend")}
    return {key: ",".join(each) if isinstance(each, list) else each for key, each in given.items()}


def read_request(options: argparse.Namespace, settings: Settings) -> Request:
    request = parse_request(options.gpus, request_words(options), settings, flag)
    return with_mps(request, options.mps, flag)


def read_site(options: argparse.Namespace) -> Site:
    """For a command that looks at claims or ends them, whatever is wrong in the site file."""
    return Site.of(load_usable_settings(options.machine), options.backend)


def read_layout(options: argparse.Namespace) -> "features.rank_map.Layout":
    return features.rank_map.parse_layout(
        options.gpus_per_rank, options.ranks_per_gpu, options.map, options.mask
    )


def read_command(options: argparse.Namespace, name: str) -> list[str]:
    command: list[str] = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise UsageError("no command was given", f"write `gpuselect {name} -- python train.py`")
    return command


def read_reason(text: str | None) -> str | None:
    if len(text or "") > _LONGEST_REASON:
        raise UsageError("--reason is too long", f"keep it to {_LONGEST_REASON} characters")
    return (text or "").strip() or None


def as_flags(options: argparse.Namespace) -> list[str]:
    """The request and the layout as flags again, one argument each, for each rank's `bind`."""
    others = ("gpus", *_MPS, *_LAYOUT)
    given = request_words(options) | {key: getattr(options, key) for key in others}
    return [
        flag(key) if isinstance(value, bool) else f"{flag(key)}={value}"
        for key, value in given.items()
        if value is not None and value is not _is_on_by_default(key)
    ]


class Subcommand(NamedTuple):
    # A summary, then notes that are shown last, and then "examples:".
    help: str
    add_arguments: Callable[["Parser"], None]
    run: Callable[[argparse.Namespace], int]
    # For a command that passes most of its arguments on: it rewrites them before they are parsed.
    separate: Callable[[list[str], "Parser"], list[str]] | None = None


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


# The --user flag.


def add_user_flag(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("-u", "--user", metavar="NAME|UID", help=f"show only this user's {what}")


def read_user(options: argparse.Namespace) -> int | None:
    """The ID of the user that --user names."""
    if options.user is None:
        return None
    name = options.user.strip()
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        if name.isdecimal() and len(name) <= 10:
            return int(name)
    meant = nearest(name, (account.pw_name for account in pwd.getpwall()))
    remedy = f"did you mean {meant!r}?" if meant else "give an account's name or number"
    raise UsageError(f"--user: there is no user {name!r}", remedy)


# Standard streams that may be closed, full, or unable to show every character.


class OutputError(GpuSelectError):
    """Stdout cannot be written."""


class _Stdout(io.FileIO):
    """Raises OutputError, so that its failure is never taken for one of the claims folder."""

    _has_failed = False

    def write(self, data: Any, /) -> int:
        # Python tries to write what is left once more as it exits, and would print a traceback.
        if self._has_failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self._has_failed = True
            raise OutputError(
                f"cannot write to stdout: {error.strerror}", "send it to an open file with room"
            ) from None


def prepare_streams() -> None:
    # A claim's file would take the number of a closed stream, and output would be written into it.
    # These placeholders cannot be written, and a job that we become finds its streams closed again.
    while (spare := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(spare)

    if sys.stdout is sys.__stdout__:
        raw = _Stdout(1, "w", closefd=False)
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(raw),
            encoding=getattr(sys.stdout, "encoding", None),
            errors="backslashreplace",
            line_buffering=raw.isatty() or getattr(sys.stdout, "write_through", False),
        )
    if sys.stderr is not None and sys.stderr is sys.__stderr__:
        # With a buffer, a message that could not be written would make Python exit with 120.
        sys.stderr = io.TextIOWrapper(
            io.FileIO(2, "w", closefd=False),
            encoding=getattr(sys.stderr, "encoding", None),
            errors="backslashreplace",
            write_through=True,
        )
