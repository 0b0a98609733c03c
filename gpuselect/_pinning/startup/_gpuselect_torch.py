"""Sets PyTorch's memory limit from inside a job that has a budget.

A variable is not enough: a script can overwrite it, and neither PyTorch before 2.10 nor the
cudaMallocAsync allocator reads it. So gpuselect puts this folder on the job's PYTHONPATH, and
its sitecustomize.py imports this file as Python starts. That Python may be as old as 3.6 and may
not have gpuselect, so this file imports only what Python has already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
# The limits that gpuselect wrote, as "torch=0.1,cupy=1024", to tell them from the user's own.
LIMITS_VARIABLE = "GPUSELECT_SET_LIMITS"


class AfterImport:
    """An entry for sys.meta_path that calls a function once a module has been imported."""

    def __init__(self, name: str, callback: "Callable[[], object]") -> None:
        self.name = name
        self.callback = callback

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: "Any") -> None:
        execute = loader.exec_module

        def execute_and_call(module: "Any") -> None:
            execute(module)
            if module.__name__ == self.name:
                self.callback()

        loader.exec_module = execute_and_call


def has_fraction_option(version: str) -> bool:
    """Whether this version of PyTorch takes a limit from its allocator's variable."""
    import re

    match = re.match(r"(\d+)\.(\d+)(\.0\.?(?:a|dev))?", version)
    if not match:
        return False
    release = int(match[1]), int(match[2])
    # Snapshots of 2.10, as in NVIDIA's containers, may predate the option.
    return release > (2, 10) or (release == (2, 10) and not match[3])


def limit_needs_context(torch: "Any") -> bool:
    """Whether reading or setting a GPU's limit makes a CUDA context there, which takes memory."""
    is_recent = has_fraction_option(torch.__version__)
    return not is_recent or torch.cuda.get_allocator_backend() != "native"


def present_fraction(torch: "Any", ordinal: int) -> "float | None":
    """PyTorch's limit on a GPU, where 1 is no limit. None before 2.6, which cannot tell."""
    read = getattr(torch.cuda, "get_per_process_memory_fraction", None)
    # With no limit, the cudaMallocAsync allocator answers with a number far above 1.
    return min(1.0, read(ordinal)) if read else None


def _set_limit(torch: "Any", fraction: float) -> None:
    try:
        count = torch._C._cuda_getDeviceCount()
        if count > 1 and limit_needs_context(torch):
            # This process may use only one of the GPUs, and must not take memory on the others.
            raise RuntimeError("with several GPUs, that needs PyTorch 2.10 and its own allocator")
        for ordinal in range(count):
            # Any other value is a limit that the user chose.
            if present_fraction(torch, ordinal) in (None, 1.0):
                torch.cuda.set_per_process_memory_fraction(fraction, ordinal)
    except (AttributeError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        remedy = "call torch.cuda.set_per_process_memory_fraction in the job"
        print(f"gpuselect: the budget cannot limit PyTorch ({cause}); {remedy}", file=sys.stderr)


def _set_limit_when_torch_starts_cuda(fraction: float) -> None:
    torch = sys.modules["torch"]
    defer = getattr(getattr(torch, "cuda", None), "_lazy_call", None)
    if defer:
        defer(lambda: _set_limit(torch, fraction))


def watch_for_torch() -> None:
    limits = dict(each.partition("=")[::2] for each in os.getenv(LIMITS_VARIABLE, "").split(","))
    if limits.get("torch", "").replace(".", "", 1).isdecimal():
        fraction = float(limits["torch"])
        hook = AfterImport("torch", lambda: _set_limit_when_torch_starts_cuda(fraction))
        sys.meta_path.insert(0, hook)
