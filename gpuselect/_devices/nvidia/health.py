"""What the driver knows to be wrong with a GPU. These readings are slow, so claims skip them."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia import nvml
from gpuselect._messages import plural

_UNCORRECTED, _SINCE_DRIVER_LOADED = 1, 0
_RECOVERY_ACTION_FIELD = 230
_REBOOT = 2


class Ailment(NamedTuple):
    text: str
    remedy: str
    endangers_jobs: bool = True


def ailments(gpu: Gpu) -> Iterator[Ailment]:
    reset = f"end its jobs and run `nvidia-smi --gpu-reset -i {gpu.index}` as root"
    errors = nvml.ask(gpu, "nvmlDeviceGetTotalEccErrors", _UNCORRECTED, _SINCE_DRIVER_LOADED)
    if errors:
        yield Ailment(f"it has had {plural(errors, 'uncorrected ECC error')}", reset)
    _, _, pending, failed = nvml.ask(gpu, "nvmlDeviceGetRemappedRows") or (0, 0, 0, 0)
    if failed:
        yield Ailment(
            "a bad memory row could not be remapped",
            f"have the card replaced; until then put exclude = [{gpu.index}] in the configuration",
        )
    elif pending:
        yield Ailment("a memory row waits to be remapped", reset, endangers_jobs=False)
    if nvml.ask(gpu, "nvmlDeviceGetRetiredPagesPendingStatus"):
        yield Ailment("a memory page waits to be retired", reset, endangers_jobs=False)
    for field in nvml.ask(gpu, "nvmlDeviceGetFieldValues", [_RECOVERY_ACTION_FIELD]) or ():
        if not field.nvmlReturn and (action := field.value.uiVal):
            remedy = "reboot the machine" if action == _REBOOT else reset
            yield Ailment(f"the driver asks for recovery (action {action})", remedy)
