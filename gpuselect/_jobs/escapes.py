"""Warnings for commands whose work would run outside the claim.

A job stays on its GPUs because it inherits the mask, and keeps them because it inherits the
claim's lock. Work that a server starts inherits neither, and some programs replace the mask.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from gpuselect._messages import say

_MASK = "CUDA_VISIBLE_DEVICES"
# AMD's GPUs obey two more variables.
_ANY_MASK = r"(?:CUDA|HIP|ROCR)_VISIBLE_DEVICES"
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "fish")

# Programs that have a server start the work, and the way to claim from inside that work.
_SERVERS = {
    "tmux": "tmux new -d 'gpuselect run -- JOB'",
    "byobu": "byobu new -d 'gpuselect run -- JOB'",
    "screen": "screen -dm gpuselect run -- JOB",
    "zellij": "zellij run -- gpuselect run -- JOB",
    "systemd-run": "systemd-run --user gpuselect run -- JOB",
    "at": "echo 'gpuselect run -- JOB' | at now",
    "sbatch": "sbatch --wrap 'gpuselect run -- JOB'",
    "qsub": "echo 'gpuselect run -- JOB' | qsub",
    "bsub": "bsub gpuselect run -- JOB",
    "ssh": "ssh HOST gpuselect run -- JOB",
    "tsp": "tsp gpuselect run -- JOB",
    "pueue": "pueue add -- gpuselect run -- JOB",
}
# Container engines, and the option with which each gives a container access to the GPUs.
_ENGINES = {
    "docker": "--gpus all",
    "nerdctl": "--gpus all",
    "podman": "--device nvidia.com/gpu=all",
}
# Programs that run the command that follows them, and their options that take a value.
_PREFIXES = {
    "env": "-u --unset -C --chdir",
    "export": "",
    "sudo": "-u --user -g --group -D --chdir -p --prompt",
    "doas": "-u",
    "nohup": "",
    "setsid": "",
    "exec": "-a",
    "command": "",
    "time": "-f --format -o --output",
    "timeout": "-s --signal -k --kill-after",
    "nice": "-n --adjustment",
    "ionice": "-c --class -n --classdata",
    "chrt": "",
    "stdbuf": "-i -o -e",
    "taskset": "",
    "numactl": "-N --cpunodebind -m --membind -C --physcpubind -i --interleave -p --preferred",
    "xargs": "-a -d -E -I -L -n -P -s",
    # These take the word `run` first.
    **dict.fromkeys(("conda", "mamba", "micromamba"), "-n --name -p --prefix --cwd"),
    **dict.fromkeys(
        ("uv", "poetry", "pipenv", "pdm", "pixi"),
        "--with --python -p --project --directory --extra --group -e --environment",
    ),
}
# What such a program takes before the command: `run`, a duration, a priority, CPUs, or NAME=value.
_OPERAND = r"(?s)run|[\d.][\d.,:-]*[smhd]?|0x[\da-fA-F]+|\w+=.*"
# Launchers, and their options that name GPUs without regard to the mask.
_LAUNCHERS = {
    "deepspeed": (
        "--num_gpus --num_accelerators --include -i --exclude -e --num_nodes --hostfile -H"
    ),
    "accelerate": "--gpu_ids --gpu-ids",
}
_SUBCOMMANDS = ("run", "exec", "container", "compose", "up", "launch")
_OTHER_NAMES = {
    "ds": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "docker-compose": "docker",
    "nvidia-docker": "docker",
    "podman-compose": "podman",
}


def warn_of_escape(command: Sequence[str]) -> None:
    if warning := next(escapes(command), None):
        say(warning)


def escapes(command: Sequence[str]) -> Iterator[str]:
    """A warning for each way in which the command leaves its claim, the most important first."""
    if not command:
        return
    name, arguments = os.path.basename(command[0]), list(command[1:])
    if name.startswith("python") and "-m" in arguments[:2] and arguments[-1] != "-m":
        name, *arguments = arguments[arguments.index("-m") + 1 :]
    name = _OTHER_NAMES.get(name, name)
    if re.match(r"\w+=", command[0]):
        name, arguments = "env", list(command)

    if name in _PREFIXES:
        own, inner = _split_prefix(name, arguments)
        yield from escapes(inner)
        yield from _lost_mask(name, own)
    elif name in _SHELLS:
        for each in _shell_commands(arguments):
            yield from escapes(each)
    elif name in _ENGINES:
        yield from _container(name, arguments)
    elif name in ("apptainer", "singularity"):
        yield from _clean_container(name, arguments)
    elif name in _LAUNCHERS:
        yield from _launcher(name, arguments)
    # With --scope, systemd-run starts the work as its own child.
    elif name in _SERVERS and not (name == "systemd-run" and "--scope" in arguments):
        yield (
            f"{name} hands the work to a server, so the work is outside this claim and may get "
            f"another job's GPU; claim inside it instead: {_SERVERS[name]}"
        )


def _split_prefix(name: str, arguments: list[str]) -> tuple[list[str], list[str]]:
    """The prefix's own arguments, and the command that it runs."""
    at = 0
    while at < len(arguments) and re.fullmatch(rf"{_OPERAND}|-.*", arguments[at]):
        at += 2 if arguments[at] in _PREFIXES[name].split() else 1
    return arguments[:at], arguments[at:]


