"""This process's session with NVML, the library that reads GPUs without a CUDA context.

While a session is open, it holds every GPU's device file, so nobody can reset one. It is
therefore opened on demand, and `close` ends it. Call the other functions here only inside a call of
WATCHDOG.
"""

import contextlib
import importlib.util
import os
from typing import Any

from gpuselect._devices.watchdog import Watchdog
from gpuselect._errors import DriverError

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
