"""The rules of the queue, tried on the plan itself."""

import pytest

from gpuselect._base.records import (
    KILL_DELAY,
    PauseNote,
    Pool,
    PythonCode,
    RecentUse,
    Sweep,
    TimeLimit,
)
from gpuselect._base.settings import Limits
from gpuselect._scheduling.forecast import circle_of_waits, start_times
from gpuselect._scheduling.plan import Start, make_plan
from tests.scheduling.snapshots import (
    ALICE,
    BOB,
    CAROL,
    HOUR,
    NOW,
    claim,
    process,
    reservation,
    snapshot,
    waiter,
)


def order(state):
    return [each.id for each in make_plan(state).queues[0][1]]


def starts(state):
    verdicts = make_plan(state).verdicts.items()
    return {name: "".join(each.claim.gpus) for name, each in verdicts if isinstance(each, Start)}


def estimates(state):
    return {name: moment - NOW.wall for name, moment in start_times(make_plan(state)).items()}


def test_the_user_who_holds_least_goes_next():
    sweep = [waiter(f"a{n}", ALICE, "AB") for n in range(3)]
    waiters = [*sweep, waiter("b0", BOB, "AB"), waiter("b1", BOB, "AB"), waiter("b2", BOB, "AB")]
    state = snapshot("AB", [claim(ALICE, "A"), claim(ALICE, "B")], waiters)
    assert order(state) == ["b0", "b1", "b2", "a0", "a1", "a2"]
    fifo = snapshot("AB", state.claims, waiters, queue="fifo")
    assert order(fifo) == ["a0", "a1", "a2", "b0", "b1", "b2"]


@pytest.mark.parametrize(("days_ago", "first"), [(0, "b"), (30, "a")])
def test_among_equals_the_one_who_has_used_least_lately(days_ago, first):
    use = {ALICE: RecentUse(1000, NOW.wall - days_ago * 24 * HOUR), BOB: RecentUse(100, NOW.wall)}
    state = snapshot("A", [], [waiter("a", ALICE, "A"), waiter("b", BOB, "A")])
    assert starts(state._replace(recent_use=use)) == {first: "A"}


def test_the_ranks_of_a_launch_take_one_turn():
    ranks = [waiter("rank", ALICE, "AB")._replace(id=f"r{n}", gang="g", seat=n) for n in range(3)]
    waiters = [*ranks, waiter("a", ALICE, "AB"), *(waiter(f"b{n}", BOB, "AB") for n in range(3))]
    plan = make_plan(snapshot("AB", [claim(CAROL, "AB")], waiters))
    assert [each.id for each in plan.requests(plan.queues[0][1])] == ["r0", "b0", "a", "b1", "b2"]


def test_a_share_counts_as_its_fraction():
    claims = [claim(ALICE, "A"), *(claim(BOB, "B", gib=20) for _ in range(3))]
    assert (
        order(snapshot("AB", claims, [waiter("a", ALICE, "AB"), waiter("b", BOB, "AB")]))[0] == "b"
    )


@pytest.mark.parametrize("queue", ["turns", "fifo"])
def test_priority_orders_one_users_requests_and_takes_nobodys_turn(queue):
    waiters = [
        waiter("b", BOB, "A"),
        waiter("low", ALICE, "A"),
        waiter("high", ALICE, "A", priority=9),
    ]
    assert order(snapshot("A", [claim(CAROL, "A")], waiters, queue=queue)) == ["b", "high", "low"]


def test_a_user_with_a_long_job_is_not_passed_for_ever():
    def first(passes):
        use = {BOB: RecentUse(0, 0, tuple((str(n), NOW.wall - 0.5) for n in range(passes)))}
        waiters = [waiter("a", ALICE, "AB"), waiter("b", BOB, "AB")]
        return starts(snapshot("AB", [claim(ALICE, "A")], waiters)._replace(recent_use=use))

    assert (first(7), first(8)) == ({"b": "B"}, {"a": "B"})


@pytest.mark.parametrize("held_by", [ALICE, CAROL])
def test_requests_for_a_gpu_that_stays_busy_do_not_use_up_their_users_turns(held_by):
    use = {BOB: RecentUse(0, 0, tuple((str(n), NOW.wall - 0.5) for n in range(8)))}
    waiters = [waiter(name, ALICE, "A") for name in ("stuck", "stuck too")]
    waiters += [waiter("any", ALICE, "AB"), waiter("b", BOB, "AB")]
    state = snapshot("AB", [claim(held_by, "A")], waiters)
    assert starts(state._replace(recent_use=use)) == {"any": "B"}


