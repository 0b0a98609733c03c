"""The flags that several commands share."""

import argparse
from typing import Any

from gpuselect._config import Settings
from gpuselect._errors import UsageError
from gpuselect._scheduling.rank_map import Layout, parse_layout
from gpuselect._scheduling.request import Request, parse_request

# Each flag's value, or None for a switch, and its help.
_REQUEST: dict[str, tuple[str | None, str]] = {
    "memory": ("SIZE", "share a GPU, with this budget on each: 20GiB, 512M, 25%%"),
    "min_free": ("SIZE", "free memory that a GPU must have"),
    "min_cc": ("X.Y", "lowest compute capability"),
    "arch": ("LIST", "only GPUs that can run a build for these: sm_80,compute_90"),
    "name": ("TEXT", "part of the model name, or a glob"),
    "only": ("GPUS", "nvidia-smi indices, ranges (0,2-3) or UUID prefixes"),
    "exclude": ("GPUS", "never these"),
    "idle": (None, "only GPUs on which nobody else computes"),
    "policy": ("NAME", "memory (the default), capability or pack"),
    "timeout": ("TIME", "longest wait: 30s, 10m, 1h30m; 0 never waits (default: wait)"),
    "label": ("TEXT", "shown in status"),
    "reservation": ("ID", "draw on this reservation of yours"),
    "ids": ("index|uuid", "how CUDA_VISIBLE_DEVICES names the GPUs"),
    "no_enforce": (None, "do not make the budget the limit of PyTorch, JAX and CuPy"),
    "verify": (None, "try CUDA on each GPU first, and pass over one that fails"),
    "bind_cpu": (None, "bind the job to the CPUs beside its GPUs"),
}
_LAYOUT: dict[str, tuple[str | None, str]] = {
    "gpus_per_rank": ("N", "GPUs for each rank (default: 1)"),
    "ranks_per_gpu": ("N", "ranks on each GPU (default: 1, or more if GPUs are too few)"),
    "map": ("GPUS", "the GPU of each local rank: 3,2,1,0"),
    "mask": (
        "own|first|job",
        "a rank sees its own GPUs, its own first, or the job's in rank order",
    ),
    "local_size": ("N", "ranks on each node, where the launcher does not say"),
    "dry_run": (None, "show the map, and neither claim nor run"),
}
_LISTS = ("only", "exclude", "arch")


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the request")
    group.add_argument("-g", "--gpus", metavar="N", help="how many, all or none (default: 1)")
    _add(group, _REQUEST)


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    _add(parser.add_argument_group("the rank map"), _LAYOUT)


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the job")


def _add(group: Any, flags: dict[str, tuple[str | None, str]]) -> None:
    for key, (value, text) in flags.items():
        if value is None:
            group.add_argument(flag(key), action="store_true", help=text)
        else:
            action = "append" if key in _LISTS else "store"
            group.add_argument(flag(key), action=action, metavar=value, help=text)


def read_request(options: argparse.Namespace, settings: Settings) -> Request:
    given = {key: getattr(options, key) for key in (*_REQUEST, "backend")}
    given |= {key: ",".join(given[key]) for key in _LISTS if given[key]}
    given["enforce"] = not given.pop("no_enforce")
    return parse_request(options.gpus, given, settings, flag)


def read_layout(options: argparse.Namespace) -> Layout:
    return parse_layout(options.gpus_per_rank, options.ranks_per_gpu, options.map, options.mask)


def read_command(options: argparse.Namespace, name: str) -> list[str]:
    command: list[str] = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise UsageError(f"no command was given; write `gpuselect {name} -- python train.py`")
    return command


def as_flags(options: argparse.Namespace) -> list[str]:
    """The request and the layout again, one word to a flag, for each rank's `bind`."""
    words = []
    for key in ("gpus", "backend", *_REQUEST, *_LAYOUT):
        value = getattr(options, key)
        if value is True:
            words.append(flag(key))
        elif value not in (None, False):
            words.append(f"{flag(key)}={','.join(value) if key in _LISTS else value}")
    return words
