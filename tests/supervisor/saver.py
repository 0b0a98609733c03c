"""A job that saves a checkpoint on SIGTERM, for which it needs its worker and its stdout.

It adds its PID to the file `pids` once it is ready.
"""

import os
import signal
import subprocess
import sys
import time

worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def save(*_):
    # By now a signal that was sent to the others at the same moment has ended them.
    time.sleep(0.1)
    worker.stdin.write(b"saved\n")
    print(worker.stdout.readline().decode().strip(), flush=True)
    sys.exit(0)


signal.signal(signal.SIGTERM, save)
with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
while True:
    signal.pause()