@pytest.mark.parametrize(("hours", "first"), [(11, "small"), (13, "large")])
def test_a_heavy_user_keeps_a_turn_for_which_gpus_have_long_been_idle(hours, first):
    large = waiter("large", ALICE, "AB", 2)._replace(held_back_since=NOW.wall - hours * HOUR)
    state = snapshot("AB", [], [large, waiter("small", BOB, "AB")])
    assert list(starts(state._replace(recent_use={ALICE: RecentUse(1e9, NOW.wall)}))) == [first]


@pytest.mark.parametrize(("hours", "expected"), [(30 * 24, {"small": "B"}), (2, {})])
def test_nothing_is_held_back_for_a_request_that_is_many_hours_away(hours, expected):
    waiters = [waiter("large", BOB, "ABC", 3), waiter("small", BOB, "ABC")]
    assert starts(snapshot("ABC", [reservation(ALICE, "A", hours * HOUR)], waiters)) == expected


@pytest.mark.parametrize(("hours", "expected"), [(20, {"next": "B"}), (30, {})])
def test_a_new_reservation_may_not_push_that_request_further_away(hours, expected):
    waiters = [waiter("large", BOB, "AB", 2), waiter("next", BOB, "AB", reserves=hours * HOUR)]
    assert starts(snapshot("AB", [reservation(ALICE, "A", 24 * HOUR)], waiters)) == expected


@pytest.mark.parametrize(
    ("in_the_way", "time", "may_start"),
    [
        (claim(ALICE, "A", time=HOUR), HOUR, True),
        (claim(ALICE, "A", time=HOUR), HOUR + 1, False),
        (claim(ALICE, "A", time=HOUR), None, False),
        (claim(ALICE, "A"), HOUR, True),
        (claim(ALICE, "A"), HOUR + 1, False),
        (claim(ALICE, "A"), None, False),
        (claim(ALICE, "A", time_limit=TimeLimit(NOW.plus(9 * HOUR), False)), 2 * HOUR, False),
        (reservation(ALICE, "A", HOUR), HOUR - KILL_DELAY, True),
        (reservation(ALICE, "A", HOUR), HOUR, False),
    ],
)
def test_backfill_needs_an_enforced_time_that_ends_soon_enough(in_the_way, time, may_start):
    waiters = [waiter("large", BOB, "AB", 2), waiter("short", BOB, "AB", enforced_time=time)]
    assert bool(starts(snapshot("AB", [in_the_way], waiters))) == may_start


@pytest.mark.parametrize(
    ("count", "terms", "may_start"),
    [
        (1, {"preemptible": True}, True),
        (1, {"preemptible": True, "is_never_paused": True}, False),
        (1, {"preemptible": True, "is_never_paused": True, "enforced_time": 60}, True),
        (2, {"preemptible": True}, False),
        (2, {"preemptible": True, "resumes": True}, True),
        (2, {"preemptible": True, "may_requeue": True}, True),
        (1, {"time": 60}, False),
        (1, {"reserves": 60}, False),
    ],
)
def test_work_that_gives_way_borrows_gpus_while_a_server_is_in_the_way(count, terms, may_start):
    waiters = [waiter("large", BOB, "ABC", 3), waiter("later", CAROL, "ABC", count, **terms)]
    assert bool(starts(snapshot("ABC", [claim(ALICE, "A", gib=10)], waiters))) == may_start


def test_nothing_is_lent_that_could_not_be_taken_back():
    server, spare = claim(ALICE, "A"), waiter("spare", CAROL, "ABC", preemptible=True)
    # A preemptible request has nobody paused.
    first = waiter("large", BOB, "ABC", 3, preemptible=True)._replace(ticket=0)
    assert starts(snapshot("ABC", [server], [first, spare])) == {}
    # This user's last preemptible job has turned out not to be.
    stuck = claim(CAROL, "B", preemptible=True, pause=PauseNote(refusal="NCCL"), is_backfill=True)
    assert starts(snapshot("ABC", [server, stuck], [waiter("large", BOB, "ABC", 3), spare])) == {}


def test_a_borrower_that_cannot_be_paused_is_no_reason_to_lend_more():
    stuck = claim(ALICE, "A", preemptible=True, pause=PauseNote(refusal="NCCL"), is_backfill=True)
    waiters = [waiter("large", BOB, "AB", 2), waiter("short", CAROL, "AB", enforced_time=60)]
    assert starts(snapshot("AB", [stuck], waiters)) == {}


def test_nothing_is_lent_by_a_request_that_can_do_without_the_servers_gpu():
    claims = [claim(ALICE, "A"), claim(ALICE, "B", time=60)]
    waiters = [waiter("two", BOB, "ABC", 2), waiter("short", CAROL, "ABC", enforced_time=HOUR)]
    assert starts(snapshot("ABC", claims, waiters)) == {}


