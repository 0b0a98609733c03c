"""Which claims the plan pauses."""

from gpuselect._base.records import PauseNote
from gpuselect._scheduling.plan import make_plan
from tests.scheduling.snapshots import ALICE, BOB, claim, snapshot, waiter


def spare(gpus, gib=None, step=None):
    return claim(ALICE, gpus, gib=gib, preemptible=True, pause=PauseNote(True, step=step))


def paused(gpus, claims, *waiters):
    pauses = make_plan(snapshot(gpus, claims, waiters)).pauses
    return [each for each in claims if each.id in pauses]


def test_the_fewest_are_found_among_many_shares():
    many = [spare(gpu, gib=10) for gpu in "ABCDEFG" for _ in range(8)]
    few = [spare("H", gib=25) for _ in range(3)]
    assert paused("ABCDEFGH", [*many, *few], waiter("w", BOB, "ABCDEFGH")) == few


def test_one_claim_on_two_gpus_is_better_than_two_claims():
    claims = [spare("A"), spare("B"), spare("CD")]
    assert paused("ABCD", claims, waiter("w", BOB, "ABCD", 2)) == claims[2:]


def test_nothing_is_paused_in_vain():
    claims = [spare("A"), claim(ALICE, "B")]
    assert paused("AB", claims, waiter("two", BOB, "AB", 2)) == []
    assert paused("ABC", claims, waiter("has a free one", BOB, "ABC")) == []
    assert paused("AB", claims, waiter("spare", BOB, "AB", preemptible=True)) == []
    assert paused("AB", claims, waiter("its own", ALICE, "AB", of=claims[0])) == []


def test_a_job_whose_memory_is_already_out_goes_before_any_other():
    claims = [spare("A"), spare("B", gib=30, step="resuming"), spare("B", gib=30, step="pausing")]
    assert paused("AB", claims, waiter("w", BOB, "AB")) == claims[1:]


def test_each_waiter_gets_a_claim_of_its_own_paused():
    claims = [spare("A"), spare("B"), spare("C")]
    assert len(paused("ABC", claims, waiter("v", BOB, "ABC"), waiter("w", BOB, "ABC"))) == 2
