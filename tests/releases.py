"""Earlier releases, taken from git history."""

import io
import subprocess
import tarfile
from pathlib import Path

FIRST_RELEASE = "29ce280"
LAST_RELEASE = "eda198c"


def extract(commit, folder):
    """Returns the folder to put on PYTHONPATH, or None if this checkout lacks the commit."""
    command = ["git", "-C", str(Path(__file__).parents[1]), "archive", commit, "gpuselect"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            path = Path(folder, member.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tar.extractfile(member).read())
    return str(folder)
