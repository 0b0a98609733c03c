import pytest

from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia.cuda import probe
from tests.standin import Card


def gpu_of(card):
    return Gpu(index=0, uuid=card.uuid, name=card.name)


def test_the_named_gpu_is_probed_whatever_the_mask(driver, monkeypatch):
    machine = driver([Card(broken="error", speed=1), Card()])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert probe(gpu_of(machine.cards[1])) is None
    assert machine.calls() == ["cuInit", "cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxReset"]


@pytest.mark.parametrize(
    ("card", "error"),
    [
        (Card(broken="error"), "CUDA_ERROR_ECC_UNCORRECTABLE"),
        (Card(compute_mode=2), "CUDA_ERROR_DEVICE_UNAVAILABLE"),
        (Card(fault="lost"), "CUDA_ERROR_NO_DEVICE"),
    ],
)
def test_the_reason_names_the_error(driver, card, error):
    driver([Card(), card])
    reason = probe(gpu_of(card))
    assert error in reason and "\n" not in reason


def test_a_hang_ends_at_the_time_limit(driver):
    card = driver([Card(broken="hang")]).cards[0]
    assert "did not answer within 0.5 s" in probe(gpu_of(card), timeout=0.5)


def test_a_known_fault_needs_no_context(driver):
    machine = driver([Card()])
    assert probe(Gpu(index=0, uuid="", name="unknown", fault="lost")) == "lost"
    assert machine.calls() == []
