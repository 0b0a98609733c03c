"""What a compute capability says about a GPU: its architecture, cores and features."""

from gpuselect._devices.gpu import Capability
from gpuselect._errors import UsageError

# The name and the FP32 cores of one SM, where they are known.
_ARCHITECTURES = {
    Capability(major, minor): (name, cores)
    for name, cores, major, minors in [
        ("Kepler", 192, 3, (0, 2, 5, 7)),
        ("Maxwell", 128, 5, (0, 2, 3)),
        ("Pascal", 64, 6, (0,)),
        ("Pascal", 128, 6, (1, 2)),
        ("Volta", 64, 7, (0, 2)),
        ("Turing", 64, 7, (5,)),
        ("Ampere", 64, 8, (0,)),
        ("Ampere", 128, 8, (6, 7)),
        ("Ada", 128, 8, (9,)),
        ("Hopper", 128, 9, (0,)),
        ("Blackwell", 128, 10, (0, 1, 3)),
        ("Rubin", None, 10, (7,)),
        ("Blackwell", 128, 11, (0,)),
        ("Blackwell", 128, 12, (0, 1)),
    ]
    for minor in minors
}

# NVIDIA's Tegra chips, as in Jetson boards. Thor was 10.1 until CUDA 13 renamed it 11.0.
TEGRA = {Capability(*each) for each in [(3, 2), (5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)]}
_GB10 = Capability(12, 1)

# The first capability that has each feature in hardware.
FEATURES = {
    "atomics": Capability(1, 1),
    "double": Capability(1, 3),
    "warp_shuffle": Capability(3, 0),
    "dynamic_parallelism": Capability(3, 5),
    "fp16": Capability(5, 3),
    "tensor_cores": Capability(7, 0),
    "bf16": Capability(8, 0),
    "tf32": Capability(8, 0),
    "fp8": Capability(8, 9),
}


def architecture(capability: Capability | None) -> str:
    return _ARCHITECTURES[capability][0] if capability in _ARCHITECTURES else "unknown"


def cores_per_sm(capability: Capability | None) -> int | None:
    return _ARCHITECTURES[capability][1] if capability in _ARCHITECTURES else None


def is_integrated(capability: Capability | None) -> bool:
    """Whether GPUs of this capability use the host's memory as their own."""
    return capability in TEGRA or capability == _GB10


def supports(capability: Capability | None, feature: str) -> bool:
    """Whether the capability has the feature. An unknown capability promises nothing."""
    first = FEATURES.get("_".join(str(feature).lower().replace("-", " ").split()))
    if first is None:
        raise UsageError(f"{feature!r} is not a feature", f"choose from {', '.join(FEATURES)}")
    return capability is not None and capability >= first
