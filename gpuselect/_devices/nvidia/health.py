"""The one judgement of a card's health, which claims, status, metrics and doctor all go by."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuselect._devices.nvidia.nvml import optional
from gpuselect._messages import plural

_UNCORRECTED, _SINCE_DRIVER_LOADED = 1, 0
_RECOVERY_ACTION_FIELD = 230
# In a remedy, {index} stands for the card's index.
_RESET = "end its jobs and run `nvidia-smi --gpu-reset -i {index}` as root"
_RECOVERIES = {
    2: "reboot the machine",
    3: "end the jobs that use it together with other GPUs",
    5: "recover the IMEX domain that it belongs to",
}


class Ailment(NamedTuple):
    text: str
    remedy: str
    # Whether CUDA may leave the card out when it numbers the GPUs.
    may_hide_card: bool = False


def verdict(device: Any) -> tuple[str | None, bool]:
    """Why the card must not be offered (or None), and whether it has memory errors at most."""
    ailments = list(faults(device))
    reason = ", and ".join(ailment.text for ailment in ailments) or None
    return reason, not any(ailment.may_hide_card for ailment in ailments)


def faults(device: Any) -> Iterator[Ailment]:
    """What would endanger a job on the card."""
    errors = optional("nvmlDeviceGetTotalEccErrors", device, _UNCORRECTED, _SINCE_DRIVER_LOADED)
    if errors:
        yield Ailment(f"it has had {plural(errors, 'uncorrected ECC error')}", _RESET)
    *_, remapping_failed = optional("nvmlDeviceGetRemappedRows", device) or (False,)
    if remapping_failed:
        yield Ailment("a bad memory row could not be remapped", "have the card replaced")
    for field in optional("nvmlDeviceGetFieldValues", device, [_RECOVERY_ACTION_FIELD]) or ():
        if not field.nvmlReturn and (action := field.value.uiVal):
            remedy = _RECOVERIES.get(action, _RESET)
            yield Ailment(
                f"the driver asks for recovery (action {action})", remedy, may_hide_card=True
            )


def pending_repairs(device: Any) -> Iterator[Ailment]:
    """What the next reset will mend. Jobs are safe meanwhile, so only doctor asks for these."""
    _, _, pending, failed = optional("nvmlDeviceGetRemappedRows", device) or (0, 0, 0, 0)
    if pending and not failed:
        yield Ailment("a memory row waits to be remapped", _RESET)
    if optional("nvmlDeviceGetRetiredPagesPendingStatus", device):
        yield Ailment("a memory page waits to be retired", _RESET)
