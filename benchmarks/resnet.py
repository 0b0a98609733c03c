"""resnet.py STEPS [BATCH SIDE]: train ResNet-18 on random images, by default 128 of 32 x 32."""

import sys

import torch
import torchvision

steps, batch, side = map(int, [*sys.argv[1:], 128, 32][:3])
model = torchvision.models.resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images = torch.randn(batch, 3, side, side, device="cuda")
labels = torch.randint(10, (batch,), device="cuda")
for _ in range(steps):
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # Most trainings read their loss at each step, and so wait for the GPU.
    latest = loss.item()
print(latest)
