import pytest

from gpuselect import list_gpus


@pytest.fixture
def single_gpu(monkeypatch):
    """One real GPU, so that jobs must compete for it however many the machine has."""
    gpu = list_gpus()[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu.uuid)
    return gpu
