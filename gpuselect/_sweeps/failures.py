"""Why a job has failed or could not start, and how that reaches its log."""

import contextlib
import errno
import io
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator

from gpuselect._base.errors import GpuBusyError, GpuSelectError, NoSuchGpuError, Problem
from gpuselect._base.messages import say
from gpuselect._base.units import KIB
from gpuselect._commands.job import CommandError
from gpuselect._sweeps.folder import append_to_log
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.selection import Chosen

# Why a job failed: the last error line in its log, and which jobs failed alike.

_LAST_OUTPUT = 64 * KIB
_LONGEST_LINE = 500
# An error that much other output has followed is not what ended the job.
_MOST_LINES_AFTER = 50
# Later in a long message, even the wording depends on the state of the machine.
_COMPARED = 100

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]")
_RANK = re.compile(r"^\[rank\d+\]: ?")
_ERROR = re.compile(
    r"(Error|Exception)(:|$)|\b(ERROR|FATAL|Killed|Aborted)\b|\b(?i:nan\b|error:|fatal\b|panic"
    r"|out.?of.?memory|segmentation fault|assertion .* failed|not found|no such file|denied"
    r"|failed to allocate)|_ERROR_|(cuda|hip)Error|_FAIL(ED|URE)\b"
)
# What follows the real error: advice, warnings at exit, and the summaries of launchers.
_NOISE = re.compile(
    r"^\W*$|^(gpuselect|wandb): |Warning:|^\[?W\d+ |^(During handling|The above exception)"
    r"|^(CUDA kernel errors|For debugging consider|Compile with `TORCH_|Search for `cudaError)"
    r"|^For simplicity, JAX|warnings\.warn\(|^frame #\d|^Exception raised from"
)
# These only pass on the failure of another process, whose own error stands above them.
_RELAYED = re.compile(
    r"CalledProcessError|See root cause above|^make(\[\d+\])?: \*\*\*|^srun: error:|^raise \w+"
    r"|exits with return code|conda\.cli\.main_run|\bAborted( +\(core dumped\))?( |$)"
)
# Python prints these as it exits, and they are never why it does.
_IGNORED_EXCEPTION = re.compile(r"^Exception ignored.*\n(Traceback.*\n| .*\n)*.*", re.MULTILINE)
# torchrun reports a rank's death with a traceback of its own, and so does Open MPI with a box.
_LAUNCHER_REPORT = re.compile(
    r"^.*(elastic/multiprocessing/api.py:\d+\] |elastic.multiprocessing.api:)(failed|Sending)"
    r"|^-{70,}\n(Primary job|(prterun|mpirun|mpiexec) (detected|noticed|has exited)|MPI_ABORT)",
    re.MULTILINE,
)
_FIGURE = re.compile(r"0x[0-9a-f]+|-?\d[\d.]*(e[-+]?\d+)?( ?([KMGT]i?B|bytes)\b)?")


def last_output(path: str, offset: int) -> bytes:
    """The end of what a file holds after this offset. The file may have any size."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(offset, os.fstat(file.fileno()).st_size - _LAST_OUTPUT))
        return file.read(_LAST_OUTPUT)
    return b""


def error_line(output: bytes) -> str | None:
    """The last line that reads like an error, or else the last line."""
    own, whole = _texts(output)
    return _last_error(own) or _last_error(whole)


def last_error(output: bytes) -> str:
    """The last line that reads like an error, if any, and the rest of its message."""
    lines = [line for line in _texts(output)[0].splitlines() if not _is_passed_over(line)]
    lines = lines[-_MOST_LINES_AFTER:]
    found = (at for at in reversed(range(len(lines))) if _ERROR.search(lines[at][:_LONGEST_LINE]))
    return "\n".join(line[: 4 * _LONGEST_LINE] for line in lines[next(found, len(lines)) :])


def _is_passed_over(line: str) -> bool:
    line = _RANK.sub("", line.strip()[:_LONGEST_LINE]).strip()
    return bool(_NOISE.search(line) or _RELAYED.search(line))


def _texts(output: bytes) -> tuple[str, str]:
    """The text before a launcher's report, and the whole text."""
    text = _TERMINAL_CODE.sub("", output.decode(errors="replace")).replace("\0", "")
    text = _IGNORED_EXCEPTION.sub("", text)
    report = _LAUNCHER_REPORT.search(text)
    return text[: report.start() if report else None], text


def _last_error(text: str) -> str | None:
    lines: list[str] = []
    for raw in reversed(text.splitlines()):
        line = _RANK.sub("", raw.strip()[:_LONGEST_LINE]).strip()
        if _NOISE.search(line):
            continue
        if _ERROR.search(line):
            return line
        lines.append(line)
        if len(lines) > _MOST_LINES_AFTER:
            break
    return lines[0] if lines else None


def error_of(chosen: Chosen) -> str | None:
    """None for a job that has not ended, has succeeded, or has failed without a word."""
    job = chosen.job
    if not job.has_ended() or job.state == "done":
        return None
    if job.state == "cancelled":
        return job.reason or "it was cancelled on request"
    return job.reason or error_line(
        last_output(chosen.log(), job.attempt.log_offset if job.attempt else 0)
    )


def group_failures(failed: Iterable[Chosen]) -> list[tuple[str | None, list[Chosen]]]:
    """Each error with its jobs, commonest first. Errors that differ only in figures are one."""
    groups: dict[object, tuple[str | None, list[Chosen]]] = {}
    for each in failed:
        error, job = error_of(each), each.job
        cause = job.reason or (job.exit_status, _FIGURE.sub("0", error or "")[:_COMPARED])
        groups.setdefault((job.state, cause), (error, []))[1].append(each)
    return sorted(groups.values(), key=lambda group: -len(group[1]))


# Telling a fault that may pass from one that keeps a job from ever starting.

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


# Where messages go in a dispatcher: each thread's to the log of the job that it works for.

_of_thread = threading.local()


class _Router(io.TextIOBase):
    def write(self, text: str) -> int:
        if log := getattr(_of_thread, "log", None):
            append_to_log(log, text.encode(errors="backslashreplace"))
        return len(text)


def route_messages() -> None:
    """From now on stderr goes nowhere, except inside `messages_to`."""
    sys.stderr = _Router()
    sys.excepthook = lambda _kind, error, _trace: report_bug(error)


@contextlib.contextmanager
def messages_to(log: str | None) -> Iterator[None]:
    before, _of_thread.log = getattr(_of_thread, "log", None), log
    try:
        yield
    finally:
        _of_thread.log = before


def report_if_bug(error: BaseException) -> None:
    if not isinstance(error, OSError | GpuSelectError | ImportError):
        report_bug(error)


def report_bug(error: BaseException) -> None:
    """Write the traceback to the dispatcher's own log."""
    with contextlib.suppress(OSError):
        os.write(2, "".join(traceback.format_exception(error)).encode(errors="backslashreplace"))
