"""A claim on no GPU. It waits for nobody, and gives its job the same supervisor as any other."""

import os

from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.commit import clear_ended
from gpuselect._claims.planning import Site
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._devices.backend import NO_GPU
from gpuselect._records import ClaimRecord, Command, TimeLimit
from gpuselect._settings import Settings
from gpuselect._store import clock, names
from gpuselect._store.claim_files import ClaimFiles, remove_files
from gpuselect._store.scan import scan


def claim_no_gpu(claimant: Claimant, time: float | None, settings: Settings) -> Grant:
    site, now = Site.of(settings, NO_GPU), clock.now()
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
    with site.open(create=True) as folder, folder.lock():
        clear_ended(folder, scan(folder))
        # An earlier attempt of the job had the same ID.
        remove_files(folder, claim)
        files = ClaimFiles(site.path, claim)
        files.publish(folder)
    return Grant(files, site.backend.read(), [], [], claimant.environment)
