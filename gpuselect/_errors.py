"""The errors that gpuselect raises. Each message names the cause and the remedy."""


class GpuSelectError(Exception):
    """The base of every gpuselect error."""

    _exit_status = 69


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

    def __init__(self, message: str, name: str = "CUDA_ERROR_UNKNOWN") -> None:
        super().__init__(message)
        self.name = name


class MemoryLimitError(GpuSelectError):
    """An allocation would pass a limit or a budget."""


class WithdrawnError(GpuSelectError):
    """The request was taken out of the queue before it got its GPUs."""
