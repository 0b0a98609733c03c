"""Data-parallel training that saves on SIGTERM, and continues from that checkpoint.

Run it under torchrun. Once it trains, it adds a line to `training`. It then keeps to a slow pace
until the file `hurry` exists, and at the end prints its loss.
"""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 3000
asked_to_stop = []
signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.append(True))
dist.init_process_group("gloo")
rank, device = dist.get_rank(), "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layers = (torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.Adam(model.parameters())
first = 0
if os.path.exists("checkpoint.pt"):
    first, weights, moments = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

for step in range(first, STEPS):
    # The ranks get their signals at slightly different times, but must stop at the same step.
    dist.all_reduce(stop := torch.tensor(len(asked_to_stop)))
    if stop:
        if rank == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), "checkpoint.pt")
        break
    data = torch.randn(16, 32, generator=torch.Generator().manual_seed(2 * step + rank)).to(device)
    loss = (model(data) - data.sin().sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step == first + 5:
        with open("training", "a") as training:
            print(first, file=training)
    if not Path("hurry").exists():
        time.sleep(0.05)
else:
    if rank == 0:
        print(f"loss {loss.item()!r}", flush=True)
dist.barrier()
# Gloo's threads sometimes abort the process while Python shuts down.
os._exit(0)
