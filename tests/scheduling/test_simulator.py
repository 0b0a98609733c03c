import pytest

from benchmarks.simulator import replay, synthetic_lab


@pytest.mark.parametrize("has_times", [False, True])
def test_a_week_with_drains_and_limits_passes_the_simulators_checks(has_times):
    jobs = synthetic_lab(days=6)[:150]
    with_rules, without = (replay(jobs, 8, "turns", has_times, rules) for rules in (True, False))
    assert sum(with_rules) > sum(without)
