import pytest

from gpuselect._base.errors import UsageError
from gpuselect._devices.gpu import Capability, Gpu, architecture, cores_per_sm, supports


@pytest.mark.parametrize(
    ("capability", "name", "cores"),
    [
        ((3, 7), "Kepler", 192),
        ((5, 2), "Maxwell", 128),
        ((6, 0), "Pascal", 64),
        ((6, 1), "Pascal", 128),
        ((7, 0), "Volta", 64),
        ((7, 5), "Turing", 64),
        ((8, 0), "Ampere", 64),
        ((8, 6), "Ampere", 128),
        ((8, 9), "Ada", 128),
        ((9, 0), "Hopper", 128),
        ((10, 3), "Blackwell", 128),
        ((12, 0), "Blackwell", 128),
        ((8, 8), "unknown", None),
        ((99, 0), "unknown", None),
        (None, "unknown", None),
    ],
)
def test_name_and_cores(capability, name, cores):
    assert (architecture(capability), cores_per_sm(capability)) == (name, cores)


@pytest.mark.parametrize(
    ("feature", "last_without", "first_with"),
    [
        ("atomics", (1, 0), (1, 1)),
        ("double", (1, 2), (1, 3)),
        ("warp shuffle", (2, 1), (3, 0)),
        ("dynamic-parallelism", (3, 2), (3, 5)),
        ("FP16", (5, 2), (5, 3)),
        ("tensor_cores", (6, 2), (7, 0)),
        ("bf16", (7, 5), (8, 0)),
        ("tf32", (7, 5), (8, 0)),
        ("fp8", (8, 7), (8, 9)),
    ],
)
def test_a_feature_starts_at_its_capability(feature, last_without, first_with):
    assert not supports(Capability(*last_without), feature)
    assert supports(Capability(*first_with), feature)
    assert supports(Capability(12, 0), feature)
    assert not supports(None, feature)


def test_a_misspelt_feature_lists_the_right_ones():
    with pytest.raises(UsageError, match=r"'bfloat' is not a feature; choose from .*bf16"):
        supports(None, "bfloat")


def test_a_gpu_answers_for_itself():
    gpu = Gpu(index=0, uuid="GPU-0", name="T4", compute_capability=Capability(7, 5))
    assert (gpu.architecture, gpu.supports("fp16"), gpu.supports("bf16")) == ("Turing", True, False)
