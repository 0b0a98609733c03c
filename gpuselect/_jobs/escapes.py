"""Warnings for commands whose work would run outside the claim.

A job stays on its GPUs because it inherits the mask, and keeps them because it inherits the
claim's lock. Work that a server starts inherits neither, and some programs replace the mask.
Only the command's own name is looked at. `status` shows any job that computes elsewhere.
"""

import os
import re
from collections.abc import Sequence

from gpuselect._messages import say

_MASK = "CUDA_VISIBLE_DEVICES"
# AMD's GPUs obey two more variables.
_ANY_MASK = r"(?:CUDA|HIP|ROCR)_VISIBLE_DEVICES"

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
# Launchers, and their options that name GPUs without regard to the mask.
_LAUNCHERS = {
    "deepspeed": r"(--num_gpus|--num_accelerators|--include|--exclude|--hostfile|--num_nodes)\b",
    "accelerate": r"(--gpu[_-]ids)\b",
}
_NOT_HARMLESS = r"(?![ =]all\b|(?<=nodes)[ =]1\b)"
_RISK = "so the work may get another job's GPU"


def warn_of_escape(command: Sequence[str]) -> None:
    if warning := escape_warning(command):
        say(warning)


def escape_warning(command: Sequence[str]) -> str | None:
    """`command` may begin with variables, as in a shell or after `env`."""
    words = list(command)
    while words and (words[0] in ("env", "export") or re.match(r"\w+=", words[0])):
        if re.fullmatch(rf"{_ANY_MASK}=[^$]*", word := words.pop(0)):
            return f"{word} replaces the mask of this claim, {_RISK}; leave it out, or use --only"
    name, arguments = os.path.basename("".join(words[:1])), " ".join(words[1:])
    # The mask is passed on as `-e NAME`, or as $NAME in a shell.
    passes_mask = re.search(rf"{_ANY_MASK}(?!=)", arguments)
    # With --scope, systemd-run starts the work as its own child.
    if name in _SERVERS and "--scope" not in words:
        return (
            f"{name} hands the work to a server, so the work is outside this claim and may get "
            f"another job's GPU; claim inside it instead: {_SERVERS[name]}"
        )
    if name in _ENGINES and {"run", "exec", "up"}.intersection(words) and not passes_mask:
        return (
            f"a {name} container does not inherit the mask, {_RISK}; keep it in the foreground and "
            f"pass the mask in: gpuselect run --ids uuid -- {name} run --init {_ENGINES[name]} "
            f"-e {_MASK} IMAGE"
        )
    if name == "sudo" and not re.search(r"(^| )(-\w*E|--preserve-env)", arguments):
        return f"sudo removes {_MASK}, {_RISK}; keep it with sudo -E"
    own_options = arguments.partition(".py")[0]
    if name in _LAUNCHERS and (found := re.search(_LAUNCHERS[name] + _NOT_HARMLESS, own_options)):
        return (
            f"with {found[1]}, {name} discards the mask of this claim, {_RISK}; leave {found[1]} "
            f"out, and ask for GPUs here: gpuselect run -g N -- {name} ..."
        )
    return None
