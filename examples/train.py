"""Train a small network on the best free GPU, or on the CPU where there is none.

python examples/train.py
gpuselect run --memory 4GiB -- python examples/train.py
"""

import torch
from torch import nn

from gpuselect import claim_best_gpu


def spiral(points: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Points on three interleaved arms, and the arm that each is on."""
    arm = torch.randint(3, (points,), device=device)
    radius = torch.rand(points, device=device) + 0.1
    angle = 4 * radius + arm * 2 * torch.pi / 3 + 0.2 * torch.randn(points, device=device)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


def train(device: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(301):
        points, arms = spiral(512, device)
        loss = nn.functional.cross_entropy(model(points), arms)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    points, arms = spiral(4096, device)
    print(f"accuracy {(model(points).argmax(dim=1) == arms).float().mean().item():.3f}")


if __name__ == "__main__":
    with claim_best_gpu(min_free="1GiB", label="spiral", optional=True) as gpu:
        print(f"training on {gpu.name} as {gpu.torch_device}", flush=True)
        train(gpu.torch_device)
