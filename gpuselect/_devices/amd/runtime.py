"""HIP in this process. gpuselect never loads it, and so goes by what it can see of it."""

import os
from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._devices import sysfs


class HipRuntime:
    """HIP reads the masks once, as it starts. This remembers what they were."""

    def __init__(self, mask_names: Sequence[str]) -> None:
        self._mask_names = mask_names
        self._masks: dict[str, str] | None = None
        self._has_started = False

    def masks(self, settle: bool = False) -> dict[str, str] | None:
        """The masks that are in force, or None while they can still be changed.

        A thread that is given an ordinal passes `settle`, since new masks would make it wrong.
        """
        if not self._has_started:
            now = {name: os.environ[name] for name in self._mask_names if name in os.environ}
            self._has_started = _has_kfd_open()
            self._masks = now if self._has_started or settle or self._masks == now else None
        return self._masks

    def has_started(self) -> bool:
        self.masks()
        return self._has_started


def _has_kfd_open() -> bool:
    """ROCm opens /dev/kfd as it starts, and keeps it open."""
    kfd = {"/dev/kfd", os.path.realpath(sysfs.path("dev/kfd"))}
    return not kfd.isdisjoint(_processes.open_files("self").values())
