"""Finding the program in each `:` section of an mpirun command line, to put `bind` before it."""

import os
import re
import shutil
from collections.abc import Collection, Sequence

from gpuselect._errors import UsageError

# The options of Open MPI, MPICH, Intel MPI and Cray PALS by their number of values, without dashes.
_TWO_VALUES = "mca gmca omca prtemca gprtemca pmixmca gpmixmca env genv"
_ONE_VALUE = """
    n np c N npernode npersocket ppn perhost grr H host hosts hostfile machinefile f machine
    default-hostfile add-host add-hostfile rankfile rf x envlist genvlist wdir wd gwdir path gpath
    prefix map-by rank-by bind-to membind binding cpu-set cpu-list cpus-per-proc cpus-per-rank ppr
    output output-filename outfile-pattern errfile-pattern outfile errfile prepend-pattern xml-file
    stdin timeout tune am report-uri report-pid display runtime-options preload-files xterm
    launcher launcher-exec bootstrap bootstrap-exec bootstrap-exec-args launch-agent exec-agent rmk
    iface demux topolib nameserver personality with-ft forward-signals gpus-per-proc hostos
    rankmap localhost usize order-nodes memory-alloc-kinds
    depth cpu-bind mem-bind gpu-bind hostlist umask pmi rlimits include-tasks exclude-tasks
"""
_NO_VALUE = """
    oversubscribe allow-run-as-root nooversubscribe use-hwthread-cpus nolocal pernode bynode
    tag-output timestamp-output merge-stderr-to-stdout report-bindings display-map xml
    display-allocation q quiet v verbose l prepend-rank genvall envall genvnone envnone
    print-all-exitcodes disable-auto-cleanup pmi-port transfer no-transfer line-buffer
    abort-on-failure no-abort-on-failure no-vni single-node-vni
"""
_VALUES = {
    name: count
    for count, names in enumerate((_NO_VALUE, _ONE_VALUE, _TWO_VALUES))
    for name in names.split()
}
# As in /opt/cray/pals/1.8/bin/mpiexec.
_PALS_FOLDER = r"/pals/([\d.]+|default)/|/cray[/-]pals\b"
_FILES_OF_PROGRAMS = ("app", "configfile")
_QUESTIONS = {"-h", "-help", "--help", "-V", "-version", "--version", "-info", "--info"}


def wrap_programs(
    arguments: Sequence[str], wrapper: Sequence[str], own_flags: Collection[str] = ()
) -> list[str]:
    """Put `wrapper` before each program. Finding one of gpuselect's `own_flags` is an error."""
    wrapped: list[str] = []
    for section in _sections(arguments):
        at = _program_position(section, own_flags)
        if at is not None:
            options = [each for each in section[:at] if each != "--"]
            section = [*_wrap(options, wrapper, section[at]), *section[at + 1 :]]
        elif not _QUESTIONS.intersection(section):
            raise UsageError(
                "no program was found among mpirun's arguments",
                "name one, as in `gpuselect mpirun -n 4 ./app`, after -- if it follows an unusual "
                "option",
            )
        wrapped += [":", *section]
    return wrapped[1:]


def launcher_options(mpirun: str) -> list[str]:
    """What this launcher must be told for the wrapper to work.

    Cray PALS copies the program to each node. That program is now our Python, and a copy of it
    does not find its packages.
    """
    path = shutil.which(mpirun) or mpirun
    is_pals = re.search(_PALS_FOLDER, path) or re.search(_PALS_FOLDER, os.path.realpath(path))
    return ["--no-transfer"] if is_pals else []


def _sections(arguments: Sequence[str]) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for argument in arguments:
        if argument == ":":
            sections.append([])
        else:
            sections[-1].append(argument)
    return sections


def _wrap(options: list[str], wrapper: Sequence[str], program: str) -> list[str]:
    for at, option in enumerate(options):
        name, equals, folders = option.partition("=")
        if name in ("--path", "-path"):
            # Open MPI would look for the wrapper in these folders, even by its absolute path. So
            # the option is dropped, and the program is looked up here instead.
            folders = folders if equals else options[at + 1]
            found = shutil.which(os.path.join(folders, program))
            found = found or shutil.which(program, path=folders)
            rest = options[at + (1 if equals else 2) :]
            return [*options[:at], *rest, *wrapper, os.path.abspath(found) if found else program]
    return [*options, *wrapper, program]


def _program_position(section: Sequence[str], own_flags: Collection[str]) -> int | None:
    at = 0
    while at < len(section) and section[at].startswith("-"):
        name, equals, _ = section[at].lstrip("-").partition("=")
        following = section[at + 1] if at + 1 < len(section) else "-"
        if section[at] == "--":
            at += 1
            break
        if name in _FILES_OF_PROGRAMS:
            raise UsageError(
                f"{section[at]} hides the programs from gpuselect",
                "put `gpuselect bind --` before each one in that file, and run mpirun itself",
            )
        if f"--{name}" in own_flags and section[at].startswith("--") and name not in _VALUES:
            raise UsageError(
                f"--{name} is gpuselect's flag",
                "put it before mpirun's arguments, or start those with -- if it is mpirun's",
            )
        if equals:
            values = 0
        elif name in ("env", "genv") and "=" in following:
            values = 1
        elif name in _VALUES:
            values = _VALUES[name]
        else:
            values = 0 if following.startswith("-") or _is_program(following) else 1
        at += 1 + values
    return at if at < len(section) else None


def _is_program(word: str) -> bool:
    return bool(shutil.which(word) or shutil.which(f"./{word}"))