def test_a_request_behind_one_that_waits_for_a_server_lends_its_gpus_too():
    waiters = [waiter("first", BOB, "AB", 2), waiter("second", BOB, "BC", 2)]
    waiters += [waiter("short", BOB, "C", enforced_time=HOUR)]
    assert starts(snapshot("ABC", [claim(ALICE, "A")], waiters)) == {"short": "C"}


def test_borrowers_keep_their_order_and_have_preemptible_ones_paused():
    waiters = [waiter("large", BOB, "ABC", 3), waiter("two", CAROL, "ABC", 2, enforced_time=HOUR)]
    waiters += [waiter("one", CAROL, "ABC", enforced_time=HOUR)]
    short = claim(ALICE, "B", time=60, is_backfill=True)
    assert starts(snapshot("ABC", [claim(ALICE, "A"), short], waiters)) == {}
    spare = claim(ALICE, "B", preemptible=True, pause=PauseNote(True), is_backfill=True)
    plan = make_plan(snapshot("ABC", [claim(ALICE, "A"), spare], waiters))
    assert {key: each.id for key, each in plan.pauses.items()} == {spare.id: "two"}


def test_short_jobs_behind_open_ended_ones_do_not_all_watch_the_gpus():
    waiters = [waiter(str(n), BOB, "AB", enforced_time=HOUR) for n in range(50)]
    assert len(make_plan(snapshot("AB", [claim(ALICE, "AB")], waiters)).front) <= 2


@pytest.mark.parametrize("queue", ["turns", "fifo"])
def test_a_request_that_is_waited_for_goes_ahead_of_its_owners_submitted_jobs(queue):
    def first(held_back_for=0, **terms):
        sweep = waiter("sweep", ALICE, "A", is_submitted=True, **terms)
        sweep = sweep._replace(held_back_since=NOW.wall - held_back_for)
        return order(snapshot("A", [], [sweep, waiter("run", ALICE, "A")], queue=queue))[0]

    assert first() == "run"
    assert first(priority=1) == first(resumes=True) == first(held_back_for=13 * HOUR) == "sweep"


def test_estimates_follow_the_limits_and_stop_at_a_job_without_one():
    times = {"first": 600, "second": None, "third": 60}
    waiters = [waiter(name, BOB, "A", enforced_time=time) for name, time in times.items()]
    assert estimates(snapshot("A", [claim(ALICE, "A", time=HOUR)], waiters)) == {
        "first": HOUR + KILL_DELAY,
        "second": HOUR + 600 + 2 * KILL_DELAY,
    }


def test_no_estimate_is_a_guess():
    waiting = [waiter("w", BOB, "AB", 2)]
    held = reservation(ALICE, "AB", HOUR)
    assert estimates(snapshot("AB", [held], waiting)) == {"w": HOUR}
    # A job inside the reservation may go on after it.
    assert estimates(snapshot("AB", [held, claim(ALICE, "A", outer=(held.id,))], waiting)) == {}
    # Any job may still take the GPU that is not reserved.
    assert estimates(snapshot("AB", [reservation(ALICE, "A", 99 * HOUR)], waiting)) == {}
    # Once her job has ended, Alice holds nothing and has used less, so she goes first.
    state = snapshot("AB", [claim(ALICE, "AB", time=HOUR)], [*waiting, waiter("a", ALICE, "AB")])
    assert estimates(state._replace(recent_use={BOB: RecentUse(1e9, NOW.wall)})) == {}


@pytest.mark.parametrize(("queued", "told"), [(1, ["sweep", "behind"]), (9, ["sweep"])])
def test_no_estimate_overlooks_the_rest_of_a_sweep(queued, told):
    sweep = waiter("sweep", BOB, "AB", enforced_time=60)._replace(sweep=Sweep("s", queued))
    state = snapshot("AB", [claim(ALICE, "AB", time=HOUR)], [sweep, waiter("behind", BOB, "AB")])
    assert list(estimates(state)) == told


def test_a_user_who_holds_nothing_gets_an_estimate_beside_a_sweep():
    waiters = [waiter("sweep", ALICE, "A"), waiter("b", BOB, "A", enforced_time=60)]
    assert estimates(snapshot("A", [claim(ALICE, "A", time=HOUR)], waiters)) == {
        "b": HOUR + KILL_DELAY,
        "sweep": HOUR + 60 + 2 * KILL_DELAY,
    }


def test_backfill_does_not_count_on_the_time_of_a_claim_that_would_be_paused():
    spare = claim(ALICE, "B", time=9 * HOUR, preemptible=True, pause=PauseNote(True))
    waiters = [waiter("all", BOB, "ABC", 3)]
    waiters += [waiter(str(hours), BOB, "ABC", enforced_time=hours * HOUR) for hours in (5, 1)]
    assert starts(snapshot("ABC", [claim(ALICE, "A", time=HOUR), spare], waiters)) == {"1": "C"}


