"""Which of the submitter's variables a job gets on another host, and what they need there."""

import os
import re
import shutil
from collections.abc import Mapping

from gpuselect._claims.fence import without_any_claim

# These describe a login, and would be wrong or dangerous in a job that outlives it.
_OF_A_LOGIN = re.compile(r"SSH_.*|(WAYLAND_)?DISPLAY|XAUTHORITY|TMUX(_PANE)?|STY|GPG_AGENT_INFO")
# Each host keeps its own: those of its GPUs, of gpuselect, of the account and of a scheduler.
_OF_A_HOST = re.compile(
    r".*_VISIBLE_DEVICES|.*_DEVICE_(ORDER|ORDINAL)|PYOPENCL_CTX|ZE_AFFINITY_MASK"
    r"|(GPUSELECT|CUDA_MPS|SLURM|PBS|LSB|FLUX|XDG_SESSION)_.*|(OMPI_COMM|PMI|PMIX|PALS)_.*"
    r"|HOME|USER|LOGNAME|HOST(NAME)?|TMPDIR|XDG_RUNTIME_DIR|DBUS_SESSION_BUS_ADDRESS|KRB5CCNAME"
)
_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")


def travelling(environment: Mapping[str, str]) -> dict[str, str]:
    unclaimed = without_login(without_any_claim(environment))
    return {name: value for name, value in unclaimed.items() if not _OF_A_HOST.fullmatch(name)}


def without_login(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _OF_A_LOGIN.fullmatch(name)}


def active_paths(environment: Mapping[str, str]) -> list[str]:
    """Where a job finds its Python and its modules. Without them it would quietly use others."""
    paths = [environment.get(name, "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    paths += environment.get("PYTHONPATH", "").split(os.pathsep)
    found = (shutil.which(name, path=environment.get("PATH", "")) for name in ("python", "python3"))
    # A system's own Python may be in another place on each host.
    paths += [each for each in found if each and os.path.dirname(each) not in _SYSTEM_FOLDERS]
    return [each for each in paths if os.path.isabs(each) and os.path.exists(each)]
