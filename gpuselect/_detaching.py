"""Cutting a forked process loose from the job that it serves."""

import contextlib
import os
import signal


def detach(keep: list[int], name: str) -> None:
    """Close all but these descriptors, leave the working directory, and take this name in `ps`."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor not in (*keep, null) and not _is_drivers(descriptor):
                os.dup2(null, descriptor) if descriptor <= 2 else os.close(descriptor)
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as comm:
        comm.write(name)


def _is_drivers(descriptor: int) -> bool:
    """NVML closes what it has inherited when it is started again, whatever has that number then."""
    return os.readlink(f"/proc/self/fd/{descriptor}").startswith("/dev/nvidia")
