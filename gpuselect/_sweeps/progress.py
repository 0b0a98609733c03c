"""How far a set of jobs has come, and how long the rest will take."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from gpuselect._sweeps.job import Job

_ORDER = ("done", "failed", "lost", "cancelled", "running", "paused", "queued")


def describe_counts(states: Counter[str], always: Sequence[str] = ()) -> str:
    """Such as "12 done, 1 failed, 4 running"."""
    return ", ".join(f"{states[each]} {each}" for each in _ORDER if states[each] or each in always)


def time_left(jobs: Sequence[Job], now: float) -> float | None:
    """Assumes that the jobs are like those that are done, and that as many run at once as now."""
    attempts = [(job.state, job.attempt) for job in jobs if job.attempt]
    took = [each.ended - each.started for state, each in attempts if state == "done" and each.ended]
    ages = [now - each.started for state, each in attempts if state == "running"]
    if not took or not ages:
        return None
    usual = fmean(took)
    remainders = [max(0.0, usual - age) for age in ages]
    queued = sum(job.state == "queued" for job in jobs)
    return max(*remainders, (sum(remainders) + queued * usual) / len(ages))
