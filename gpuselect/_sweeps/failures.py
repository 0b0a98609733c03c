"""Telling a fault that may pass from one that keeps a job from ever starting."""

import errno

from gpuselect._errors import GpuBusyError, GpuSelectError, NoSuchGpuError, Problem
from gpuselect._jobs.become import CommandError
from gpuselect._messages import say
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.messages import messages_to, report_if_bug
from gpuselect._sweeps.submission import Submission

_LASTING_ERRORS = (errno.E2BIG, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOEXEC)


def may_pass(error: Exception) -> bool:
    """Whether the cause is not the job's own, and may go away. No job fails for such a cause."""
    if isinstance(error, GpuSelectError):
        return not isinstance(error, NoSuchGpuError | GpuBusyError | CommandError)
    if isinstance(error, OSError):
        return error.errno not in _LASTING_ERRORS
    return isinstance(error, ImportError | MemoryError)


def describe(error: BaseException) -> Problem:
    if isinstance(error, GpuSelectError):
        return Problem(error.cause, error.remedy)
    if isinstance(error, OSError):
        return Problem(
            f"{error.filename or 'starting a job'}: {error.strerror}", "see `gpuselect doctor`"
        )
    return Problem(
        f"gpuselect itself failed with {error!r}", "reinstall it, and see `gpuselect doctor`"
    )


def refuse(submission: Submission, job: Job, revision: int, error: Exception) -> None:
    report_if_bug(error)
    problem = describe(error)
    with messages_to(submission.log(job)):
        say(str(problem))
    status = error._exit_status if isinstance(error, GpuSelectError) else 126
    reason = f"it did not start: {problem.cause}"
    submission.record("refuse", job=job.id, revision=revision, status=status, reason=reason)
