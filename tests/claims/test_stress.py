import json
import sys
from pathlib import Path

import pytest

from tests import witness
from tests.accounts import needs_root
from tests.support import output, python_job, run

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parents[2]


def test_the_four_promises_hold_under_random_kills():
    command = [sys.executable, "-m", "tests.stress", "--claims=100", "--kills=20", "--at-once=12"]
    tally = json.loads(output(run(*command, cwd=ROOT)))
    assert tally["served"] >= 100 and tally["killed"] >= 20


def test_they_hold_with_submitted_and_preemptible_jobs():
    options = ["--claims=60", "--kills=10", "--at-once=8", "--supervised=0.5"]
    tally = json.loads(output(run(sys.executable, "-m", "tests.stress", *options, cwd=ROOT)))
    assert tally["submitted"] >= 10


@needs_root
def test_nobody_starves_when_accounts_take_turns(public):
    options = ["--claims=80", "--kills=10", "--at-once=12", "--accounts=3"]
    tally = json.loads(output(run(sys.executable, "-m", "tests.stress", *options, cwd=ROOT)))
    assert tally["served"] >= 80


@pytest.mark.parametrize(
    ("mask", "count", "percent", "verdict"),
    [("0", 1, 40, 0), ("0", 1, 41, witness.OVERLAP), ("1,1", 2, 100, witness.WRONG_SET)],
)
def test_the_witness_notices_a_broken_promise(tmp_path, mask, count, percent, verdict):
    code = f"""
        from tests import witness
        witness.time.sleep = lambda _: input("working\\n")
        witness.occupy("{tmp_path}", 1, 60, 0)
    """
    python_job(code, CUDA_VISIBLE_DEVICES="0", PYTHONPATH=ROOT).line()
    arguments = (witness.__file__, tmp_path, count, percent, 0)
    assert run(sys.executable, *arguments, CUDA_VISIBLE_DEVICES=mask).returncode == verdict
