from pathlib import Path
from textwrap import dedent

import pytest

PRELUDE = f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parent / "frameworks")!r})
import gpuselect
from gpuselect._devices.nvidia import cuda
from gpuselect._base.errors import MemoryLimitError, UsageError
from gpuselect._memory.readings import memory_checkpoint
from gpuselect._memory.ledger import MemoryLedger
from gpuselect._memory.pool import memory_pool
from gpuselect._memory.readings import read_all_memory, read_memory
MIB, GIB = 2**20, 2**30

def refusal(error, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except error as raised:
        return str(raised)
    raise AssertionError("it was not refused")
"""


@pytest.fixture
def check(python):
    """Run code against a stand-in driver, and return the child if it succeeded."""

    def run(cards, code, **environment):
        child = python(PRELUDE + dedent(code), **cards.environment, **environment)
        assert child.returncode == 0, child.stderr
        return child

    return run
