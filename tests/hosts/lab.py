"""Pretend hosts: real ssh servers, each with its own claims folder and GPUs."""

import contextlib
import ipaddress
import os
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from tests import standin
from tests.support import output, run
from tests.sweeps.helpers import until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
SSH = shutil.which("ssh")


class Host:
    def __init__(self, lab, name, cards, node):
        self.name, self.home, self.node = name, lab.folder / name, node
        self.address = node.address if node else "127.0.0.1"
        self.home.mkdir()
        self.driver = standin.Driver(lab.libraries, self.home / "driver.state", cards)
        self.site_file = self.home / "site.toml"
        self.site_file.touch()
        # Give these to a command to run it on this host.
        self.environment = self.driver.environment | {
            "GPUSELECT_DIR": str(self.home / "claims"),
            "GPUSELECT_CONFIG": str(self.site_file),
            "GPUSELECT_JOBS_DIR": str(self.home / "jobs"),
            "HOME": str(self.home),
            "LAB_HOST": name,
            "OPENBLAS_NUM_THREADS": "1",
        }
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._key, self._server = lab.folder / "key", None

    def start(self, *lines):
        """`lines` go before the rest of the server's configuration."""
        self.stop()
        variables = " ".join(f'"{name}={value}"' for name, value in self.environment.items())
        settings = [*lines, f"ListenAddress {self.address}:{self.port}", f"HostKey {self._key}"]
        settings += [f"AuthorizedKeysFile {self._key}.pub", "StrictModes no", "PidFile none"]
        config, log = self.home / "sshd_config", self.home / "sshd.log"
        config.write_text("\n".join([*settings, f"SetEnv {variables}", ""]))
        log.write_text("")
        prefix = self.node.prefix if self.node else []
        self._server = subprocess.Popen([*prefix, SSHD, "-D", "-f", config, "-E", log])
        until(lambda: "listening" in log.read_text() or self._server.poll() is not None)
        assert self._server.poll() is None, log.read_text()

    def start_with(self, **variables):
        self.environment |= {name: str(value) for name, value in variables.items()}
        self.start()

    def start_hiding(self, folder):
        """Its logins find this folder empty."""
        hide = f'mount -t tmpfs none {folder} && eval \\"\\$SSH_ORIGINAL_COMMAND\\"'
        self.start(f'ForceCommand unshare --mount sh -c "{hide}"')

    def stop(self):
        """No new login works."""
        if self._server:
            self._server.kill()
            self._server.wait()

    def processes(self):
        """The /proc folders of all that has been started on it."""
        variable = f"GPUSELECT_DIR={self.home}/claims\0".encode()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if variable in (process / "environ").read_bytes():
                    yield process

    def pids(self):
        return [int(each.name) for each in self.processes()]

    def signal(self, number, command_has=b""):
        found = False
        for process in self.processes():
            with contextlib.suppress(OSError):
                if command_has in (process / "cmdline").read_bytes():
                    os.kill(int(process.name), number)
                    found = True
        return found

    def kill_agents(self):
        """A new supervisor still has its agent's command line, but has a name of its own."""
        for process in self.processes():
            with contextlib.suppress(OSError):
                is_supervisor = "gpuselect-watch" in (process / "comm").read_text()
                if b"_agent" in (process / "cmdline").read_bytes() and not is_supervisor:
                    os.kill(int(process.name), signal.SIGKILL)

    def cut_off(self):
        """Its jobs go on."""
        self.stop()
        self.kill_agents()

    def crash(self):
        self.stop()
        self.signal(signal.SIGSTOP)
        until(lambda: not self.signal(signal.SIGKILL))


class Lab:
    """Put `folder` on PATH. Its `ssh` is the real one, with a configuration that has the hosts."""

    def __init__(self, folder, libraries):
        self.folder, self.libraries, self.hosts = folder, libraries, []
        folder.mkdir()
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        output(run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"))
        self._own_lines = []
        self.move_to(None)
        self.configure()

    def move_to(self, node):
        """From now on, ssh runs on this node of a network."""
        ssh = shlex.join([*(node.prefix if node else ()), SSH, "-F", f"{self.folder}/config"])
        (self.folder / "ssh").write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
        (self.folder / "ssh").chmod(0o755)

    def add(self, name, gpus=1, node=None):
        """Without a node of a network, it is on loopback."""
        host = Host(self, name, [standin.Card() for _ in range(gpus)], node)
        self.hosts.append(host)
        self.configure()
        host.start()
        return host

    def configure(self, *own_lines):
        """The lines go before the rest of the user's ssh configuration."""
        self._own_lines += own_lines
        lines = [f"Host {e.name}\nHostName {e.address}\nPort {e.port}" for e in self.hosts]
        # Any other name leads to a port on which nothing can listen.
        lines += ["Host *", "HostName 127.0.0.1", "Port 1", f"IdentityFile {self.folder}/key"]
        lines += ["StrictHostKeyChecking no", "UserKnownHostsFile /dev/null"]
        (self.folder / "config").write_text(
            "\n".join([*self._own_lines, *lines, "KexAlgorithms curve25519-sha256\n"])
        )

    def close(self):
        for host in self.hosts:
            host.crash()


def listening_addresses(*pids):
    """The IP address of each TCP socket on which these processes listen, in any network."""
    found = {}
    for process in (Path(f"/proc/{pid}") for pid in pids):
        links = set()
        for descriptor in process.glob("fd/*"):
            with contextlib.suppress(OSError):
                links.add(os.readlink(descriptor))
        with contextlib.suppress(OSError):
            tables = (each.read_text().splitlines()[1:] for each in process.glob("net/tcp*"))
            for row in (line.split() for table in tables for line in table):
                if row[3] == "0A" and f"socket:[{row[9]}]" in links:
                    found[row[9]] = str(ipaddress.ip_address(bytes.fromhex(row[1][:-5])[::-1]))
    return sorted(found.values())
