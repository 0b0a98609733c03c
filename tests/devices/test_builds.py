import pytest

from gpuselect._base.errors import UsageError
from gpuselect._devices.builds import Build, runs_on

CAPABILITIES = ["7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "10.3", "11.0", "12.0", "12.1"]


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("sm_80", "8.0 8.6 8.9"),
        ("sm_86", "8.6 8.9"),
        ("compute_100", "10.0 10.3 11.0 12.0 12.1"),
        ("sm_90a", "9.0"),
        ("compute_90a", "9.0"),
        ("sm_100a sm_120a", "10.0 12.0"),
        ("sm_100f", "10.0 10.3"),
        ("compute_100f", "10.0 10.3"),
        ("sm_103f,compute_120f", "10.3 12.0 12.1"),
        (["sm_75", "compute_120"], "7.5 12.0 12.1"),
    ],
)
def test_cubin_and_ptx_rules(arch_list, expected):
    assert [cc for cc in CAPABILITIES if runs_on(arch_list, cc)] == expected.split()


@pytest.mark.parametrize(
    "spelling",
    [
        ["sm_80", "sm_90", "compute_90"],
        "compute_90, SM_90, sm_80, sm_80",
        "8.0;9.0+PTX",
        "8.0 9.0+PTX",
        "80-real;90-real;90-virtual",
        (80, "90+ptx"),
        Build("sm_80,sm_90,compute_90"),
    ],
)
def test_spellings(spelling):
    assert str(Build(spelling)) == "sm_80,sm_90,compute_90"
    assert {Build(spelling)} == {Build("8.0;9.0+PTX")}


def test_an_unknown_capability_is_not_promised():
    assert not runs_on("compute_50", None)


def test_asking_what_a_build_holds():
    build = Build("sm_70,sm_80,compute_90")
    assert build.has("ptx") and not Build("sm_80").has("ptx")
    assert build.has("cubin", at="8.0") and not build.has("ptx", at="8.0")
    assert build.has("ptx", at_most=90) and not build.has("ptx", at_most="8.9")
    assert build.has(at_least=(9, 0)) and not build.has("cubin", at_least="8.6")
    assert not build.has(at_least="7.5", at_most="7.9")
    with pytest.raises(UsageError, match="'cubin' or 'ptx'"):
        build.has("sass")


@pytest.mark.parametrize("arch_list", ["", [], None, "gfx", "sm_8", "sm_80x", "8.0+", "Ampere"])
def test_bad_lists_say_how_to_write_one(arch_list):
    with pytest.raises(UsageError, match="write it like sm_80,compute_90"):
        Build(arch_list)


@pytest.mark.parametrize(
    ("build", "runs", "fails"),
    [
        ("sm_70", "7.0 7.5", "7.2"),
        ("sm_72", "7.2", "7.5"),
        ("sm_80,sm_86", "8.6 8.9", "8.7"),
        ("sm_87", "8.7", "8.9"),
        ("compute_80", "8.7 10.1", "7.2"),
        ("sm_100", "10.0 10.3 10.7", "10.1 11.0"),
        ("sm_100f", "10.3 10.7", "10.1"),
        ("sm_100a,sm_103a", "10.0 10.3", "10.7"),
        ("sm_101", "10.1 11.0", "10.3 10.7"),
        ("sm_110a", "10.1 11.0", "12.0"),
        ("gfx90a:xnack-;gfx1100;sm_80", "gfx90a gfx1100 8.0", "gfx942 gfx1101 9.0"),
        ("gfx11-generic", "gfx1101 gfx1151", "gfx1030"),
    ],
)
def test_jetson_rubin_and_amd(build, runs, fails):
    assert [gpu for gpu in f"{runs} {fails}".split() if runs_on(build, gpu)] == runs.split()
