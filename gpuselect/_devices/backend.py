"""The interface of a back end, and the table of all back ends.

To add one, write a subclass of `Backend`, and give it a row in `_BACKENDS` and in `features`.
"""

import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuselect._base import features
from gpuselect._base.config import described_machine
from gpuselect._base.errors import Finding, Problem, UsageError, fault, ok, warning
from gpuselect._devices import sysfs
from gpuselect._devices.gpu import Gpu, Topology, name_gpus, short_name

# Each name, with what makes the back end.
_BACKENDS: dict[str, Callable[[], "Backend"]] = {
    "cuda": lambda: features.nvidia.NvidiaBackend(),
    "amd": lambda: features.amd.AmdBackend(),
    "opencl": lambda: features.opencl.OpenClBackend(),
}
# The name of the back end of jobs and ranks that need no GPU.
NO_GPU = "none"

# The checks of `gpuselect doctor`, by the topic under which they are shown.
Checks = dict[str, Callable[[], Iterable[Finding]]]


class Machine(NamedTuple):
    gpus: tuple[Gpu, ...]
    topology: Topology
    backend: "Backend"

    @property
    def description(self) -> str | None:
        """The name or path of the machine file in use; None on real hardware."""
        return self.backend.description


class Runtime:
    """The runtime in this process, such as CUDA. It reads the mask only once, as it starts.

    This class itself is for the back ends that have none.
    """

    def has_started(self) -> bool:
        return False

    def gpus(self, machine: Machine, start: bool = False) -> list[Gpu] | None:
        """The GPUs that the runtime shows this process, by ordinal. None if it has not started.

        With `start`, the runtime is started now, where the back end is able to.
        """
        return None

    def note_mask(self) -> None:
        """Call this before restoring the mask: some runtimes cannot say later what it was."""

    def current_ordinal(self) -> int | None:
        """The calling thread's current device, if it has one."""
        return None

    def ordinal_in_use(self, gpu: Gpu) -> int | None:
        """The GPU's ordinal, if this process may hold memory on it. Never starts the runtime."""
        return None

    def lasting_error(self, gpu: Gpu) -> str | None:
        """Wait for this process's work on the GPU, and name any error that has ruined it."""
        return None

    def remember_current(self) -> Callable[[], None]:
        """Returns a function that makes this thread's present device current again."""
        return lambda: None

    def set_current(self, ordinal: int) -> None:
        """Make a device current in this thread, also for the frameworks that are imported."""

    def make_current(self, ordinal: int) -> Callable[[], None]:
        """Like `set_current`, but returns the function that undoes it."""
        undo = self.remember_current()
        self.set_current(ordinal)
        return undo