def test_backfill_does_not_put_the_held_back_request_over_its_users_limit():
    waiters = [waiter("both", BOB, "AB", 2), waiter("short", BOB, "AB", enforced_time=60)]
    claims = [claim(ALICE, "A", time=HOUR)]
    assert starts(snapshot("AB", claims, waiters, limits=Limits(2))) == {}
    assert starts(snapshot("AB", claims, waiters, limits=Limits(3))) == {"short": "B"}


def test_a_holder_is_not_held_back_for_its_users_request_that_the_limit_keeps_waiting():
    pool = claim(ALICE, "A", holder=Pool(process()))
    waiters = [waiter("two", ALICE, "ABCD", 2), waiter("more", ALICE, "ABCD", of=pool)]
    assert starts(snapshot("ABCD", [pool], waiters, limits=Limits(2))) == {"more": "B"}


def test_a_users_limit_holds_back_only_that_user():
    limits = Limits(gpus_per_user=2)
    waiters = [waiter("two", ALICE, "ABCD", 2), waiter("one", ALICE, "ABCD")]
    waiters += [waiter("spare", ALICE, "ABCD", preemptible=True), waiter("b", BOB, "ABCD", 2)]
    state = snapshot("ABCD", [claim(ALICE, "A")], waiters, limits=limits)
    assert starts(state) == {"b": "BC", "spare": "D"}


def test_shares_and_preemptible_claims_under_the_limit():
    claims = [claim(ALICE, "A", preemptible=True), claim(ALICE, "B", gib=40)]
    waiters = [waiter(str(n), ALICE, "BC", gib=20) for n in range(3)]
    assert list(starts(snapshot("ABC", claims, waiters, limits=Limits(1)))) == ["0", "1"]


def test_a_holder_is_not_held_back_for_a_waiter_that_needs_its_gpus():
    pool = claim(ALICE, "A", holder=Pool(process()))
    waiters = [waiter("all", BOB, "ABC", 3), waiter("behind", BOB, "ABC")]
    waiters.append(waiter("more", ALICE, "ABC", of=pool))
    plan = make_plan(snapshot("ABC", [pool], waiters))
    assert starts(plan.snapshot) == {"more": "B"}
    # The claim that it got this way does not let it ahead again.
    second = plan.verdicts["more"].claim
    assert starts(snapshot("ABC", [second], waiters)) == {}


def test_a_holder_still_waits_behind_one_that_can_do_without_its_gpus():
    pool = claim(ALICE, "A", holder=Pool(process()))
    waiters = [waiter("two", BOB, "ABC", 2), waiter("more", ALICE, "ABC", of=pool)]
    assert starts(snapshot("ABC", [pool, claim(CAROL, "B")], waiters)) == {}


def test_a_circle_of_waits_is_found():
    def circle(*claims):
        waiters = [waiter(str(each.uid), each.uid, "ABC", of=each) for each in claims[:2]]
        return sorted(
            each.id for each in circle_of_waits(make_plan(snapshot("ABC", claims, waiters)))
        )

    assert circle(claim(ALICE, "AB"), claim(BOB, "C")) == [str(ALICE), str(BOB)]
    assert circle(claim(ALICE, "A"), claim(BOB, "B"), claim(CAROL, "C")) == []
    assert circle(claim(ALICE, "ABC", holder=Pool(process()))) == [str(ALICE)]
    assert circle(claim(ALICE, "ABC", holder=PythonCode(process(), thread=7))) == []


def test_preemptible_requests_come_last_and_resuming_ones_first_among_them():
    waiters = [waiter("new", ALICE, "A", preemptible=True)]
    waiters += [waiter("paused", ALICE, "A", preemptible=True, resumes=True), waiter("b", BOB, "A")]
    assert order(snapshot("A", [claim(BOB, "A")], waiters)) == ["b", "paused", "new"]


def test_only_as_many_claims_are_paused_as_make_room():
    small, other, large = (
        claim(ALICE, "A", gib=gib, preemptible=True, pause=PauseNote(True)) for gib in (10, 20, 50)
    )
    plan = make_plan(snapshot("A", [small, other, large], [waiter("b", BOB, "A", gib=25)]))
    assert list(plan.pauses) == [large.id]


def test_prefer_takes_free_gpus_in_its_order():
    wanted = waiter("w", BOB, "ABCD", 3)
    wanted = wanted._replace(prefers=wanted.prefers._replace(prefer=("D", "C", "B")))
    assert starts(snapshot("ABCD", [claim(ALICE, "C")], [wanted])) == {"w": "DBA"}
