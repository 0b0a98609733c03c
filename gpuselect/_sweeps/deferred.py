"""A cancellation that the journal cannot take, because its disk is full or read-only.

It waits in the claims folder instead. The dispatcher moves it into the journal before it records
any start or end, so a cancelled job neither starts nor is tried again.
"""

import functools
import json
import os
from typing import Any

from gpuselect._config import VARIABLES, load_usable_settings
from gpuselect._store.folder import Folder, write_all
from gpuselect._sweeps.submission import Submission
from gpuselect._units import MIB

_LARGEST_FILE = 16 * MIB


def defer_cancellation(submission: Submission, cancellation: dict[str, Any]) -> None:
    with Folder(_claims_path(submission), create=True) as folder:
        cancellations = [*_read(folder, submission), cancellation]
        with folder.replacing(_name(submission), submission.uid) as descriptor:
            write_all(descriptor, json.dumps(cancellations).encode())


def record_deferred_cancellation(submission: Submission) -> None:
    """Raises OSError if there is one, and the journal still cannot be written."""
    path = _claims_path(submission)
    if os.path.lexists(os.path.join(path, _name(submission))):
        with submission.lock, Folder(path) as folder:
            for cancellation in _read(folder, submission):
                submission.record(**cancellation)
            folder.remove(_name(submission))


def deferred_cancellations(submission: Submission) -> list[dict[str, Any]]:
    path = _claims_path(submission)
    if not os.path.lexists(os.path.join(path, _name(submission))):
        return []
    with Folder(path) as folder:
        return _read(folder, submission)


def _read(folder: Folder, submission: Submission) -> list[dict[str, Any]]:
    """Anyone can make a file of this name, so only the jobs' owner is believed."""
    file = folder.read(_name(submission), _LARGEST_FILE)
    return list(json.loads(file.content)) if file and file.uid == submission.uid else []


def _name(submission: Submission) -> str:
    return f"{submission.id}.cancelled"


def _claims_path(submission: Submission) -> str:
    chosen = submission.order.environment.get(VARIABLES["dir"])
    return os.path.expanduser(chosen) if chosen else _site_folder()


@functools.cache
def _site_folder() -> str:
    return load_usable_settings().dir
