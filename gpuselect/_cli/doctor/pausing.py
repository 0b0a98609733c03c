"""The check of paused jobs."""

from collections.abc import Iterator

from gpuselect._claims.pause_trouble import pause_trouble
from gpuselect._claims.planning import visit
from gpuselect._claims.wording import name_holder
from gpuselect._config import load_settings
from gpuselect._devices.backend import Backend
from gpuselect._findings import Finding, fault, warning


def check_paused_jobs(backend: Backend) -> Iterator[Finding]:
    with visit(backend, load_settings()) as (_, contents):
        for claim in (*contents.claims, *contents.paused):
            if trouble := pause_trouble(claim):
                level = fault if claim.pause and claim.pause.step else warning
                text = f"claim {claim.id} of {name_holder(claim)}: {trouble.text}"
                yield level(text, f"its owner should run `{trouble.command}`")
