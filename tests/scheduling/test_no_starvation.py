"""Whatever the others keep submitting, a request is served."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuselect._base.records import KILL_DELAY, PauseNote, RecentUse
from gpuselect._base.settings import Limits
from gpuselect._scheduling.plan import Start, make_plan
from tests.scheduling.snapshots import ALICE, BOB, HOUR, NOW, claim, drain, snapshot, waiter

GPUS = "ABCD"
# Each rival submits its job again and again: how many GPUs, what share, how long, and in what way.
rivals = st.lists(
    st.tuples(
        st.integers(1, 3),
        st.sampled_from([None, None, 30]),
        st.sampled_from([HOUR, 2 * HOUR, 5 * HOUR, 11 * HOUR]),
        st.sampled_from(["plain", "timed", "urgent", "reservation"]),
    ),
    min_size=1,
    max_size=3,
)


@settings(max_examples=40)
@given(
    rivals,
    st.integers(1, 4),
    st.sampled_from(["nothing", "holds A", "waits for A"]),
    st.sampled_from([0, 100 * HOUR, 2000 * HOUR]),
    st.sampled_from(["turns", "fifo"]),
    st.sampled_from([None, 4]),
    st.sampled_from(["", "B", GPUS]),
)
def test_a_request_is_served(rivals, count, for_ever, used, queue, limit, drained):
    now, names = NOW, map(str, itertools.count())
    for_ever = for_ever if count < 4 else "nothing"
    owner = {"holds A": ALICE, "waits for A": BOB}.get(for_ever)
    running = [(math.inf, claim(owner, "A"))] if owner else []
    drains = [drain(drained, day * 24 * HOUR, 4 * HOUR) for day in range(1, 60, 3) if drained]
    use, waiters = {ALICE: RecentUse(used, NOW.wall)}, {}

    def submit(uid):
        gpus, gib, seconds, way = rivals[uid - 10]
        terms = {
            "timed": {"enforced_time": seconds, "time": seconds},
            "urgent": {"priority": len(waiters) + int(now.uptime)},
            "reservation": {"reserves": seconds},
        }
        new = waiter(next(names), uid, GPUS, gpus, gib, **terms.get(way, {}))
        waiters[new.id] = new._replace(requested=now.wall)

    for uid in list(range(10, 10 + len(rivals))) * 3:
        submit(uid)
    if for_ever == "waits for A":
        waiters["stuck"] = waiter("stuck", ALICE, "A")._replace(requested=now.wall)
    waiters["alice"] = waiter("alice", ALICE, GPUS, count)._replace(requested=now.wall)
    while "alice" in waiters:
        assert now.uptime < 60 * 24 * HOUR, "starved"
        claims = [each for _, each in running]
        state = snapshot(GPUS, claims, waiters.values(), queue=queue, limits=Limits(limit))
        plan = make_plan(state._replace(now=now, recent_use=use, drains=drains))
        for name, verdict in plan.verdicts.items():
            if isinstance(verdict, Start):
                uid = waiters.pop(name).uid
                if uid != ALICE:
                    running.append((now.uptime + rivals[uid - 10][2], verdict.claim))
                    submit(uid)
            elif name in plan.kept_idle_for and not waiters[name].held_back_since:
                waiters[name] = waiters[name]._replace(held_back_since=now.wall)
        if not plan.starting():
            running.sort(key=lambda each: each[0])
            ends = (each.expires.uptime for each in drains if each.expires.uptime > now.uptime)
            now = NOW.plus(min([*ends, *(end for end, _ in running)]))
        while running and running[0][0] <= now.uptime:
            ended = running.pop(0)[1]
            use[ended.uid] = use.get(ended.uid, RecentUse()).with_claim(ended, now.wall)


@pytest.mark.parametrize("queue", ["turns", "fifo"])
def test_borrowers_delay_a_request_by_at_most_an_hour(queue):
    delays = []
    for seed in range(25):
        dice, now, names = random.Random(seed), NOW, map(str, itertools.count())
        server_ends, borrowed = dice.uniform(2, 5) * HOUR, 0
        running = [(server_ends, claim(BOB, "A", gib=10))]
        waiters = {"large": waiter("large", ALICE, GPUS, 4)}
        while "large" in waiters:
            assert now.uptime <= server_ends + HOUR + KILL_DELAY, seed
            while len(waiters) < 6:
                time = dice.choice([None, HOUR, HOUR, dice.uniform(60, HOUR)])
                sizes = dice.choice([1, 1, 2]), dice.choice([None, 30])
                terms = {"enforced_time": time, "preemptible": time is None}
                new = waiter(next(names), dice.randint(10, 12), GPUS, *sizes, **terms)
                waiters[new.id] = new
            state = snapshot(GPUS, [each for _, each in running], waiters.values(), queue=queue)
            plan = make_plan(state._replace(now=now))
            running = [each for each in running if each[1].id not in plan.pauses]
            for each in plan.starting():
                started, time = (
                    plan.verdicts[each.id].claim,
                    waiters.pop(each.id).terms.enforced_time,
                )
                started = started._replace(pause=PauseNote(True) if started.preemptible else None)
                running.append((now.uptime + (time or 9 * HOUR) + KILL_DELAY, started))
                borrowed += started.is_backfill
            if not (plan.starting() or plan.pauses):
                now = NOW.plus(min(end for end, _ in running))
                running = [each for each in running if each[0] > now.uptime]
        assert borrowed > 2
        delays.append(now.uptime - server_ends)
    assert max(delays) > HOUR / 2
