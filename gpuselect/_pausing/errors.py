"""What can go wrong in pausing and resuming."""

from gpuselect._errors import GpuSelectError
from gpuselect._records import ClaimRecord


class CannotPauseError(GpuSelectError):
    """The job is not known to come back, and runs on unharmed."""

    def __init__(self, claim: ClaimRecord, obstacle: str, lasts: float = 0.0) -> None:
        super().__init__(
            f"claim {claim.id} cannot be paused: {obstacle}",
            f"let it run on, or end it with `gpuselect cancel {claim.id}`",
        )
        self.obstacle = obstacle
        # The seconds for which another attempt is pointless.
        self.lasts = lasts


class RestoreFailedError(GpuSelectError):
    def __init__(self, claim_id: str) -> None:
        super().__init__(
            f"the driver could not restore the GPU memory of claim {claim_id}, and that job can "
            "never go on (most likely a program outside gpuselect took the room)",
            "a submitted job is run again, and any other must be ended with `gpuselect cancel "
            f"{claim_id}`",
        )


class JobEndedError(GpuSelectError):
    def __init__(self, claim_id: str) -> None:
        super().__init__(f"claim {claim_id} has ended", "see `gpuselect history`")


class BusyError(Exception):
    """Another process is pausing or resuming the job."""
