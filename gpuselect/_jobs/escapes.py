"""Refusing commands whose work would run outside the claim.

A job stays on its GPUs because it inherits the mask, and keeps them because it inherits the
claim's lock. Work that a server starts inherits neither, and some programs replace the mask.
What a script does cannot be seen here. Its supervisor ends it if it takes another claim's GPU.
"""

import os
import re
from collections.abc import Sequence

from gpuselect._errors import UsageError
from gpuselect._jobs.shell_syntax import commands_in, is_assignment

_MASK = "CUDA_VISIBLE_DEVICES"
# AMD's GPUs obey two more variables.
_ANY_MASK = r"(?:CUDA|HIP|ROCR)_VISIBLE_DEVICES"
# A mask that is empty, or -1, only hides GPUs. One with `$` is probably made from the claim's.
_OWN_MASK = rf"{_ANY_MASK}=(\d|GPU-|MIG-)[^$`]*"
# These start the command that follows their options.
_WRAPPERS = ("env", "export", "exec", "nohup", "setsid", "nice", "time", "timeout", "stdbuf")
_SHELLS = ("sh", "bash", "dash", "zsh")
# Beside these, a line's other command is its whole work.
_NO_WORK = ("", "cd", "source", ".", "conda", "module", "set", "mkdir", "echo", "tee")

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
# With these arguments a server's client starts no work, or starts it as its own child. Most
# clients have only `-V`, for their version.
_STAYS_INSIDE = {
    "tmux": r"^(-[LSf] \S+ )*(-V|ls|list-\S+|a|attach\S*|has\S*|kill-\S+|wait\S*)( |$)",
    "screen": r"^(-\S+ )*(-ls|-list|-v|-r|-x|-D ?-?m\w*)( |$)",
    "systemd-run": r"(^| )--scope( |$)",
}
# The options of `docker run` that take no value.
_ENGINE_SWITCHES = r"-[ditPq]+|--(rm|init|detach|interactive|tty|privileged|read-only|.*=.*)"
_RISK = "so the work could get another job's GPU"


def refuse_escape(command: Sequence[str], has_claim: bool = True) -> None:
    if reason := why_it_escapes([command], has_claim):
        raise UsageError(reason)


def _commands_of(line: str) -> list[list[str]]:
    return [each.words for each in commands_in(line) if each.words]


def why_it_escapes(commands: Sequence[Sequence[str]], has_claim: bool = True) -> str | None:
    """For the commands of one job, as in a shell line. The answer includes the form that works."""
    programs = []
    for command in commands:
        prefix, words = _split_off_wrappers(command)
        name = os.path.basename("".join(words[:1]))
        # To gpuselect a mask is only a fence, inside which it claims.
        for word in prefix if name != "gpuselect" else ():
            if re.fullmatch(_OWN_MASK, word):
                return f"{word} replaces the mask of the job, {_RISK}; leave it out, or use --only"
        if name in _SHELLS and len(words) > 2 and re.fullmatch(r"-[a-z]*c", words[1]):
            if reason := why_it_escapes(_commands_of(words[2]), has_claim):
                return reason
        elif reason := _why_launcher_escapes(name, " ".join(words[1:])):
            return reason
        programs += [(name, words[1:])] * (name not in _NO_WORK)
    # In `./train && ssh host ./notify`, the work on the GPU is not what leaves.
    reasons = [_why_work_leaves(name, arguments) for name, arguments in programs]
    if has_claim and reasons and all(reasons):
        return reasons[0]
    # A container that is given GPUs can use any of them, whatever else the job does.
    for (name, words), reason in zip(programs, reasons, strict=True):
        if reason and name in _ENGINES and re.search(r"--gpus|nvidia\.com/gpu", " ".join(words)):
            return reason
    return None


def _split_off_wrappers(command: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Variables and wrappers with their options, and the command that those start."""
    at = 0
    while at < len(command):
        word = command[at]
        is_option = at > 0 and re.match(r"-|\d", word)
        if not (is_assignment(word) or is_option or os.path.basename(word) in _WRAPPERS):
            break
        at += 1
    return command[:at], command[at:]


def _why_launcher_escapes(name: str, arguments: str) -> str | None:
    own_options = arguments.partition(".py")[0]
    if name in _LAUNCHERS and (found := re.search(_LAUNCHERS[name] + _NOT_HARMLESS, own_options)):
        return (
            f"with {found[1]}, {name} discards the mask of this claim, {_RISK}; leave {found[1]} "
            f"out, and ask for GPUs here: gpuselect run -g N -- {name} ..."
        )
    return None


def _why_work_leaves(name: str, words: Sequence[str]) -> str | None:
    arguments = " ".join(words)
    if name in _SERVERS and not re.search(_STAYS_INSIDE.get(name, "^-V$"), arguments):
        return (
            f"{name} hands the work to a server, so the work would be outside this claim and could "
            f"get another job's GPU; claim inside it instead: {_SERVERS[name]}"
        )
    # The mask is passed on as `-e NAME`, or as $NAME in a shell.
    passes_mask = re.search(rf"{_ANY_MASK}(?!=)", arguments)
    action = next((word for word in words if word in ("run", "exec", "up")), None)
    if name in _ENGINES and action:
        is_detached = _is_detached(words[words.index(action) + 1 :])
        if is_detached or not (passes_mask or "gpuselect" in words or "--env-file" in arguments):
            cause = "outlives the claim" if is_detached else "does not inherit the mask"
            return (
                f"this {name} container {cause}, {_RISK}; keep it in the foreground and pass the "
                f"mask in: gpuselect run --ids uuid -- {name} run --init {_ENGINES[name]} "
                f"-e {_MASK} IMAGE"
            )
    if name == "sudo":
        if not (passes_mask or re.search(r"^(-\S+ (\w+ )?)*(-\w*E|--preserve-env)", arguments)):
            return f"sudo removes {_MASK}, {_RISK}; keep it with sudo -E"
        return why_it_escapes([["env", *words]])
    return None


def _is_detached(words: Sequence[str]) -> bool:
    """Only the options before the image's name are the engine's own."""
    options = iter(words)
    for word in options:
        if not word.startswith("-"):
            break
        if re.fullmatch(r"-[it]*d[it]*|--detach(=true)?", word):
            return True
        if not re.fullmatch(_ENGINE_SWITCHES, word):
            next(options, None)
    return False
