"""Refusing commands whose work would run outside the claim.

A job stays on its GPUs because it inherits the mask, and keeps them because it inherits the
claim's lock. Work that a server starts inherits neither, and some programs replace the mask.
What a script does cannot be seen here. Its supervisor ends it if it takes another claim's GPU.
"""

import itertools
import os
import re
from collections.abc import Sequence

from gpuselect._base import features
from gpuselect._base.errors import UsageError

_MASK = "CUDA_VISIBLE_DEVICES"
# AMD's GPUs obey two more variables.
_ANY_MASK = r"(?:CUDA|HIP|ROCR)_VISIBLE_DEVICES"
# A mask that is empty, or -1, only hides GPUs.
_OWN_MASK = rf"{_ANY_MASK}=(\d|GPU-|MIG-)[^$`]*"
# One with `$` can be made from the claim's, but only in a line that has one of these.
_MAY_READ_MASK = rf"{_ANY_MASK}(?!=)|\b(gpuselect|source|eval)\b|(^|[\s;&(])\. |(\$\(|`)(?!seq )"
# These start the command that follows their options.
_WRAPPERS = (
    *("env", "export", "exec", "nohup", "setsid", "nice", "ionice", "time", "timeout", "stdbuf"),
    *("taskset", "numactl"),
)
_SHELLS = ("sh", "bash", "dash", "zsh")
_SHELL_OPTION = r"[-+][a-zA-Z]+|--[a-z-]+|pipefail|errexit|nounset|xtrace"
_CLEARS_MASK = rf"\benv (-i|-|--ignore-environment|(-u |--unset[ =]){_ANY_MASK})( |$)"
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


def why_it_escapes(
    commands: Sequence[Sequence[str]], has_claim: bool = True, line: str = ""
) -> str | None:
    """For the commands of one job, as in that shell line. The answer has the form that works."""
    programs, may_read_mask = [], bool(line and re.search(_MAY_READ_MASK, line))
    for command in commands:
        prefix, words = _split_off_wrappers(command)
        name = os.path.basename("".join(words[:1]))
        # To gpuselect a mask is only a fence, inside which it claims.
        if name != "gpuselect" and (reason := _why_mask_is_replaced(prefix, may_read_mask)):
            return reason
        if name in _SHELLS and (inner := _line_of_shell(words[1:])):
            inside = [each.words for each in features.shell_lines.commands_in(inner) if each.words]
            if reason := why_it_escapes(inside, has_claim, f"{line}\n{inner}"):
                return reason
        elif reason := _why_launcher_escapes(name, " ".join(words[1:])):
            return reason
        is_apptainer = name in ("apptainer", "singularity") and has_claim and not may_read_mask
        if is_apptainer and (reason := _why_container_is_clean(name, words)):
            return reason
        programs += [(prefix, name, words[1:])] * (name not in _NO_WORK)
    # In `./train && ssh host ./notify`, the work on the GPU is not what leaves.
    reasons = [
        _why_mask_is_cleared(prefix) or _why_work_leaves(name, arguments)
        for prefix, name, arguments in programs
    ]
    if has_claim and reasons and all(reasons):
        return reasons[0]
    # A container that is given GPUs can use any of them, whatever else the job does.
    for (_, name, words), reason in zip(programs, reasons, strict=True):
        if reason and name in _ENGINES and re.search(r"--gpus|nvidia\.com/gpu", " ".join(words)):
            return reason
    return None


def _line_of_shell(arguments: Sequence[str]) -> str | None:
    """What a shell with these arguments is given by -c."""
    options = list(itertools.takewhile(re.compile(_SHELL_OPTION).fullmatch, arguments))
    has_line = any(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", each) for each in options)
    return next(iter(arguments[len(options) :]), None) if has_line else None


def _why_mask_is_replaced(prefix: Sequence[str], may_read_mask: bool) -> str | None:
    for word in prefix:
        if re.fullmatch(_OWN_MASK, word):
            return f"{word} replaces the mask of the job, {_RISK}; leave it out, or use --only"
        if re.match(rf"{_ANY_MASK}=.*\$", word) and not may_read_mask:
            return (
                f"{word} replaces the mask of the job, {_RISK}; leave it out, or to give each "
                "part one of the job's GPUs, write `gpuselect run --` in its place"
            )
    return None


def _why_mask_is_cleared(prefix: Sequence[str]) -> str | None:
    cleared = re.search(_CLEARS_MASK, " ".join(prefix)) if prefix else None
    if cleared and not any(re.match(rf"{_ANY_MASK}=", word) for word in prefix):
        return f"{cleared[0].strip()} removes {_MASK}, {_RISK}; put it before gpuselect instead"
    return None


def _why_container_is_clean(name: str, words: Sequence[str]) -> str | None:
    options = set(itertools.takewhile(lambda word: not re.search(r"\.sif$|://", word), words))
    cleans = options & {"--cleanenv", "--containall"}
    if "--nv" in options and cleans and "gpuselect" not in words:
        return (
            f"{min(cleans)} removes {_MASK}, {_RISK}; leave it out, or pass the mask in: "
            f"sh -c '{name.upper()}ENV_{_MASK}=${_MASK} {name} ...'"
        )
    return None


def _split_off_wrappers(command: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Variables and wrappers with their options, and the command that those start."""
    at = 0
    while at < len(command):
        word = command[at]
        is_option = at > 0 and (re.match(r"-|\d", word) or command[at - 1] in ("-u", "--unset"))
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
    passes_mask = "_VISIBLE_" in arguments and re.search(rf"{_ANY_MASK}(?!=)", arguments)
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


def is_assignment(word: str) -> bool:
    return bool(re.match(r"[A-Za-z_]\w*\+?=", word))
