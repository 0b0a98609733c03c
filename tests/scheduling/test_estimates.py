"""An estimate holds however early the jobs in the way end."""

import heapq
import random

from gpuselect._base.records import KILL_DELAY, RecentUse
from gpuselect._base.settings import Limits
from gpuselect._scheduling.forecast import start_times
from gpuselect._scheduling.plan import Start, make_plan
from tests.scheduling.snapshots import HOUR, NOW, claim, drain, reservation, snapshot, waiter

GPUS = "ABC"


def random_state(dice):
    users = range(1, dice.randint(2, 4))
    claims = []
    for gpu in GPUS:
        uid, seconds = dice.randint(1, 3), dice.choice([1, 2, 3, 8]) * HOUR
        share = claim(uid, gpu, seconds, gib=30)
        choices = [claim(uid, gpu, seconds), share, reservation(uid, gpu, seconds), claim(uid, gpu)]
        claims += dice.choices(choices, [6, 2, 2, 1], k=dice.random() < 0.9)
    waiters = []
    for name in map(str, range(dice.randint(1, 6))):
        gpus = dice.choice([GPUS] * 4 + ["A", "BC"])
        count, gib = min(len(gpus), dice.choice([1, 1, 1, 2, 3])), dice.choice([None] * 4 + [30])
        time = dice.choice([None, HOUR / 2, HOUR, 4 * HOUR])
        waiters.append(
            waiter(name, dice.choice(users), gpus, count, gib, time=time, enforced_time=time)
        )
    queue, limit = dice.choice(["turns", "turns", "fifo"]), dice.choice([None, None, 3])
    use = {uid: RecentUse(dice.choice([0, HOUR, 3 * HOUR]), NOW.wall) for uid in users}
    state = snapshot(GPUS, claims, waiters, queue=queue, limits=Limits(limit))
    drains = [drain(dice.choice([GPUS, "A"]), dice.choice([0, 2, 5]) * HOUR, 3 * HOUR)]
    return state._replace(recent_use=use, drains=drains * (dice.random() < 0.3))


def real_starts(state, dice):
    """Run the queue to its end. A job ends at any time up to its limit."""
    waiters, use = {each.id: each for each in state.waiters}, dict(state.recent_use)
    running, starts, now = [], {}, NOW

    def run(record):
        left = now.seconds_until(record.ends_by) if record.ends_by else 99 * HOUR
        if record.time_limit:
            left = dice.choice([left + KILL_DELAY, left * dice.random()])
        heapq.heappush(running, (now.uptime + left, record.id, record))

    for each in state.claims:
        run(each)
    while waiters:
        claims, waiting = [each[2] for each in running], list(waiters.values())
        plan = make_plan(state._replace(claims=claims, waiters=waiting, now=now, recent_use=use))
        for name, verdict in plan.verdicts.items():
            if isinstance(verdict, Start):
                starts[waiters.pop(name).id] = now.wall
                run(verdict.claim)
        if not plan.starting():
            ends = [each[0] for each in running] + [each.expires.uptime for each in state.drains]
            now = NOW.plus(min(end for end in ends if end > now.uptime))
            while running and running[0][0] <= now.uptime:
                ended = heapq.heappop(running)[2]
                use[ended.uid] = use.get(ended.uid, RecentUse()).with_claim(ended, now.wall)
    return starts


def test_no_waiter_starts_later_than_it_was_told():
    checked = 0
    for seed in range(800):
        dice = random.Random(seed)
        state = random_state(dice)
        promised = start_times(make_plan(state))
        if any(moment > NOW.wall for moment in promised.values()):
            checked += 1
            starts = real_starts(state, dice)
            assert [name for name in promised if starts[name] > promised[name] + 1] == [], seed
    assert checked > 300
