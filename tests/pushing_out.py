"""A two-rank training run that is pushed out again and again, on a real GPU or on processors."""

import sys
from pathlib import Path

from tests.support import cli, holder, output, run
from tests.sweeps.helpers import lines_of, stored, submit, until

_PROGRAM = Path(__file__).with_name("gpu") / "programs/two_ranks.py"
_TRAIN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def check_five_requeues():
    """Call it in an empty folder, with one GPU."""
    (job_id,) = submit("--preemptible", "--requeue", "--", *_TRAIN, _PROGRAM)
    for attempt in range(1, 6):
        until(lambda: len(lines_of("training")) == attempt)  # noqa: B023
        holder().finish()
    Path("hurry").touch()
    output(cli("wait"))
    first_steps = list(map(int, lines_of("training")))
    assert (stored()[job_id].attempts, first_steps) == (6, sorted(set(first_steps)))

    Path("checkpoint.pt").unlink()
    undisturbed = output(run(*_TRAIN, _PROGRAM))
    assert undisturbed.startswith("loss ")
    assert undisturbed in output(cli("logs", job_id)).splitlines()
