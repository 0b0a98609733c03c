"""A one-node Slurm on 127.0.0.1, with all its files in one folder."""

import os
import shutil
import socket
import stat

from tests.support import Job

PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "sbatch")

_CONFIGURATION = """
ClusterName=recipes
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:4
PartitionName=all Nodes=node Default=YES
{extra}
"""


def why_not():
    if os.geteuid():
        return "slurmd has to run as root"
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"{', '.join(missing)} not found; install Debian's slurm-wlm and munge"
    return None


def start(folder, extra=""):
    """Returns the configuration file, for SLURM_CONF. The daemons end with the test's jobs."""
    folder.mkdir()
    host = socket.gethostname().partition(".")[0]
    path = folder / "slurm.conf"
    path.write_text(_CONFIGURATION.format(folder=folder, host=host, ports=_ports(), extra=extra))
    for index in range(4):
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)

    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
    # Forced, because other users cannot reach a socket in a test's folder.
    Job("munged", "--foreground", "--force", *options).says("Created 2 work threads")
    Job("slurmctld", "-D", SLURM_CONF=path).says("Running as primary controller")
    Job("slurmd", "-D", "-N", "node", SLURM_CONF=path).says("slurmd started")
    return path


def _ports():
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        return one.getsockname()[1], two.getsockname()[1]
