"""Which PyTorch a job will import, found without importing it."""

import functools
import os
import re
import shutil
from collections.abc import Mapping, Sequence


@functools.cache
def torch_version(folders: tuple[str, ...]) -> str | None:
    for folder in folders:
        for entry in _entries(folder or "."):
            if entry.startswith("torch-") and entry.endswith((".dist-info", ".egg-info")):
                return entry.rpartition(".")[0].split("-")[1]
    return None


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def library_folders(command: Sequence[str], environment: Mapping[str, str]) -> tuple[str, ...]:
    """The job's likely sys.path, found without starting its Python."""
    folders = [folder for folder in environment.get("PYTHONPATH", "").split(":") if folder]
    python = _interpreter(command, environment)
    if python is None:
        return tuple(folders)
    real_python = os.path.realpath(python)
    venv = os.path.dirname(os.path.dirname(python))
    base = os.path.dirname(os.path.dirname(real_python))
    prefixes = [os.path.join(environment.get("HOME", "/"), ".local"), f"{base}/local", base]
    if settings := _head(f"{venv}/pyvenv.cfg"):
        prefixes = [venv, *prefixes] if "site-packages = true" in settings else [venv]
    # Following the links usually leads to a file named python3.X, which gives the version.
    versioned = re.match(r"python3\.\d+", os.path.basename(real_python))
    for prefix in prefixes:
        for entry in _entries(f"{prefix}/lib"):
            if entry.startswith(versioned[0] if versioned else "python3."):
                folders += [f"{prefix}/lib/{entry}/{kind}-packages" for kind in ("site", "dist")]
    return tuple(folders)


def _interpreter(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """The command if it is Python, else the Python on its #! line, else the first on PATH."""
    names = ["python", "python3"]
    if command and (program := _which(command[0], environment)):
        if os.path.basename(program).startswith("python"):
            return program
        if shebang := re.match(r"#!\s*(?:\S*/env\s+)?((?:\S*/)?python[\w.]*)\s", _head(program)):
            names = [shebang[1]]
    return next(filter(None, (_which(name, environment) for name in names)), None)


def _which(name: str, environment: Mapping[str, str]) -> str | None:
    path = shutil.which(name, path=os.pathsep.join(os.get_exec_path(environment)))
    return path and os.path.abspath(path)


def _head(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(1024))
    except OSError:
        return ""
