"""A training run with loader workers, which on SIGTERM trains some more and then saves."""

import itertools
import os
import signal

from train import with_torch

signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(None))
losses = with_torch()
next(losses)
with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
while not signals:
    next(losses)
# These are more batches than the workers have fetched ahead.
print("saved", len(list(itertools.islice(losses, 100))))
