"""The check of paused jobs."""

from collections.abc import Iterator

from gpuselect._claims.pause_trouble import pause_trouble
from gpuselect._claims.planning import Site
from gpuselect._claims.wording import name_holder
from gpuselect._config import load_settings
from gpuselect._devices.backend import Backend
from gpuselect._errors import Finding, fault, warning


def check_paused_jobs(backend: Backend) -> Iterator[Finding]:
    with Site(load_settings(), backend).visit() as (_, contents):
        for claim in (*contents.claims, *contents.paused):
            if trouble := pause_trouble(claim):
                level = fault if claim.pause and claim.pause.step else warning
                text = f"claim {claim.id} of {name_holder(claim)}: {trouble.cause}"
                yield level(text, f"its owner should run `{trouble.remedy}`")
