"""Experiments with real PyTorch, on processors."""

import sys
from pathlib import Path

import pytest

from tests.pushing_out import check_five_requeues
from tests.standin import Card
from tests.support import cli
from tests.sweeps.helpers import jobs, submit

pytestmark = pytest.mark.recipe


def test_two_ranks_that_are_pushed_out_five_times_end_with_the_same_loss(driver, monkeypatch):
    monkeypatch.delenv("GPUSELECT_MACHINE")
    # This driver is too old to pause a job.
    driver([Card()], version="565.57.01")
    check_five_requeues()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_ranks_own_error_is_found_behind_the_report_of_torchrun(one_gpu, ranks):
    Path("train.py").write_text(
        "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()\n"
        "if d.get_rank() == 0: raise ValueError('the loss is nan')\n"
        "import time; time.sleep(60)"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    submit("--", *torchrun, f"--nproc-per-node={ranks}", "train.py")
    cli("wait")
    assert jobs()[0]["error"] == "ValueError: the loss is nan"
