"""The rules of `--memory auto`: budgets from the peaks that a submission's jobs have reached."""

import re
from collections.abc import Mapping, Sequence

from gpuselect._pinning.limits.names import TENSORFLOW_GROWTH
from gpuselect._units import GIB, MIB

_MARGIN = 0.10
_FIXED_MARGIN = 256 * MIB
# A framework is held to its budget less room for a large CUDA context. Where the real context is
# small, a narrower margin would leave it less than the measured job has used.
_LEAST_MARGIN = 640 * MIB
# A budget above this part of the GPU leaves no room for a like job, so the job gets all of it.
_LARGEST_SHARE = 0.75
# After running out of memory under this many budgets, a job gets a whole GPU.
MOST_BUDGETS = 3
# Use has settled once the peak has stood for this many seconds. A job that has only started CUDA
# holds under 1 GiB, and may well be loading its data, so it is given longer.
_SETTLING_TIME = 3.0
_SETTLING_TIME_IF_SMALL = 15.0
# One that keeps its GPU this many percent busy is past its loading, whatever its size.
_WORKING_UTILIZATION, _SETTLING_TIME_IF_WORKING = 10, 1.0
_NOTABLE_GROWTH = 0.02
# A first job that shows no use for this many seconds is taken to have settled.
_PATIENCE = 60.0

_GPU_OUT_OF_MEMORY = re.compile(
    r"\b(CUDA|HIP|GPU|cu[A-Z]\w+)\b.*out.?of.?memory|(CUDA|HIP)_?ERROR_?OUT_?OF_?MEMORY"
    r"|(torch|cupy)[\w.]*\.OutOfMemoryError|ErrorMemoryAllocation|_STATUS_ALLOC_FAILED"
    r"|MEM_OBJECT_ALLOCATION_FAILURE|DEVICE_ALLOCATION_FAILED|MemoryLimitError"
    # JAX, TensorFlow and ONNX Runtime. They use other words for the host's memory.
    r"|RESOURCE_EXHAUSTED: .*(to allocate|GPU|out of memory(?! allocating))|OOM when alloc.*GPU"
    r"|failed to allocate memory for requested buffer|ResourceExhaustedError.*device:GPU"
    # vLLM.
    r"|no available memory|available KV cache memory|can be stored in KV cache"
    r"|less than desired GPU memory utilization",
    re.IGNORECASE,
)


def framework_variables(environment: Mapping[str, str], is_last_resort: bool) -> dict[str, str]:
    """JAX and TensorFlow would take most of the GPU as they start, whatever they need."""
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **TENSORFLOW_GROWTH}
    if is_last_resort and not any(name.endswith("_CLIENT_MEM_FRACTION") for name in environment):
        # By itself, JAX keeps to three quarters of even a whole GPU.
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    return variables


class Peaks:
    """What a submission's jobs have shown of their need for memory."""

    def __init__(self) -> None:
        # Whether a job has finished or settled, with or without a figure.
        self.has_first_result = False
        self.has_settled_figure = False
        self._largest = 0
        # The most that a job has asked for itself, with a claim of its own.
        self._need = 0
        # The memory of the GPU on which the largest peak was seen.
        self._capacity: int | None = None

    def add(self, peak: int | None, capacity: int | None, settled: bool) -> None:
        self.has_first_result |= settled
        self.has_settled_figure |= settled and bool(peak)
        if peak and peak > self._largest:
            self._largest, self._capacity = peak, capacity

    def add_need(self, need: int) -> None:
        self._need = max(self._need, need)

    def budget(self, outgrown: Sequence[int] = ()) -> int | None:
        """A job's budget, or None for a whole GPU. `outgrown` were too small for that job."""
        if not self.has_settled_figure or not self._capacity or len(outgrown) >= MOST_BUDGETS:
            return None
        budget = max([with_margin(self._largest), self._need, *(2 * each for each in outgrown)])
        return budget if budget <= _LARGEST_SHARE * self._capacity else None


def with_margin(peak: int) -> int:
    margin = max(int(peak * _MARGIN) + _FIXED_MARGIN, _LEAST_MARGIN)
    return (peak + margin) // MIB * MIB


def ran_out_of_memory(last_errors: str, peak: int | None, budget: int) -> bool:
    """Whether a job failed for want of GPU memory. If it names no error, its peak decides."""
    if last_errors.strip():
        return bool(_GPU_OUT_OF_MEMORY.search(last_errors))
    return (peak or 0) >= budget


class Settling:
    """Follows one job's peak, and tells when it can be taken as a measure of the job."""

    def __init__(self, now: float) -> None:
        self._peak = 0
        self._since = now

    def has_settled(self, peak: int | None, now: float, utilization: int = 0) -> bool:
        if (peak or 0) > self._peak * (1 + _NOTABLE_GROWTH):
            self._peak, self._since = peak or 0, now
        if peak and utilization >= _WORKING_UTILIZATION:
            return now - self._since >= _SETTLING_TIME_IF_WORKING
        # With None the driver does not show the job's use, and waiting longer would not help.
        if peak is None or peak >= GIB:
            return now - self._since >= _SETTLING_TIME
        return now - self._since >= (_SETTLING_TIME_IF_SMALL if peak else _PATIENCE)
