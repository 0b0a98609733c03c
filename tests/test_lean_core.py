"""Whoever does not need a feature never imports it."""

import re

from gpuselect._claims.claimant import RANK_VARIABLE
from gpuselect._claims.launchers import LAUNCHERS
from tests.standin import Card
from tests.support import output, python

FEATURES = (
    "rank|gang|seat|sweep|paus|preempt|supervisor|place|budget|pinning.limits|amd|opencl|wait"
)


def test_a_plain_claim_imports_only_the_core_and_locks_through_filelock(driver):
    driver([Card(), Card()])
    locks, *modules = output(
        python("""
            import sys, filelock
            from unittest.mock import Mock
            filelock.lock_descriptor = Mock(wraps=filelock.lock_descriptor)
            from gpuselect import claim_best_gpu
            with claim_best_gpu(): pass
            ours = (name for name in sys.modules if name.startswith("gpuselect"))
            print(filelock.lock_descriptor.call_count, *ours)
        """)
    ).split()
    assert [name for name in modules if re.search(FEATURES, name)] == []
    assert len(modules) < 70
    # One is the folder's, and one the claim's.
    assert locks == "2"


def test_the_core_notices_the_ranks_of_every_launcher():
    assert all(RANK_VARIABLE.search(launcher.local_rank) for launcher in LAUNCHERS)
