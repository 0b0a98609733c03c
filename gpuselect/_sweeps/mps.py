"""What a private MPS server means for a sweep, whose jobs can take each other down."""

import signal

from gpuselect._supervisor.mps.faults import shows_shared_fault
from gpuselect._supervisor.mps.server import log_path
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.order import Order
from gpuselect._sweeps.submission import Submission

# A job that was taken down this often runs without MPS. No neighbour can reach it there, and if
# the fault was its own, it harms no neighbour again.
_MOST_TIMES_TAKEN_DOWN = 2
_KILLED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)


def uses_mps(order: Order, job: Job) -> bool:
    return order.mps and job.times_taken_down < _MOST_TIMES_TAKEN_DOWN


def mps_group(submission: Submission) -> str:
    """On another host, each job of a sweep is a submission of its own."""
    return submission.order.job_variables.get("GPUSELECT_SWEEP", submission.id)


def was_taken_down(exit_status: int | None, last_errors: str) -> bool:
    """For a job that has failed under MPS. The one that was killed is not run again."""
    return exit_status not in _KILLED and shows_shared_fault(last_errors)


def taken_down_message(submission: Submission, job: Job) -> str:
    is_last = job.times_taken_down + 1 == _MOST_TIMES_TAKEN_DOWN
    return (
        "this job failed with a fault of its MPS server, as when a job beside it is killed; it "
        f"will be run again{' without MPS' * is_last}, which uses up no retry; the server's "
        f"log is {log_path(mps_group(submission))}"
    )