class Mps:
    """Private MPS servers. This class itself is for the back ends that have none, and says why."""

    def __init__(self, why_none: str | None = None) -> None:
        self._why_none = why_none

    def obstacle(self, gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str | None:
        """Why a job could have a private server on none of these GPUs, if that is so."""
        return self._why_none

    def group_in(self, environment: Mapping[str, str]) -> str | None:
        """The group whose private server a process with this environment is a client of."""
        return None

    def most_clients(self, environment: Mapping[str, str]) -> int | None:
        """How many processes with this environment a private server takes on one GPU."""
        return None

    def limit_variables(self, budgets: Mapping[str, int]) -> dict[str, str]:
        """The variables with which the driver holds a client to these budgets, given by UUID."""
        return {}


class Backend(ABC):
    """One kind of device: how to read it, and how to keep a process on the ones it claimed."""

    name: str
    # The environment variables that fence a process, the main one first.
    mask_names: tuple[str, ...]
    # The name or absolute path of the machine file in use; None on real hardware.
    description: str | None = None
    # Whether processes really run on its GPUs.
    is_real = True
    # The folder inside the claims folder that holds its claims, or "" for that folder itself.
    subfolder = ""
    # Whether frameworks such as PyTorch address its GPUs by number, as "cuda:0".
    has_ordinals = True
    # The parts that not every back end has.
    runtime = Runtime()
    mps = Mps("this machine is only described")

    def masks_that_limit_reading(self) -> tuple[str, ...]:
        """The variables that hide GPUs from `read` itself. Most back ends read all in any case."""
        return ()

    def is_present(self) -> bool:
        """Whether this machine has such GPUs, so that it can be used without being named."""
        return False

    @abstractmethod
    def can_use(self, gpu: Gpu) -> bool:
        """Whether a GPU of a described machine is one that this back end could have read."""

    @abstractmethod
    def why_no_gpu(self) -> Problem:
        """What to show when `read` finds no GPU."""

    # Readings

    def prepare(self) -> None:  # noqa: B027
        """Import what `read` needs without starting the driver, so that a fork can share it."""

    @abstractmethod
    def read(self, timeout: float | None = None) -> Machine:
        """Read every GPU, whatever the mask.

        Raises DriverError if the driver does not answer within `timeout` seconds. None stands for
        a limit that suits a person at a terminal, and math.inf waits for as long as it takes.
        """

    def read_some(self, earlier: Machine, uuids: Collection[str], timeout: float) -> Machine:
        """Like `read`, but the GPUs that are not named may keep their earlier readings."""
        return self.read(timeout)

    @abstractmethod
    def read_again(self, gpu: Gpu) -> Gpu:
        """Fresh memory and process readings of the GPU with this UUID. Cheap enough to poll."""

    def free_memory(self, gpu: Gpu) -> int | None:
        """The cheapest reading, for noticing a change."""
        return self.read_again(gpu).memory_free

    def utilization(self, gpu: Gpu) -> int | None:
        """How busy the GPU is now, in percent. None where the back end cannot tell."""
        return None

    def probe(self, gpu: Gpu) -> str | None:
        """Try the GPU as a job would. Returns why it is unusable, or None if it works."""
        return gpu.fault

    def close(self) -> None:  # noqa: B027
        """Let go of the driver until the next reading, so that a GPU can be reset meanwhile."""

    def needs_reset(self) -> bool:
        """Whether any GPU awaits a reset, which an open driver would block."""
        return False

    # Masks

    @abstractmethod
    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        """The GPUs that a process started with this environment sees, in its order."""

    def narrowest_mask(self, machine: Machine, environment: Mapping[str, str]) -> str:
        """The variable to name in a message about hidden GPUs."""
        return self.mask_names[0]

    @abstractmethod
    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        """The variables that show a process exactly these GPUs, in this order."""

    # Pausing

    def pause_obstacle(self, gpus: Sequence[Gpu]) -> str | None:
        """Why a job could be paused on none of these GPUs, if that is so."""
        if gpus and all(gpu.mps or gpu.mig_index is not None for gpu in gpus):
            kind = "shared through MPS" if gpus[0].mig_index is None else "a MIG slice"
            return f"GPU {short_name(gpus[0])} is {kind}"
        return self.driver_obstacle()

    def driver_obstacle(self) -> str | None:
        """Why its driver cannot pause jobs, or None if it can."""
        return f"the {self.name} backend cannot pause jobs"

    # Reports

    @abstractmethod
    def query(self) -> "features.properties.Query":
        """Every property of each device, for `gpuselect query`."""

    @abstractmethod
    def checks(self, source: "Backend") -> Checks:
        """What `gpuselect doctor` checks about the driver, the GPUs and the mask.

        `source` reads the GPUs: it is this back end, or a described machine that imitates it.
        """


def find_backend(name: str | None, machine: str | None) -> Backend:
    """The back end of this name, or the one that suits the hardware. `machine` is --machine."""
    if name == NO_GPU:
        return features.described.NoGpuBackend()
    named = None if name is None else _load(parse_backend(name))
    if machine is not None:
        return features.described.DescribedBackend(machine, named)
    return named or _choose()


def backend_of(gpu: Gpu) -> Backend:
    """The back end that reads such a GPU. OpenCL, which shows others' cards too, is asked first."""
    return next(backend for backend in reversed(all_backends()) if backend.can_use(gpu))


def parse_backend(name: object) -> str:
    backend = str(name).strip().lower()
    if backend not in _BACKENDS:
        raise UsageError(f"{name!r} is not a backend", f"use one of {', '.join(_BACKENDS)}")
    return backend


def parse_ids(ids: object) -> str:
    """Read how a mask is to name its GPUs."""
    style = str(ids).strip().lower()
    if style not in ("index", "uuid"):
        raise UsageError(f"{ids!r} is not a way to name GPUs", "use index or uuid")
    return style


def all_backends() -> list[Backend]:
    return [_load(name) for name in _BACKENDS]


def _choose() -> Backend:
    """NVIDIA's, unless only AMD's GPUs are present."""
    # The folder of AMD's driver is looked for first, so that others need not import that back end.
    has_amd = os.path.isdir(sysfs.path("sys/class/kfd")) and _load("amd").is_present()
    return _load("amd" if has_amd and not _load("cuda").is_present() else "cuda")


@functools.cache
def _load(name: str) -> Backend:
    return _BACKENDS[name]()


# The variables that hide every GPU from CUDA and from HIP.
NO_GPU_MASKS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
# Older CUDA builds of MPICH fail in MPI_Init if they look for a GPU and find none.
NO_GPU_VARIABLES = NO_GPU_MASKS | {"MPIR_CVAR_ENABLE_GPU": "0"}


def no_gpu_remedy(mask: str | None, environment: Mapping[str, str]) -> str | None:
    """The remedy if a scheduler set this mask. Unsetting it could lead to other jobs' GPUs."""
    if mask == "" and "GPUSELECT_HIDDEN_MASKS" in environment:
        return "this job was submitted with -g 0, so start its GPU work with `gpuselect submit`"
    if mask == "NoDevFiles" or (mask == "" and "SLURM_JOB_ID" in environment):
        return "Slurm gave this job no GPU, so ask it for one, as with --gres=gpu:1"
    return None


# The doctor's judgement of a mask, which is the same for every maker's GPUs.


def judge_mask(mask: str, shown: str, visible: Sequence[Gpu], runtime: str, remedy: str) -> Finding:
    """`shown` is the mask as messages name it, and `visible` is what the runtime makes of it."""
    if not visible:
        return fault(f"{shown} hides every GPU", no_gpu_remedy(mask, os.environ) or remedy)
    if len(visible) < len(mask.rstrip(", ").split(",")):
        return warning(f"{runtime} reads {shown} only as GPU {name_gpus(visible)}", remedy)
    return ok(f"{shown} keeps claims to GPU {name_gpus(visible)}")


# The public way to every property of the devices.


def query_gpus(
    *, machine: str | os.PathLike[str] | None = None, backend: str | None = None
) -> "features.properties.Query":
    """The driver's versions and every property of each device, by index.

    A child process asks CUDA, once, so the caller's mask and current device stay as they are.
    """
    return find_backend(backend, os.fspath(machine) if machine else described_machine()).query()


# The current device of PyTorch and CuPy. They call it "cuda" on AMD's GPUs too.


def _cuda_of(framework: str) -> Any:
    """None unless it is imported. A module that another thread is still importing has none yet."""
    return getattr(sys.modules.get(framework), "cuda", None)


def tell_frameworks(ordinal: int) -> None:
    """Frameworks that are not imported are left alone."""
    if (torch_cuda := _cuda_of("torch")) and torch_cuda.is_available():
        torch_cuda.set_device(ordinal)
    if cupy_cuda := _cuda_of("cupy"):
        cupy_cuda.Device(ordinal).use()


def ask_frameworks() -> int | None:
    """This thread's current device. CuPy would start the runtime, so ask only once it runs."""
    if (torch_cuda := _cuda_of("torch")) and torch_cuda.is_initialized():
        return int(torch_cuda.current_device())
    cupy_cuda = _cuda_of("cupy")
    return None if cupy_cuda is None else int(cupy_cuda.runtime.getDevice())


def keep_device_count() -> None:
    """Call it before a late claim sets the mask. PyTorch counts by that, and keeps the count."""
    if count := getattr(_cuda_of("torch"), "device_count", None):
        count()


def forget_device_count() -> None:
    """Call it when the mask has changed in time. Older releases of PyTorch keep any count."""
    count = getattr(_cuda_of("torch"), "device_count", None)
    if forget := getattr(count, "cache_clear", None):
        forget()
