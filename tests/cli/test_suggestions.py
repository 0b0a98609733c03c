import pytest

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
