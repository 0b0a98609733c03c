"""claim_best_gpu, claim_gpus and claim_rank_gpu."""

import functools
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from gpuselect import _processes
from gpuselect._api.claim_object import Claim
from gpuselect._claims.claimant import Claimant, find_claimant
from gpuselect._config import load_settings
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._errors import UsageError
from gpuselect._pinning.pinned_claims import PinnedClaim, this_caller
from gpuselect._pinning.process import hold, shares_thread
from gpuselect._records import Process, PythonCode
from gpuselect._scheduling.request import RequestOptions, Selectors, parse_request

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

_Result = TypeVar("_Result")


def claim_best_gpu(
    function: None = None,
    /,
    *,
    optional: bool = False,
    allow_late: bool = False,
    **request: Unpack[RequestOptions],
) -> Claim[ClaimedGpu]:
    """Claim the best GPU. In a rank of a launcher, this is `claim_rank_gpu()`."""
    if function is not None:
        raise UsageError(
            "claim_best_gpu takes keywords only",
            "write @claim_best_gpu(), or claim_gpus(2) for two",
        )
    return _claim(
        None,
        request,
        functools.partial(find_claimant, is_alone=False),
        _first,
        optional,
        allow_late,
    )


def claim_gpus(
    count: int = 1,
    /,
    *,
    optional: bool = False,
    allow_late: bool = False,
    **request: Unpack[RequestOptions],
) -> Claim[Sequence[ClaimedGpu]]:
    """Claim several GPUs, all or none."""
    return _claim(
        count, request, functools.partial(find_claimant, is_alone=True), tuple, optional, allow_late
    )


def claim_for_worker(
    team: str | None, optional: bool, allow_late: bool, request: Mapping[str, object]
) -> Claim[ClaimedGpu]:
    """One GPU, for a worker that keeps it for life. `team` is as in `Claimant`."""

    def identify(
        kind: type[PythonCode], process: Process, environment: Mapping[str, str]
    ) -> Claimant:
        return find_claimant(kind, process, environment, is_alone=True)._replace(team=team)

    return _claim(1, request, identify, _first, optional, allow_late)


def claim_rank_gpu(
    comm: "Comm | None" = None,
    *,
    gpus_per_rank: int = 1,
    ranks_per_gpu: int | None = None,
    map: Selectors | None = None,
    mask: str | None = None,
    local_size: int | None = None,
    optional: bool = False,
    allow_late: bool = False,
    **request: Unpack[RequestOptions],
) -> Claim[Any]:
    """Claim this rank's GPU together with the other ranks; collective if `comm` is given.

    It gives one GPU or, with `gpus_per_rank` above 1, a sequence of them.
    """
    from gpuselect._ranks.identity import identify
    from gpuselect._scheduling.rank_map import parse_layout

    layout = functools.partial(parse_layout, gpus_per_rank, ranks_per_gpu, map, mask)
    present = _first if gpus_per_rank == 1 else tuple
    if comm is None:
        as_rank = functools.partial(identify, layout=layout(), local_size=local_size)
        return _claim(None, request, as_rank, present, optional, allow_late)
    from gpuselect._ranks.collective import hold_collectively

    # Checked inside the collective call, so that one rank's mistake reaches them all.
    take = functools.partial(hold_collectively, comm, layout, request, optional)
    # MPI may not be called from another thread, so this claim has no asynchronous form.
    return Claim(take, None, present, optional)


def _first(gpus: tuple[ClaimedGpu, ...]) -> ClaimedGpu:
    return gpus[0]


def _claim(
    count: int | None,
    options: Mapping[str, object],
    identify: Callable[[type[PythonCode], Process, Mapping[str, str]], Claimant],
    present: Callable[[tuple[ClaimedGpu, ...]], _Result],
    optional: bool,
    allow_late: bool,
) -> Claim[_Result]:
    request = parse_request(count, options, load_settings())
    if request.pause_idle is not None:
        from gpuselect._pausing.notebook import find_shell

        # Outside a notebook this raises, which is better done before the request has queued.
        find_shell()

    def claimant() -> Claimant:
        found = identify(PythonCode, _processes.this_process(), os.environ)
        # A process may join its parent's claim, but its threads and tasks compete for its GPUs.
        caller = this_caller()
        is_whole = caller.is_on_main_thread and not shares_thread(caller)
        return found._replace(
            may_join=found.may_join and is_whole, may_repeat=is_whole, allow_late=bool(allow_late)
        )

    def take_async() -> Awaitable[PinnedClaim]:
        from gpuselect._pinning.async_hold import hold_async

        return hold_async(request, claimant(), load_settings())

    return Claim(lambda: hold(request, claimant(), load_settings()), take_async, present, optional)
