"""A stand-in nvidia-cuda-mps-control, which does what NVIDIA's was seen to do on driver 580.

tests/mps_checks.py runs against both.
"""

import contextlib
import ctypes
import os
import selectors
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

SERVER_MEMORY = 66 * 2**20
OK, ILLEGAL_ADDRESS, RPC_FAILURE, NOT_READY, TERMINATED = 0, 700, 806, 807, 810
MOST_CLIENTS, MAX_CLIENTS_REACHED = 48, 808


def install(folder):
    """Put the programs into this folder."""
    for name, function in (("control", "control"), ("server", "serve")):
        program = folder / f"nvidia-cuda-mps-{name}"
        # An import, unlike running this file, finds it compiled.
        start = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); import mps"
        program.write_text(f"#!{sys.executable} -IS\n{start}\nmps.{function}()\n")
        program.chmod(0o755)


def address():
    return os.environ["CUDA_MPS_PIPE_DIRECTORY"] + "/control"


def pid_file():
    return Path(address()).with_name("nvidia-cuda-mps-control.pid")


def is_stopped(pid):
    try:
        return "State:\tT" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def control():
    if sys.argv[1:] == ["-f"]:
        return Daemon().run()
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(address()):
            sys.exit("Cannot find MPS control daemon process")
        # The real one gives no answer at all while it serves another caller.
        if (busy := Path(address()).with_name("busy")).exists():
            with busy.open("a") as turned_away:
                return print(os.getppid(), file=turned_away)
        connection.sendall(sys.stdin.buffer.read())
        return sys.stdout.writelines(connection.makefile())


def serve():
    del os.environ["CUDA_MPS_PIPE_DIRECTORY"]
    cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cuda.cuInit(0)
    for device in range(len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))):
        if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), device):
            sys.exit(1)
        cuda.cuCtxSetCurrent(handle)
        cuda.cuMemAlloc(ctypes.byref(handle), ctypes.c_size_t(SERVER_MEMORY))
    print(flush=True)
    sys.stdin.read()


class Daemon:
    def __init__(self):
        self.events = selectors.DefaultSelector()
        self.server = None
        # The PID of each client by its connection, and the connections of the busy ones.
        self.clients, self.busy = {}, set()
        # No new client is accepted until these, which a neighbour took down, have gone.
        self.faulted = set()
        # The rows of clients that died while busy. The real server can list those for ever.
        self.dead = []

    def run(self):
        print("Starting control daemon", flush=True)
        pid_file().write_text(f"{os.getpid()}\n")
        listener = socket.create_server(address(), family=socket.AF_UNIX)
        self.watch(listener, lambda _: self.watch(listener.accept()[0], self.read))
        while True:
            for key, _ in self.events.select():
                key.data(key.fileobj)

    def watch(self, file, handle):
        self.events.register(file, selectors.EVENT_READ, handle)

    def drop(self, file):
        self.events.unregister(file)
        file.close()

    def read(self, connection):
        try:
            text = connection.recv(65536).decode()
        except ConnectionError:
            text = ""
        words = text.split()
        if words == ["client"] and self.faulted:
            self.send(connection, NOT_READY)
            self.drop(connection)
        elif words == ["client"] and len(self.clients) >= MOST_CLIENTS:
            self.send(connection, MAX_CLIENTS_REACHED)
            self.drop(connection)
        elif words == ["client"]:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            self.clients[connection] = struct.unpack("3i", credentials)[0]
            self.start_server()
            self.send(connection, OK)
        elif connection not in self.clients:
            with contextlib.suppress(ConnectionError):
                for line in text.splitlines():
                    connection.sendall(self.answer(*line.split()).encode())
            self.drop(connection)
        elif words:
            (self.busy.add if words[-1] == "busy" else self.busy.discard)(connection)
        else:
            self.drop(connection)
            self.faulted.discard(connection)
            if (pid := self.clients.pop(connection)) and connection in self.busy:
                self.dead.append(f"{pid} 1 {self.server.pid} GPU-0 ? ? \n")
                self.faulted = {each for each, pid in self.clients.items() if pid}
                self.fail_all(ILLEGAL_ADDRESS)

    def send(self, connection, status):
        try:
            connection.send(struct.pack("i", status))
        except ConnectionError:
            return

    def start_server(self):
        if self.server is None:
            self.server = subprocess.Popen(["nvidia-cuda-mps-server"], stdin=-1, stdout=-1)
            self.server.stdout.readline()
            self.watch(self.server.stdout, self.lose_server)

    def lose_server(self, pipe):
        self.drop(pipe)
        self.server.wait()
        self.server = None
        self.fail_all(RPC_FAILURE)

    def fail_all(self, status):
        for connection in self.clients:
            self.send(connection, status)
            self.clients[connection] = None

    def answer(self, command, *arguments):
        if command == "ps":
            rows = [
                f"{pid} 1 {self.server.pid} GPU-0 0 job\n" for pid in self.clients.values() if pid
            ]
            rows += self.dead
            return "PID ID SERVER DEVICE NAMESPACE COMMAND\n" * bool(rows) + "".join(rows)
        if command == "terminate_client":
            for connection, pid in self.clients.items():
                if pid and arguments == (str(self.server.pid), str(pid)):
                    # The daemon waits for the client, and answers nobody meanwhile.
                    while is_stopped(pid):
                        time.sleep(0.01)
                    self.send(connection, TERMINATED)
                    self.clients[connection] = None
                    return "0\n"
            return f"Invalid process {arguments[1]}!\n1\n"
        if command == "get_default_active_thread_percentage":
            return "100.0\n"
        if command == "quit":
            if self.server:
                self.server.communicate()
            # The socket stays behind.
            pid_file().unlink()
            sys.exit()
        return f'Unknown command "{command}"\n'
