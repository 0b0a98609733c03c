"""The back end for a described machine."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuselect._devices.backend import (
    NO_GPU_MASKS,
    Backend,
    Checks,
    Runtime,
    all_backends,
    find_backend,
)
from gpuselect._devices.described.file import load_description, resolve_description
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._errors import DriverError, Finding, Problem, UsageError, ok
from gpuselect._messages import plural, say_once

if TYPE_CHECKING:
    from gpuselect._devices.properties import Query

# A script that has told its user about the machine sets this to its name, to silence the notice.
_ANNOUNCED_VARIABLE = "GPUSELECT_MACHINE_ANNOUNCED"
# CUDA and HIP stop reading a mask at an entry that is no GPU, so after this one they see none.
_NO_GPU = "-1,"


class DescribedBackend(Backend):
    """Reads its GPUs from a file, and reads and writes masks as the back end that it imitates."""

    description: str
    is_real = False
    # Claims on imaginary GPUs stay apart from real ones, even if the UUIDs are the same.
    subfolder = "described"

    def __init__(self, machine: str, imitated: Backend | None) -> None:
        self.description = resolve_description(machine)
        self._imitated = imitated or _backend_for(self.description)
        self.name = self._imitated.name
        self.has_ordinals = self._imitated.has_ordinals
        self.mask_names = self._imitated.mask_names
        self.runtime = _RealRuntime(self.description)

    def can_use(self, gpu: Gpu) -> bool:
        return self._imitated.can_use(gpu)

    def why_no_gpu(self) -> Problem:
        return Problem(
            f"no GPU was found in the described machine {self.description} for the {self.name} "
            "backend",
            "describe one, or try --machine dgx-a100",
        )

    def read(self, timeout: float | None = None) -> Machine:
        gpus, topology = load_description(self.description)
        announced = os.environ.get(_ANNOUNCED_VARIABLE)
        if not announced or resolve_description(announced) != self.description:
            say_once(f"using the described machine {self.description}, not real GPUs")
        return Machine(tuple(filter(self.can_use, gpus)), topology, self)

    def read_again(self, gpu: Gpu) -> Gpu:
        return next((each for each in self.read().gpus if each.uuid == gpu.uuid), gpu)

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return self._imitated.visible_gpus(machine, _as_described(environment))

    def narrowest_mask(self, machine: Machine, environment: Mapping[str, str]) -> str:
        return self._imitated.narrowest_mask(machine, _as_described(environment))

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        masks = self._imitated.mask_variables(gpus, machine, ids, environment)
        if not _real_backend():
            return masks
        say_once("this job sees none of the real GPUs here; to use them, unset GPUSELECT_MACHINE")
        return masks | {
            name: _NO_GPU + masks[name] if name in masks else "" for name in NO_GPU_MASKS
        }

    def driver_obstacle(self) -> str | None:
        # No job holds memory on a described GPU, so stopping it is enough.
        return None

    def query(self) -> "Query":
        from gpuselect._devices.properties import Query, properties_of

        return Query(
            gpus=tuple(properties_of(gpu, {}) for gpu in self.read().gpus),
            note="a described machine has only the properties in its description",
        )

    def checks(self, source: Backend) -> Checks:
        return self._imitated.checks(source) | {"driver": self._check_file}

    def _check_file(self) -> Iterator[Finding]:

        count = plural(len(self.read().gpus), "GPU")
        yield ok(f"not checked: the described machine {self.description} has {count}")


class _RealRuntime(Runtime):
    """No mask can hide the real GPUs from a thread, or from CUDA once it has started."""

    def __init__(self, description: str) -> None:
        self._description = description

    def gpus(self, machine: Machine, start: bool = False) -> None:
        real = _real_backend()
        if real and (start or (real.runtime.has_started() and real.runtime.gpus(real.read()))):
            raise UsageError(
                f"this claim is on the described machine {self._description}, but its work would "
                "run on a real GPU",
                "unset GPUSELECT_MACHINE",
            )


@functools.cache
def _real_backend() -> Backend | None:
    """That of this machine's own GPUs, on which a described machine's job must not land."""
    backend = find_backend(None, None)
    try:
        return backend if backend.read().gpus else None
    except DriverError:
        return backend
    finally:
        backend.close()


def _as_described(environment: Mapping[str, str]) -> Mapping[str, str]:
    masks = {name: environment[name] for name in NO_GPU_MASKS if name in environment}
    return {**environment, **{name: mask.removeprefix(_NO_GPU) for name, mask in masks.items()}}


def _backend_for(description: str) -> Backend:
    """The first back end that can use one of the file's GPUs."""
    backends = all_backends()
    try:
        gpus = load_description(description).gpus
    except UsageError:
        # `read` reports what is wrong with the file.
        gpus = ()
    return next((each for each in backends if any(map(each.can_use, gpus))), backends[0])
