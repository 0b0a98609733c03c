"""Importing pynvml. Several packages install a module of that name, and old ones do not work."""

import importlib.util
from typing import Any

from gpuselect._errors import DriverError

# The latest additions to pynvml that gpuselect cannot do without.
_NEEDED = ("nvmlMemory_v2", "nvmlDeviceGetMPSComputeRunningProcesses")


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
        raise DriverError("nvidia-ml-py is not installed; run `pip install nvidia-ml-py`")
    raise DriverError(
        f"an old pynvml module at {found.origin} hides the one from nvidia-ml-py; remove it, as "
        "with `pip uninstall pynvml nvidia-ml-py3 py3nvml`, then run "
        "`pip install --force-reinstall nvidia-ml-py`"
    )


pynvml = _import_pynvml()
