"""This process's session with NVML, the library that reads GPUs without a CUDA context.

While a session is open, it holds every GPU's device file, so nobody can reset one. It is
therefore opened on demand, and `close` ends it. Call the other functions here only inside a call of
WATCHDOG.
"""

import contextlib
import importlib.util
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from gpuselect._base import features
from gpuselect._base.errors import DriverError
from gpuselect._base.messages import plural
from gpuselect._devices.gpu import FARTHEST, Gpu, with_readings
from gpuselect._devices.watchdog import Watchdog

# The latest additions to pynvml that gpuselect cannot do without.
_NEEDED = ("nvmlMemory_v2", "nvmlDeviceGetMPSComputeRunningProcesses")
# The first driver with the checkpoint calls, for each kind of processor.
_FIRST_TO_PAUSE = {"x86_64": 570, "aarch64": 595}


def _import_pynvml() -> Any:
    try:
        import pynvml as module
    except (ImportError, SyntaxError, NameError):
        # The oldest ones were written for Python 2.
        module = None
    if all(hasattr(module, name) for name in _NEEDED):
        return module
    found = importlib.util.find_spec("pynvml")
    if found is None:
        raise DriverError("nvidia-ml-py is not installed", "run `pip install nvidia-ml-py`")
    raise DriverError(
        f"an old pynvml module at {found.origin} hides the one from nvidia-ml-py",
        "remove it, as with `pip uninstall pynvml nvidia-ml-py3 py3nvml`, then run `pip install "
        "--force-reinstall nvidia-ml-py`",
    )


pynvml = _import_pynvml()
WATCHDOG = Watchdog("NVIDIA", "nvidia-smi")

_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_DEAD = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# Later versions of pynvml raise this, and no NVMLError, for a call that the driver is too old for.
_MISSING_FUNCTION = getattr(pynvml, "NVMLLibraryMismatchError", ())

_is_open = False
# By UUID. A handle is valid only in the session that gave it.
handles: dict[str, Any] = {}


def start() -> bool:
    """Open the session if it is closed. False where there is no driver."""
    global _is_open
    if _is_open:
        return True
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            return False
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise DriverError(
                "the NVIDIA driver and its library differ in version",
                "reboot, or reload the kernel modules, to finish the driver's upgrade",
            ) from None
        raise DriverError(f"NVML does not start ({error})", "check that nvidia-smi works") from None
    _is_open = True
    WATCHDOG.note_answer()
    return True


def close() -> None:
    def shut_down() -> None:
        if _is_open:
            _forget_session()
            pynvml.nvmlShutdown()

    with contextlib.suppress(DriverError, pynvml.NVMLError):
        if _is_open:
            WATCHDOG.poll(shut_down)


def _forget_session() -> None:
    global _is_open
    _is_open = False
    handles.clear()


# NVML counts as not started in a forked child.
os.register_at_fork(after_in_child=_forget_session)


def optional(function: str, *arguments: Any) -> Any:
    """A reading by NVML's name for it, or None if it is not given. A dead GPU raises NVMLError."""
    try:
        # Older versions of pynvml lack the latest functions.
        return getattr(pynvml, function)(*arguments) if hasattr(pynvml, function) else None
    except UnicodeDecodeError as error:
        # Some drivers for WSL give stray bytes as a GPU's name.
        return error.object.decode(errors="replace")
    except _MISSING_FUNCTION:
        return None
    except pynvml.NVMLError as error:
        if error.value in _DEAD:
            raise
        return None


def handle(uuid: str) -> Any:
    """The handle of a GPU or MIG slice. None if NVML does not know it, or it is dead."""
    if uuid not in handles and uuid.startswith(("GPU-", "MIG-")) and start():
        with contextlib.suppress(pynvml.NVMLError):
            handles[uuid] = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    return handles.get(uuid)


def ask(uuid: str, function: str, *arguments: Any) -> Any:
    """One reading of a GPU. None if it is not given, for whatever reason."""
    device = handle(uuid)
    try:
        return None if device is None else optional(function, device, *arguments)
    except pynvml.NVMLError:
        return None


def driver_version() -> str | None:
    return optional("nvmlSystemGetDriverVersion") if start() else None


def pause_obstacle() -> str | None:
    """Why this driver cannot checkpoint, or None if it can."""
    processor, version = os.uname().machine, driver_version() or "unknown"
    if processor not in _FIRST_TO_PAUSE:
        return f"NVIDIA's driver cannot pause jobs on {processor} processors"
    major = version.partition(".")[0]
    if not major.isdigit() or int(major) < _FIRST_TO_PAUSE[processor]:
        return f"the driver is version {version}, and pausing needs {_FIRST_TO_PAUSE[processor]}"
    return None


