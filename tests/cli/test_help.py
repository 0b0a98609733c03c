import re
import shutil
import sys

import pytest

from gpuselect import __version__
from gpuselect._cli.main import COMMANDS, parser_for
from tests.support import cli, output, run


def test_the_overview_names_every_command():
    shown = output(cli("--help"))
    assert all(re.search(rf"^    {name} ", shown, re.MULTILINE) for name in COMMANDS)
    assert "examples:" in shown


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_of_its_own_flags(name):
    parser = parser_for(name)
    usage, _summary, examples, *rest = parser.format_help().split("\n\n")
    assert ("\n" in usage, examples.startswith("examples:")) == (False, True)
    assert next(each for each in rest if each.startswith("common flags:")).count("\n  -") <= 10
    uses = re.findall(rf"gpuselect {name}\b(.*)", examples)
    assert uses
    if name != "mpirun":
        flags = re.findall(r" (--?[a-z][a-z-]*)", " ".join(use.split(" -- ")[0] for use in uses))
        assert set(flags) <= parser.flags().keys()


def test_help_for_one_command():
    assert output(cli("reserve", "--help")).startswith("usage: gpuselect reserve")
    assert output(cli("help", "doctor")).startswith("usage: gpuselect doctor")


def test_version_and_running_as_a_module():
    assert output(cli("--version")) == f"gpuselect {__version__}"
    assert output(run(sys.executable, "-m", "gpuselect", "-V")) == f"gpuselect {__version__}"
    misspelt = run(sys.executable, "-m", "gpuselect", "histroy")
    assert misspelt.returncode == 2 and "did you mean 'history'" in misspelt.stderr


def needs(shell):
    return pytest.mark.skipif(not shutil.which(shell), reason=f"{shell} is not installed")


def test_bash_completion():
    script = """
        eval "$(gpuselect completion bash)"
        completer=$(complete -p gpuselect | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        try() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); "$completer"; echo "${COMPREPLY[*]}"; }
        try gpuselect hi; try gpuselect run --min-f; try gpuselect completion z
    """
    assert output(run("bash", "-c", script)).split() == ["history", "--min-free", "zsh"]


@needs("fish")
def test_fish_completion():
    script = """
        gpuselect completion fish | source
        complete -C 'gpuselect hi'; complete -C 'gpuselect run --min-f'
    """
    lines = output(run("fish", "--no-config", "-c", script)).splitlines()
    assert [line.split("\t")[0] for line in lines] == ["history", "--min-free"]


@needs("zsh")
def test_zsh_completion(tmp_path):
    (tmp_path / "_gpuselect").write_text(output(cli("completion", "zsh")))
    (tmp_path / ".zshrc").write_text(
        f"fpath=({tmp_path} $fpath); autoload compinit; compinit -u -D; PS1=ready\n"
    )
    script = """
        zmodload zsh/zpty; zpty shell zsh -d -i; zpty -r shell seen '*ready*'
        zpty -w -n shell $'gpuselect ru\\t--min-f\\t'; zpty -r shell seen '*min-free*'
        print -r -- $seen; zpty -d shell
    """
    assert "min-free" in output(run("zsh", "-fc", script, ZDOTDIR=tmp_path, TERM="xterm"))


def test_an_unknown_shell():
    result = cli("completion", "csh")
    assert result.returncode == 2 and "bash" in result.stderr and not result.stdout
