"""Listing and ranking GPUs, without claiming any."""

import os
from typing import Unpack

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import refuse_unknown_exclusions
from gpuselect._claims.planning import preview
from gpuselect._config import described_machine, load_settings
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._pinning.process import from_this_thread, gpus_in_sight
from gpuselect._records import PythonCode
from gpuselect._scheduling.choice import best_first
from gpuselect._scheduling.request import RequestOptions, parse_request


def list_gpus(*, backend: str | None = None) -> list[Gpu]:
    """Every GPU and MIG slice, whatever the mask. Empty on a machine with no driver."""
    return list(find_backend(backend, described_machine()).read().gpus)


def rank_gpus(**request: Unpack[RequestOptions]) -> list[Gpu]:
    """The GPUs that this request could claim now, best first. Claims nothing."""
    settings = load_settings()
    parsed = parse_request(None, request, settings)
    claimant = from_this_thread(Claimant(PythonCode, _processes.this_process(), os.environ))
    claimant = claimant._replace(
        runtime_gpus=lambda machine: gpus_in_sight(machine, through_cuda=False)
    )
    planned = preview(parsed, claimant, settings)
    refuse_unknown_exclusions(planned.match)
    topology = planned.match.machine.topology
    return best_first(planned.verdict.candidates, planned.waiter.prefers, topology)
