import fcntl
import os
import signal
import subprocess
import sys

CODE = """
import os, signal, sys, threading
from gpuselect._store.folder import Folder

def lock():
    with Folder(sys.argv[1]) as folder, folder.lock(1):
        os.kill(os.getpid(), signal.SIGTSTP)
        # The signal has been delivered once it is no longer pending.
        while signal.sigpending(): pass
        print("left the lock", flush=True)

threading.Thread(target=threading.Event().wait, daemon=True).start()
lock()
"""


def test_ctrl_z_stops_a_process_with_threads_only_after_the_lock(tmp_path):
    # In a session of its own, the kernel would ignore the signal.
    command = [sys.executable, "-c", CODE, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as job:
        try:
            stop = os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            assert (stop.si_code, stop.si_status) == (os.CLD_STOPPED, signal.SIGTSTP)
            folder = os.open(tmp_path, os.O_RDONLY)
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.close(folder)
        finally:
            job.kill()
