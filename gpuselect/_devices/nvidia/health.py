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
    1: _RESET,
    2: "reboot the machine",
    3: "end the jobs that use it together with other GPUs",
    4: _RESET,
    5: "recover the IMEX domain that it belongs to",
    6: "end its jobs and reset its PCIe bus as root, or reboot the machine",
    7: "reboot the machine",
}
_UNKNOWN_RECOVERY = "do what `nvidia-smi -q -i {index}` gives as its recovery action"


class Ailment(NamedTuple):
    text: str
    remedy: str
    # Whether CUDA may leave the card out when it numbers the GPUs.
    may_hide_card: bool = False


class Verdict(NamedTuple):
    # Why the card must not be offered.
    fault: str | None
    # Whether it has memory errors at most.
    keeps_number: bool
    has_had_errors: bool


def verdict(device: Any) -> Verdict:
    errors = _uncorrected_errors(device)
    ailments = list(_faults(device, errors))
    reason = ", and ".join(ailment.text for ailment in ailments) or None
    return Verdict(reason, not any(each.may_hide_card for each in ailments), errors is not None)


def faults(device: Any) -> Iterator[Ailment]:
    """What would endanger a job on the card."""
    return _faults(device, _uncorrected_errors(device))


def _faults(device: Any, errors: Ailment | None) -> Iterator[Ailment]:
    action = _recovery_action(device)
    # A driver that asks for no recovery has contained the errors. An old one cannot say so.
    if errors and action != 0:
        yield errors
    *_, remapping_failed = optional("nvmlDeviceGetRemappedRows", device) or (False,)
    if remapping_failed:
        yield Ailment("a bad memory row could not be remapped", "have the card replaced")
    if action:
        remedy = _RECOVERIES.get(action, _UNKNOWN_RECOVERY)
        yield Ailment(f"the driver asks for recovery (action {action})", remedy, may_hide_card=True)


def _uncorrected_errors(device: Any) -> Ailment | None:
    count = optional("nvmlDeviceGetTotalEccErrors", device, _UNCORRECTED, _SINCE_DRIVER_LOADED)
    return (
        Ailment(f"it has had {plural(count, 'uncorrected ECC error')}", _RESET) if count else None
    )


def _recovery_action(device: Any) -> int | None:
    fields = optional("nvmlDeviceGetFieldValues", device, [_RECOVERY_ACTION_FIELD]) or ()
    return next((int(field.value.uiVal) for field in fields if not field.nvmlReturn), None)


def pending_repairs(device: Any) -> Iterator[Ailment]:
    """What the next reset will mend. Jobs are safe meanwhile, so only doctor asks for these."""
    if (errors := _uncorrected_errors(device)) and _recovery_action(device) == 0:
        yield errors._replace(text=f"{errors.text}, so it is offered last")
    _, _, pending, failed = optional("nvmlDeviceGetRemappedRows", device) or (0, 0, 0, 0)
    if pending and not failed:
        yield Ailment("a memory row waits to be remapped", _RESET)
    if optional("nvmlDeviceGetRetiredPagesPendingStatus", device):
        yield Ailment("a memory page waits to be retired", _RESET)
