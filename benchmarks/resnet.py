"""resnet.py STEPS [BATCH SIDE READS]: train ResNet-18 on random images.

By default a batch is 128 of 32 x 32. With READS as 1 it reads the loss at each step, and so waits
for the GPU.
"""

import sys

import torch
import torchvision

given = list(map(int, sys.argv[1:]))
steps, batch, side, reads = given + [0, 128, 32, 0][len(given) :]
model = torchvision.models.resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images = torch.randn(batch, 3, side, side, device="cuda")
labels = torch.randint(10, (batch,), device="cuda")
for _ in range(steps):
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if reads:
        loss.item()
print(loss.item())
