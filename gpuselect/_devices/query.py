"""The public way to every property of the devices."""

import os

from gpuselect._config import described_machine
from gpuselect._devices.backend import find_backend
from gpuselect._devices.properties import Query


def query_gpus(
    *, machine: str | os.PathLike[str] | None = None, backend: str | None = None
) -> Query:
    """The driver's versions and every property of each device, by index.

    A child process asks CUDA, once, so the caller's mask and current device stay as they are.
    """
    return find_backend(backend, os.fspath(machine) if machine else described_machine()).query()