def _shell_commands(arguments: list[str]) -> Iterator[list[str]]:
    """The simple commands of `sh -c SCRIPT`."""
    flags = [at for at, word in enumerate(arguments[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word)]
    if flags:
        from gpuselect._jobs.shell_syntax import pipelines

        for pipeline in pipelines(arguments[flags[0] + 1]):
            yield from pipeline.commands


def _lost_mask(name: str, own: list[str]) -> Iterator[str]:
    assigned = [word for word in own if re.match(f"{_ANY_MASK}=", word)]
    if any("$" in word for word in assigned):
        return
    if assigned:
        yield (
            f"{assigned[0]} replaces the mask of this claim, so the work may get another job's "
            "GPU; leave it out, and name GPUs with --only"
        )
    elif name == "env" and {"-", "-i", "--ignore-environment", _MASK}.intersection(own):
        yield f"env removes {_MASK}, so the work may get another job's GPU; keep that variable"
    elif name == "sudo" and not any(re.match("-[A-Za-z]*E|--preserve-env", word) for word in own):
        yield f"sudo removes {_MASK}, so the work may get another job's GPU; keep it with sudo -E"


def _container(name: str, arguments: list[str]) -> Iterator[str]:
    if not {"run", "exec", "start", "restart", "up"}.intersection(arguments):
        return
    # The mask goes in as `-e NAME`, or as $NAME in a shell's script.
    passes_mask = any(re.search(rf"{_ANY_MASK}(?!=)", word) for word in arguments)
    options = arguments[: _end_of_options(arguments)]
    detaches = any(re.fullmatch(r"-[it]*d[it]*|--detach(=true)?", word) for word in options)
    if detaches or not passes_mask:
        cause = (
            f"the claim ends when {name} returns, while a detached container goes on"
            if detaches
            else f"a {name} container does not inherit the mask, so it may get another job's GPU"
        )
        yield (
            f"{cause}; keep it in the foreground and pass the mask in: "
            f"gpuselect run --ids uuid -- {name} run --init {_ENGINES[name]} -e {_MASK} IMAGE"
        )


def _clean_container(name: str, arguments: list[str]) -> Iterator[str]:
    """An Apptainer container inherits the environment, unless it is told not to."""
    options = itertools.takewhile(lambda word: not re.search(r"\.sif$|://", word), arguments)
    cleaning = [word for word in options if word in ("-e", "--cleanenv", "-C", "--containall")]
    if cleaning and not any(_MASK in word for word in arguments):
        yield (
            f"with {cleaning[0]}, {name} removes {_MASK}, so the work may get another job's GPU; "
            f"leave {cleaning[0]} out, or pass that variable in with --env"
        )


def _end_of_options(arguments: list[str]) -> int:
    """Where the image or script starts: at the first word that is no option and follows none."""
    for at, word in enumerate(arguments):
        before = arguments[at - 1] if at else ""
        is_value = before.startswith("-") and "=" not in before
        if word.endswith(".py") or not (word.startswith("-") or is_value or word in _SUBCOMMANDS):
            return at
    return len(arguments)


def _launcher(name: str, arguments: list[str]) -> Iterator[str]:
    words = [part for word in arguments[: _end_of_options(arguments)] for part in word.split("=")]
    for option, value in zip(words, [*words[1:], ""], strict=False):
        harmless = value == "all" or (option, value) == ("--num_nodes", "1")
        if option in _LAUNCHERS[name].split() and not harmless:
            yield (
                f"with {option}, {name} discards the mask of this claim and may take other jobs' "
                f"GPUs; leave {option} out, and ask for GPUs here: gpuselect run -g N -- {name} ..."
            )
