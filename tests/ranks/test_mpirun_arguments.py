import re

import pytest

from gpuselect._base.errors import UsageError
from gpuselect._cli import mpirun
from gpuselect._devices.backend import all_backends
from gpuselect._ranks.mpirun import wrap_programs


@pytest.mark.parametrize(
    "line",
    [
        "BIND ./app",
        "-n 2 BIND ./app -n 3 -- x",
        "-np 2 --mca btl self,sm -x A=b --map-by ppr:1:socket BIND app",
        "--oversubscribe --bind-to=none BIND app",
        "-genv A b -env B=c -ppn 2 -l BIND app",
        "-n 1 BIND a 1 : -n 2 -wdir /tmp BIND b 2",
        "--new-switch BIND sh -c true",
        "--new-option value --new-switch -n 2 BIND app",
        "-s BIND sh script",
        "-s all BIND app",
        "--timeout 10 BIND app --memory 1G",
        "--version",
    ],
)
def test_bind_goes_before_each_program(line):
    arguments = [word for word in line.split() if word != "BIND"]
    assert wrap_programs(arguments, ["BIND"], {"--memory", "--timeout"}) == line.split()


def test_two_dashes_settle_an_unknown_option():
    assert wrap_programs(["--new", "--", "app"], ["BIND"]) == ["--new", "BIND", "app"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no program was found"),
        ("-n 2", "no program was found"),
        ("-n 2 a :", "no program was found"),
        ("--path", "no program was found"),
        ("--app file", "put `gpuselect bind --` before each"),
        ("-configfile file", "put `gpuselect bind --` before each"),
        ("-n 2 --memory=1G app", "--memory is gpuselect's flag"),
    ],
)
def test_lines_that_are_refused(line, words):
    with pytest.raises(UsageError, match=words):
        wrap_programs(line.split(), ["BIND"], {"--memory"})


def test_every_back_ends_mask_reaches_the_ranks():
    names = [name for backend in all_backends() for name in backend.mask_names]
    assert [name for name in names if not re.fullmatch(mpirun._INHERITED, name)] == []
