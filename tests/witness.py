"""An account of who is on which GPU that knows nothing of gpuselect's records.

Each GPU is a file of 100 bytes, one for each percent. A job locks as many as it was promised, and
the kernel frees them when it dies. A preemptible job, whose percent is 0, locks one byte further
on, and must be stopped while anyone else works on its GPU.
As a program: witness.py FOLDER GPUS PERCENT SECONDS.
"""

import fcntl
import os
import struct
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
        return OVERLAP if any(map(_has_running_preemptible_job, files)) else 0
    finally:
        for file in files:
            os.close(file)


def _has_running_preemptible_job(file):
    """A job that has just been killed runs for a moment too, so it has to be seen twice."""
    for pause in (0.2, 0):
        query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, _DOOR + 1, 0, 0)
        kind, *_, pid = struct.unpack("hhqqi4x", fcntl.fcntl(file, fcntl.F_GETLK, query))
        try:
            with open(f"/proc/{pid}/stat") as stat:
                if kind == fcntl.F_UNLCK or stat.read().rpartition(")")[2].split()[0] in "TZ":
                    return False
        except OSError:
            return False
        time.sleep(pause)
    return True


def _take(file, percent):
    if not percent:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, _DOOR + os.getpid())
        return True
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
