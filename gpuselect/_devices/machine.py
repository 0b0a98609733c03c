"""The one way to read the machine: real hardware, or the description that the user named."""

import os

from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._errors import UsageError
from gpuselect._messages import say_once

MACHINE_VARIABLE = "GPUSELECT_MACHINE"
BACKENDS = ("cuda", "opencl")


def parse_backend(name: object) -> str:
    backend = str(name).strip().lower()
    if backend not in BACKENDS:
        raise UsageError(f"{name!r} is not a backend; use {' or '.join(BACKENDS)}")
    return backend


def described_machine() -> str | None:
    return os.environ.get(MACHINE_VARIABLE) or None


def read_machine(description: str | None = None, backend: str = "cuda") -> Machine:
    description = description or described_machine()
    opencl_wanted = parse_backend(backend) == "opencl"
    if description:
        from gpuselect._devices.description import load_description

        machine = load_description(description)
        say_once(f"using the described machine {description}, not real GPUs")
        if opencl_wanted:
            return machine._replace(gpus=tuple(gpu for gpu in machine.gpus if gpu.opencl_id))
        return machine

    from gpuselect._devices import nvml
    from gpuselect._devices.nvml_topology import TOPOLOGY

    if opencl_wanted:
        from gpuselect._devices import opencl

        return Machine(opencl.read(), TOPOLOGY)
    return Machine(nvml.read_gpus(), TOPOLOGY)


def free_memory(machine: Machine, gpu: Gpu) -> int | None:
    """The one reading that is cheap enough to poll."""
    if machine.description:
        return read_again(machine, gpu).memory_free

    from gpuselect._devices import nvml

    memory = nvml.ask(gpu, "nvmlDeviceGetMemoryInfo")
    return None if memory is None else int(memory.free)


def read_again(machine: Machine, gpu: Gpu) -> Gpu:
    """Fresh memory and process readings of one GPU."""
    if machine.description:
        fresh = read_machine(machine.description).gpus
        return next((each for each in fresh if each.uuid == gpu.uuid), gpu)

    from gpuselect._devices import nvml

    return nvml.read_again(gpu)
