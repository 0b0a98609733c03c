"""A claim on no GPU. It waits for nobody, and gives its job the same supervisor as any other."""

import os

from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.commit import LONG_PATIENCE, clear_ended
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._devices.no_gpu import NoGpuBackend
from gpuselect._errors import GpuSelectError
from gpuselect._records import ClaimRecord, Command, TimeLimit
from gpuselect._settings import Settings
from gpuselect._store import clock, names
from gpuselect._store.claim_files import ClaimFiles, remove_files
from gpuselect._store.folder import Folder, FolderLockedError, explain_failures, folder_path
from gpuselect._store.scan import scan


def claim_no_gpu(claimant: Claimant, time: float | None, settings: Settings) -> Grant:
    backend, now = NoGpuBackend(), clock.now()
    outer = None if claimant.is_submitted else claimant.environment.get(CLAIM_VARIABLE)
    claim = ClaimRecord(
        claimant.id or names.new_id(),
        os.geteuid(),
        Command(claimant.process),
        gpus=(),
        outer=(outer,) if outer else (),
        requested=now.wall,
        started=now.wall,
        began=now,
        time_limit=None if time is None else TimeLimit(now.plus(time), is_enforced=True),
        rank=claimant.rank,
        is_submitted=claimant.is_submitted,
    )
    path = folder_path(settings, backend.subfolder)
    try:
        with explain_failures(path), Folder(path, True) as folder, folder.lock(LONG_PATIENCE):
            clear_ended(folder, scan(folder))
            # An earlier attempt of the job had the same ID.
            remove_files(folder, claim)
            files = ClaimFiles(path, claim)
            files.publish(folder)
    except FolderLockedError:
        raise GpuSelectError(f"{path} stays locked; end the process that is stopped") from None
    return Grant(files, backend.read(), [], [], claimant.environment)
