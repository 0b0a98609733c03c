"""The back end for a described machine."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuselect._devices.backend import BACKEND_NAMES, Backend, Checks, find_backend
from gpuselect._devices.described.file import load_description, resolve_description
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._messages import plural, say_once

if TYPE_CHECKING:
    from gpuselect._devices.properties import Query
    from gpuselect._findings import Finding


class DescribedBackend(Backend):
    """Reads its GPUs from a file, and reads and writes masks as the back end that it imitates."""

    description: str
    is_real = False
    # Claims on imaginary GPUs stay apart from real ones, even if the UUIDs are the same.
    subfolder = "described"

    def __init__(self, machine: str, imitated: Backend | None) -> None:
        self.description = resolve_description(machine)
        self._imitated = imitated or find_backend(BACKEND_NAMES[0], None)
        self.name = self._imitated.name
        self.has_ordinals = self._imitated.has_ordinals

    def no_gpu_message(self) -> str:
        return (
            f"no GPU was found in the described machine {self.description} for the {self.name} "
            "backend; describe one, or try --machine dgx-a100"
        )

    def read(self, timeout: float | None = None) -> Machine:
        gpus, topology = load_description(self.description)
        say_once(f"using the described machine {self.description}, not real GPUs")
        # Without ordinals, a device can be addressed only by its OpenCL ID.
        usable = tuple(gpu for gpu in gpus if self.has_ordinals or gpu.opencl_id)
        return Machine(usable, topology, self)

    def read_again(self, gpu: Gpu) -> Gpu:
        return next((each for each in self.read().gpus if each.uuid == gpu.uuid), gpu)

    @functools.cached_property
    def mask_names(self) -> tuple[str, ...]:
        return self._imitated.mask_names

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return self._imitated.visible_gpus(machine, environment)

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        return self._imitated.mask_variables(gpus, machine, ids, environment)

    def query(self) -> "Query":
        from gpuselect._devices.properties import Query, properties_of

        return Query(
            gpus=tuple(properties_of(gpu, {}) for gpu in self.read().gpus),
            note="a described machine has only the properties in its description",
        )

    def checks(self, source: Backend) -> Checks:
        return self._imitated.checks(source) | {"driver": self._check_file}

    def _check_file(self) -> Iterator["Finding"]:
        from gpuselect._findings import ok

        count = plural(len(self.read().gpus), "GPU")
        yield ok(f"not checked: the described machine {self.description} has {count}")
