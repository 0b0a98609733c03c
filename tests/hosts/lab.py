"""Pretend hosts: real ssh servers on loopback, each with its own claims folder and GPUs."""

import contextlib
import os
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
    def __init__(self, lab, name, cards):
        self.name, self.home = name, lab.folder / name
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
        settings = [*lines, f"ListenAddress 127.0.0.1:{self.port}", f"HostKey {self._key}"]
        settings += [f"AuthorizedKeysFile {self._key}.pub", "StrictModes no", "PidFile none"]
        config, log = self.home / "sshd_config", self.home / "sshd.log"
        config.write_text("\n".join([*settings, f"SetEnv {variables}", ""]))
        log.write_text("")
        self._server = subprocess.Popen([SSHD, "-D", "-f", config, "-E", log])
        until(lambda: "listening" in log.read_text() or self._server.poll() is not None)
        assert self._server.poll() is None, log.read_text()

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

    def signal(self, number, command_has=b""):
        found = False
        for process in self.processes():
            with contextlib.suppress(OSError):
                if command_has in (process / "cmdline").read_bytes():
                    os.kill(int(process.name), number)
                    found = True
        return found

    def cut_off(self):
        """Its jobs go on."""
        self.stop()
        self.signal(signal.SIGKILL, b"_agent")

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
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {SSH} -F {folder}/config "$@"\n')
        (folder / "ssh").chmod(0o755)
        self._configure()

    def add(self, name, gpus=1):
        host = Host(self, name, [standin.Card() for _ in range(gpus)])
        self.hosts.append(host)
        self._configure()
        host.start()
        return host

    def _configure(self):
        lines = [f"Host {each.name}\nPort {each.port}" for each in self.hosts]
        # Any other name leads to a port on which nothing can listen.
        lines += ["Host *", "HostName 127.0.0.1", "Port 1", f"IdentityFile {self.folder}/key"]
        lines += ["StrictHostKeyChecking no", "UserKnownHostsFile /dev/null"]
        (self.folder / "config").write_text(
            "\n".join([*lines, "KexAlgorithms curve25519-sha256\n"])
        )

    def close(self):
        for host in self.hosts:
            host.crash()


def listening_ports(pid):
    inodes = set()
    for descriptor in Path(f"/proc/{pid}").glob("fd/*"):
        with contextlib.suppress(OSError):
            inodes.add(os.readlink(descriptor).removeprefix("socket:[").removesuffix("]"))
    tables = (each.read_text().splitlines()[1:] for each in Path("/proc/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table]
    return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and row[9] in inodes]
