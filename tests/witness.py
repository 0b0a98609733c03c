"""An account of who is on which GPU that knows nothing of gpuselect's records.

Each GPU is a file of 100 bytes, one for each percent. A job locks as many as it was promised, and
the kernel frees them when it dies. As a program: witness.py FOLDER GPUS PERCENT SECONDS.
"""

import fcntl
import os
import sys
import time

OVERLAP, WRONG_SET = 41, 42
_DOOR = 100


def occupy(folder, count, percent, seconds):
    """Work on the GPUs in the mask. Returns 0, or the promise that was broken."""
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if len(gpus) != count or len(set(gpus)) != count:
        return WRONG_SET
    files = [os.open(f"{folder}/gpu-{gpu}", os.O_RDWR | os.O_CREAT) for gpu in gpus]
    try:
        if not all(_take(file, percent) for file in files):
            return OVERLAP
        time.sleep(seconds)
        return 0
    finally:
        for file in files:
            os.close(file)


def _take(file, percent):
    fcntl.lockf(file, fcntl.LOCK_EX, 1, _DOOR)
    for place in range(100):
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
        except BlockingIOError:
            continue
        percent -= 1
        if not percent:
            break
    fcntl.lockf(file, fcntl.LOCK_UN, 1, _DOOR)
    return not percent


if __name__ == "__main__":
    sys.exit(occupy(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
