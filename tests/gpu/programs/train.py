"""train.py FRAMEWORK [STEPS]: a repeatable training run. Without STEPS it ends with its stdin.

It prints a line after the first step, and at the end the number of steps and the exact loss.
"""

import itertools
import os
import select
import sys


def with_torch():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 512), torch.nn.Dropout(), torch.nn.Linear(512, 1)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(4096, 64), torch.randn(4096, 1))
    loader = torch.utils.data.DataLoader(
        data, 64, shuffle=True, num_workers=2, pin_memory=True, persistent_workers=True
    )
    while True:
        for inputs, targets in loader:
            loss = torch.nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            # This call fails in a paused process, where others would block.
            torch.cuda.mem_get_info()
            yield loss.item()


def with_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    assert jax.default_backend() == "gpu"
    data = jax.random.normal(jax.random.key(0), (4096,))
    step = jax.jit(jax.value_and_grad(lambda weights: ((weights - data) ** 2).max()))
    weights = 0 * data
    while True:
        loss, gradient = step(weights)
        weights -= 0.01 * gradient
        yield float(loss)


def with_cupy():
    import cupy

    data = cupy.sin(cupy.arange(4096.0))
    weights = 0 * data
    while True:
        weights -= 1e-5 * (weights - data)
        yield float(((weights - data) ** 2).max())


if __name__ == "__main__":
    framework, *limit = sys.argv[1:]
    losses = globals()[f"with_{framework}"]()
    for steps in itertools.count(1):
        loss = next(losses)
        if steps == 1:
            print("training", flush=True)
        if [str(steps)] == limit or (not limit and select.select([sys.stdin], [], [], 0.002)[0]):
            break
    print(steps, loss.hex())
