"""The interface of a driver that can move a process's GPU memory to host memory and back."""

from typing import Literal, Protocol

# A locked process keeps its GPU memory, and its calls to the GPU block. "failed" is for good.
ProcessState = Literal["running", "locked", "checkpointed", "failed"]


class Checkpointer(Protocol):
    """The steps are lock, checkpoint, restore and unlock, and any process may take each of them.

    A step that the driver refuses raises CudaError. The work is done by a thread of the driver
    inside the target process, so every call but `driver_thread` hangs while that thread is stopped.
    """

    def driver_thread(self, pid: int) -> int | None:
        """The ID of that thread, or None if the driver does not tell."""

    def state(self, pid: int) -> ProcessState | None:
        """None if the driver does not tell.

        It waits for a step that is under way, even if the process that began it has died.
        """

    def lock(self, pid: int, timeout: float) -> None: ...

    def checkpoint(self, pid: int) -> None: ...

    def restore(self, pid: int) -> None:
        """Without room on the GPU this fails, and the process can then never be restored."""

    def unlock(self, pid: int) -> None: ...
