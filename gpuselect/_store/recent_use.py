"""One small file for each user with their recent use, so that no waiter has to read history."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable

from gpuselect._records import ClaimRecord, RecentUse
from gpuselect._store.folder import Folder, try_flock, wait_for_lock
from gpuselect._store.format import DAMAGE, decode

NAME = re.compile(r"recent-[0-9]+\.json")
# The file is overwritten in place and never shrinks, so a reader never finds it empty.
_SIZE = 2048
_LOCK_PATIENCE = 0.5


def add(folder: Folder, claim: ClaimRecord, ended: float) -> None:
    """Count a claim of this user that has ended. No claim fails for want of this."""
    if claim.uid != os.geteuid() or RecentUse().with_claim(claim, ended) == RecentUse():
        return
    name = f"recent-{claim.uid}.json"
    with contextlib.suppress(OSError):
        if name not in folder:
            folder.touch(name)
        if opened := folder.open(name, os.O_RDWR):
            with open(opened[0], "r+b", buffering=0) as file:
                # Losing one update is better than waiting for a process that was stopped here.
                if not wait_for_lock(try_flock, opened[0], _LOCK_PATIENCE):
                    return
                use = _decode(file.read(_SIZE)).with_claim(claim, ended)
                os.pwrite(opened[0], json.dumps(use._asdict()).ljust(_SIZE).encode(), 0)


def read(folder: Folder, file_names: Iterable[str]) -> dict[int, RecentUse]:
    """By user ID."""
    files = ((name, folder.read(name, _SIZE)) for name in file_names)
    return {
        file.uid: _decode(file.content)
        for name, file in files
        if file and name == f"recent-{file.uid}.json"
    }


@functools.lru_cache(maxsize=64)
def _decode(content: bytes) -> RecentUse:
    try:
        return decode(RecentUse, json.loads(content))
    except DAMAGE:
        return RecentUse()
