"""The errors that gpuselect raises, and what `doctor` finds. Each has a cause and a remedy."""

from typing import Literal, NamedTuple


class Problem(NamedTuple):
    """Something that is wrong, and what to do about it. As text, it is the message for people."""

    cause: str
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause


class GpuSelectError(Exception):
    """The base of every gpuselect error."""

    _exit_status = 69

    def __init__(self, cause: object = "", remedy: str | None = None) -> None:
        self.cause, self.remedy = str(cause), remedy
        super().__init__(str(Problem(self.cause, remedy)))


class UsageError(GpuSelectError, ValueError):
    """An argument, variable or file is malformed."""

    _exit_status = 2


class NoSuchGpuError(GpuSelectError):
    """This machine can never meet the request."""


class GpuBusyError(GpuSelectError, TimeoutError):
    """The request could be met, but the wait ran out."""

    _exit_status = 75


class DriverError(GpuSelectError):
    """The GPU driver is installed but does not work."""


class CudaError(DriverError):
    """A CUDA call failed. `name` is CUDA's name for it, such as CUDA_ERROR_OUT_OF_MEMORY."""

    def __init__(
        self, cause: str, remedy: str | None = None, *, name: str = "CUDA_ERROR_UNKNOWN"
    ) -> None:
        super().__init__(cause, remedy)
        self.name = name


class MemoryLimitError(GpuSelectError):
    """An allocation would pass a limit or a budget."""


class WithdrawnError(GpuSelectError):
    """The request was taken out of the queue before it got its GPUs."""


class Finding(NamedTuple):
    level: Literal["ok", "warning", "fault"]
    text: str
    remedy: str | None = None


def ok(text: str) -> Finding:
    return Finding("ok", text)


def warning(text: str, remedy: str | None) -> Finding:
    return Finding("warning", text, remedy)


def fault(text: str, remedy: str | None) -> Finding:
    return Finding("fault", text, remedy or "mend that, and run this again")
