"""claim_best_gpu, claim_gpus and claim_rank_gpu."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, cast

from gpuselect import _processes
from gpuselect._claims.matching import NoGpuVisibleError
from gpuselect._config import load_settings
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._errors import UsageError
from gpuselect._pinning.held import Held
from gpuselect._pinning.process import hold, let_go, on_main_thread
from gpuselect._ranks.identity import identify
from gpuselect._records import PythonCode
from gpuselect._scheduling.rank_map import Layout, parse_layout
from gpuselect._scheduling.request import RequestOptions, parse_request
from gpuselect._scheduling.selectors import Selectors

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# What `optional=True` gives where there is no GPU. Like every reading, its index is None.
_CPU = ClaimedGpu(index=cast(int, None), uuid=cast(str, None), name="cpu", ordinal=None)


class Claim(Generic[_Result]):
    """A claim that is taken on entering a `with` block, calling a decorated function, or `acquire`.

    It is never released by garbage collection, and may be used again and by several threads.
    """

    def __init__(
        self,
        take: Callable[[], Held],
        present: Callable[[tuple[ClaimedGpu, ...]], _Result],
        optional: bool,
    ) -> None:
        self._take = take
        self._present = present
        self._optional = optional
        self._entries: list[tuple[threading.Thread, Held | None]] = []

    def acquire(self) -> _Result:
        """Claim until `release`. Calling it again, as a notebook's cell may, changes nothing."""
        thread = threading.current_thread()
        for owner, held in self._entries:
            if owner is thread:
                return self._present(held.gpus if held else (_CPU,))
        return self.__enter__()

    def release(self) -> None:
        """End the claim, from any thread. Does nothing if it is not held."""
        thread, entries = threading.current_thread(), list(self._entries)
        if entries:
            entry = ([each for each in entries if each[0] is thread] or entries)[-1]
            self._entries.remove(entry)
            if entry[1]:
                let_go(entry[1])

    def __enter__(self) -> _Result:
        held = self._take_unless_absent()
        self._entries.append((threading.current_thread(), held))
        return self._present(held.gpus if held else (_CPU,))

    def __exit__(self, *_: object) -> None:
        # The block may have released already, and must not then end another thread's claim.
        if any(owner is threading.current_thread() for owner, _ in self._entries):
            self.release()

    def __call__(self, function: _Function) -> _Function:
        """Hold the claim during each call. The function finds its GPU with `current_gpu()`."""
        if inspect.isasyncgenfunction(function):
            raise UsageError("a claim cannot decorate an async generator; use `with` inside it")

        def call(*arguments: Any, **keywords: Any) -> Any:
            with Claim(self._take, self._present, self._optional):
                return function(*arguments, **keywords)

        def generate(*arguments: Any, **keywords: Any) -> Any:
            with Claim(self._take, self._present, self._optional):
                return (yield from function(*arguments, **keywords))

        async def wait_for(*arguments: Any, **keywords: Any) -> Any:
            with Claim(self._take, self._present, self._optional):
                return await function(*arguments, **keywords)

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait_for
        return cast(_Function, functools.wraps(function)(wrapper))

    def _take_unless_absent(self) -> Held | None:
        try:
            return self._take()
        except NoGpuVisibleError:
            if self._optional:
                return None
            raise


def claim_best_gpu(
    function: None = None, /, *, optional: bool = False, **request: Unpack[RequestOptions]
) -> Claim[ClaimedGpu]:
    """Claim the best GPU. In a rank of a launcher, this is `claim_rank_gpu()`."""
    if function is not None:
        raise UsageError(
            "claim_best_gpu takes keywords only; write @claim_best_gpu(), or claim_gpus(2) for two"
        )
    return Claim(_taker(None, request, Layout()), _first, optional)


def claim_gpus(
    count: int = 1, /, *, optional: bool = False, **request: Unpack[RequestOptions]
) -> Claim[Sequence[ClaimedGpu]]:
    """Claim several GPUs, all or none."""
    return Claim(_taker(count, request, None), tuple, optional)


def claim_rank_gpu(
    comm: "Comm | None" = None,
    *,
    gpus_per_rank: int = 1,
    ranks_per_gpu: int | None = None,
    map: Selectors | None = None,
    mask: str | None = None,
    local_size: int | None = None,
    optional: bool = False,
    **request: Unpack[RequestOptions],
) -> Claim[Any]:
    """Claim this rank's GPU together with the other ranks; collective if `comm` is given.

    It gives one GPU or, with `gpus_per_rank` above 1, a sequence of them.
    """
    layout = functools.partial(parse_layout, gpus_per_rank, ranks_per_gpu, map, mask)
    present = _first if gpus_per_rank == 1 else tuple
    if comm is None:
        return Claim(_taker(None, request, layout(), local_size), present, optional)
    from gpuselect._ranks.collective import hold_collectively

    # Checked inside the collective call, so that one rank's mistake reaches them all.
    return Claim(
        functools.partial(hold_collectively, comm, layout, request, optional), present, optional
    )


def _first(gpus: tuple[ClaimedGpu, ...]) -> ClaimedGpu:
    return gpus[0]


def _taker(
    count: int | None,
    options: Mapping[str, object],
    layout: Layout | None,
    local_size: int | None = None,
) -> Callable[[], Held]:
    settings = load_settings()
    request = parse_request(count, options, settings)

    def take() -> Held:
        claimant = identify(PythonCode, _processes.this_process(), os.environ, layout, local_size)
        # A rank's threads compete for its GPUs; only the rank itself repeats its parent's claim.
        claimant = claimant._replace(may_join=claimant.may_join and on_main_thread())
        return hold(request, claimant, load_settings())

    return take
