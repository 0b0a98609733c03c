"""HIP in this process. gpuselect never loads it, and so goes by what it can see of it."""

import functools
import os
from collections.abc import Callable

from gpuselect import _processes
from gpuselect._devices import sysfs
from gpuselect._devices.backend import Backend, Runtime
from gpuselect._devices.frameworks import ask_frameworks, tell_frameworks
from gpuselect._devices.gpu import Gpu, Machine


class HipRuntime(Runtime):
    """HIP reads the masks once, as it starts. This remembers what they were."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._masks: dict[str, str] | None = None
        self._has_started = False

    def masks(self, settle: bool = False) -> dict[str, str] | None:
        """The masks that are in force, or None while they can still be changed.

        A thread that is given an ordinal passes `settle`, since new masks would make it wrong.
        """
        if not self._has_started:
            names = self._backend.mask_names
            now = {name: os.environ[name] for name in names if name in os.environ}
            self._has_started = _has_kfd_open()
            self._masks = now if self._has_started or settle or self._masks == now else None
        return self._masks

    def has_started(self) -> bool:
        self.masks()
        return self._has_started

    def gpus(self, machine: Machine, start: bool = False) -> list[Gpu] | None:
        masks = self.masks(settle=start)
        return None if masks is None else self._backend.visible_gpus(machine, masks)

    def note_mask(self) -> None:
        self.masks()

    def current_ordinal(self) -> int | None:
        return ask_frameworks() if self.has_started() else None

    def ordinal_in_use(self, gpu: Gpu) -> int | None:
        seen = self.gpus(self._backend.read()) if self.has_started() else None
        return next((at for at, each in enumerate(seen or ()) if each.uuid == gpu.uuid), None)

    def remember_current(self) -> Callable[[], None]:
        ordinal = self.current_ordinal()
        return (lambda: None) if ordinal is None else functools.partial(tell_frameworks, ordinal)

    def set_current(self, ordinal: int) -> None:
        tell_frameworks(ordinal)


def _has_kfd_open() -> bool:
    """ROCm opens /dev/kfd as it starts, and keeps it open."""
    kfd = {"/dev/kfd", os.path.realpath(sysfs.path("dev/kfd"))}
    return not kfd.isdisjoint(_processes.open_files("self").values())
