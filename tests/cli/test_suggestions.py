import pytest

from gpuselect._base.errors import UsageError
from gpuselect._base.messages import nearest
from gpuselect._cli.main import command_meant_by, parser_for
from tests.support import cli

WORDS = ("run", "pick", "status", "time", "exclude", "threshold", "--memory", "--min-free", "-g")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("rnu", "run"),
        ("RUN", "run"),
        ("stauts", "status"),
        ("stat", "status"),
        ("tine", "time"),
        ("treshhold", "threshold"),
        ("--mem", "--memory"),
        ("-memory", "--memory"),
        ("--min_free", "--min-free"),
        *((word, None) for word in ("kill", "tier", "include", "--max-free", "-x", "timeout", "")),
    ],
)
def test_a_suggestion_is_right_or_absent(typed, meant):
    assert nearest(typed, WORDS) == meant


def test_a_word_between_two_others_gets_no_suggestion():
    assert nearest("res", ("reserve", "resume")) is None


def test_other_tools_words_lead_to_ours():
    assert [command_meant_by(word) for word in ("kill", "SBATCH")] == ["cancel", "submit"]


def test_a_mistyped_flag_or_command():
    with pytest.raises(UsageError, match=r"did you mean --min-free\?"):
        parser_for("run").parse_args(["--minfree=1G", "true"])
    with pytest.raises(UsageError, match="see `gpuselect run --help`"):
        parser_for("run").parse_args(["--include=1", "true"])
    assert [command_meant_by(word) for word in ("top", "histroy", "zzz")] == [
        "status",
        "history",
        None,
    ]


@pytest.mark.parametrize("flag", ["--cpus", "--cpus-per-rank", "--bind-gpu"])
def test_cpus_and_gpus_are_not_taken_for_each_other(flag):
    refused = cli("bind", f"{flag}=8", "--", "true")
    assert (refused.returncode, "did you mean" in refused.stderr) == (2, False)