# The one judgement of a card's health, which claims, status, metrics and doctor all go by.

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


def with_health(device: Any, card: Gpu) -> Gpu:
    """The card with the reason, if there is one, why it must not be offered."""
    errors = _uncorrected_errors(device)
    ailments = list(_faults(device, errors))
    return with_readings(
        card,
        fault=", and ".join(ailment.text for ailment in ailments) or None,
        _keeps_number=bool(ailments) and not any(each.may_hide_card for each in ailments),
        _has_had_errors=errors is not None,
    )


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


# How NVIDIA's GPUs are wired. NVML is slow to answer, so each answer is read once, on demand.

T = TypeVar("T")

_SWITCH = "NVSwitch"
_REMOTE_IS_SWITCH = 2
_SWITCH_LINKS_FIELD = 147
_MOST_LINKS = 36

# By reading and UUIDs, what has been answered so far. Wiring does not change while a process runs.
_answers: dict[tuple[object, frozenset[str]], Any] = {}


class NvmlTopology:
    def __init__(self, timeout: float | None) -> None:
        """`timeout` is that of the reading which this belongs to, and covers its questions too."""
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def nvlinks(self, a: Gpu, b: Gpu) -> int:
        from_a, from_b = self._ask(_read_peers, a), self._ask(_read_peers, b)
        return from_a[(b.pci_bus_id or "").lower()] + min(from_a[_SWITCH], from_b[_SWITCH])

    def pcie_distance(self, a: Gpu, b: Gpu) -> int:
        return self._ask(_read_distance, a, b)

    def cpus(self, gpu: Gpu) -> frozenset[int] | None:
        return self._ask(_read_cpus, gpu)

    def numa_nodes(self, gpu: Gpu) -> tuple[int, ...]:
        return features.locality.SysfsTopology().numa_nodes(gpu)

    def nics(self, gpu: Gpu) -> tuple[str, ...]:
        return features.locality.SysfsTopology().nics(gpu)

    def _ask(self, read: Callable[..., T], *gpus: Gpu) -> T:
        key = (read, frozenset(gpu.uuid for gpu in gpus))
        if key not in _answers:
            left = None if self._deadline is None else self._deadline - time.monotonic()
            _answers[key] = WATCHDOG.call(lambda: read(*gpus), left)
        answer: T = _answers[key]
        return answer


def _read_peers(gpu: Gpu) -> Counter[str]:
    """How many NVLinks lead to each PCI address, or to the switch."""
    peers: Counter[str] = Counter()
    if gpu.mig_index is not None:
        return peers
    # One call answers for a whole NVSwitch node; walking the links takes dozens.
    fields = ask(gpu.uuid, "nvmlDeviceGetFieldValues", [_SWITCH_LINKS_FIELD])
    if fields and not fields[0].nvmlReturn and fields[0].value.uiVal:
        return Counter({_SWITCH: fields[0].value.uiVal})
    for link in range(_MOST_LINKS):
        if not ask(gpu.uuid, "nvmlDeviceGetNvLinkState", link):
            continue
        if ask(gpu.uuid, "nvmlDeviceGetNvLinkRemoteDeviceType", link) == _REMOTE_IS_SWITCH:
            peers[_SWITCH] += 1
        elif remote := ask(gpu.uuid, "nvmlDeviceGetNvLinkRemotePciInfo", link):
            peers[remote.busId.lower()] += 1
    return peers


def _read_distance(a: Gpu, b: Gpu) -> int:
    if a.index == b.index:
        return 0
    other = handle(b.uuid)
    level = None if other is None else ask(a.uuid, "nvmlDeviceGetTopologyCommonAncestor", other)
    return FARTHEST if level is None else min(int(level) // 10, FARTHEST)


def _read_cpus(gpu: Gpu) -> frozenset[int] | None:
    # A container may count fewer CPUs than the machine has, so there is room for 1024 at least.
    word_count = max(16, os.sysconf("SC_NPROCESSORS_CONF") // 64 + 1)
    words = ask(gpu.uuid, "nvmlDeviceGetCpuAffinity", word_count) or ()
    cpus = (64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1)
    return frozenset(cpus) or features.locality.SysfsTopology().cpus(gpu)
