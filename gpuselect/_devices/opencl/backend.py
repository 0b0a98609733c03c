"""The back end for OpenCL devices. Slow imports wait until a method needs them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuselect._devices.backend import Backend, Checks, Mps, find_backend
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._errors import DriverError, Finding, Problem, fault, ok
from gpuselect._messages import plural

if TYPE_CHECKING:
    from gpuselect._devices.properties import Query

_CONTEXT_VARIABLE = "PYOPENCL_CTX"
_PROBE_TIMEOUT = 30


class OpenClBackend(Backend):
    """OpenCL reports no memory use, so readings come from the back end of the cards' vendor."""

    name = "opencl"
    mask_names = (_CONTEXT_VARIABLE,)
    has_ordinals = False
    mps = Mps("MPS is a part of CUDA, and the backend is opencl")

    def masks_that_limit_reading(self) -> tuple[str, ...]:
        from gpuselect._devices.opencl import devices

        return devices.MASKS

    def can_use(self, gpu: Gpu) -> bool:
        return gpu.opencl_id is not None

    def why_no_gpu(self) -> Problem:
        return Problem("no GPU was found through OpenCL", "run `gpuselect doctor --backend opencl`")

    def read(self, timeout: float | None = None) -> Machine:
        from gpuselect._devices.opencl import devices

        cards = devices.read_cards(_vendor_backend(), timeout)
        return Machine(devices.read(cards.gpus), cards.topology, self)

    def read_again(self, gpu: Gpu) -> Gpu:
        return _vendor_backend().read_again(gpu)

    def free_memory(self, gpu: Gpu) -> int | None:
        return _vendor_backend().free_memory(gpu)

    def utilization(self, gpu: Gpu) -> int | None:
        return _vendor_backend().utilization(gpu)

    def probe(self, gpu: Gpu) -> str | None:
        from gpuselect._devices import child
        from gpuselect._devices.opencl import driver

        if gpu.fault:
            return gpu.fault
        try:
            child.ask(driver.make_context, gpu.opencl_id, timeout=_PROBE_TIMEOUT)
        except DriverError as error:
            return f"it gives no context: {error}"
        return None

    def close(self) -> None:
        _vendor_backend().close()

    def needs_reset(self) -> bool:
        return _vendor_backend().needs_reset()

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        # A vendor's platform applies that vendor's mask itself, before it lists its devices.
        return list(machine.gpus)

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        # A context cannot span platforms, so it takes the devices of the first one's platform.
        places = [(gpu.opencl_id or "").partition(":") for gpu in gpus]
        platform = places[0][0]
        devices = ",".join(device for each, _, device in places if each == platform)
        return {_CONTEXT_VARIABLE: f"{platform}:{devices}"}

    def query(self) -> "Query":
        from gpuselect._devices.opencl import devices
        from gpuselect._devices.opencl.query import query

        return query(devices.read_cards(_vendor_backend()).gpus)

    def checks(self, source: Backend) -> Checks:
        return {"opencl": lambda: _check_devices(source.read())}


@functools.cache
def _vendor_backend() -> Backend:
    return find_backend(None, None)


def _check_devices(machine: Machine) -> Iterator[Finding]:

    if machine.gpus:
        yield ok(f"OpenCL shows {plural(len(machine.gpus), 'device')}")
    else:
        yield fault("OpenCL shows no device", "install your GPU's OpenCL driver")
