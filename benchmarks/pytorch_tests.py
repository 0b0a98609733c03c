"""129 short trainings as tests, of which every 16th takes 55 % of the GPU."""

import os

import pytest
import torch

LARGE = pytest.mark.gpuselect(memory="58%")


@pytest.mark.parametrize("n", [pytest.param(n, marks=[LARGE] * (n % 16 == 0)) for n in range(129)])
def test_training(n):
    if os.environ.get("BAD_KERNEL") == str(n):
        torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
    size = torch.cuda.mem_get_info()[1] * 55 // 100 if n % 16 == 0 else 2**28
    try:
        ballast = torch.ones(size, dtype=torch.uint8, device="cuda")
        layers = (torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
        model, inputs = torch.nn.Sequential(*layers).cuda(), torch.randn(64, 256, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(1000):
            optimizer.zero_grad()
            (loss := model(inputs).square().mean()).backward()
            optimizer.step()
        assert loss.item() < 0.01 * ballast[-1].item()
    finally:
        # A careful suite does this, so that bare xdist fails only when large tests overlap.
        ballast = None
        torch.cuda.empty_cache()
