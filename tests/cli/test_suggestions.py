import pytest

from gpuselect._cli.commands import command_meant_by, parser_for
from gpuselect._errors import UsageError
from gpuselect._messages import nearest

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
