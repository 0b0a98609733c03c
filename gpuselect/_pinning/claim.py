"""The claims and listings that Python programs call."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, cast

from gpuselect._base import features, proc
from gpuselect._base.config import described_machine, load_settings
from gpuselect._base.errors import UsageError
from gpuselect._base.interrupts import (
    SureExit,
    raise_held_off_interrupt,
    uninterrupted,
    when_block_is_left,
)
from gpuselect._base.messages import say_once
from gpuselect._base.records import Process, PythonCode
from gpuselect._claims.claimant import Claimant, find_claimant
from gpuselect._claims.matching import NoGpuVisibleError, preview, refuse_unknown_exclusions
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import ClaimedGpu, Gpu
from gpuselect._pinning.pinned_claims import PinnedClaim, enclosing, this_caller
from gpuselect._pinning.process import from_this_thread, gpus_in_sight, hold, let_go, shares_thread
from gpuselect._scheduling.choice import best_first
from gpuselect._scheduling.request import RequestOptions, Selectors, parse_request

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

# The Claim that claim_best_gpu returns: a context manager and a decorator.

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# What `optional=True` gives where there is no GPU. It has no index or UUID.
_CPU = ClaimedGpu(index=cast(int, None), uuid=cast(str, None), name="cpu", ordinal=None)


class _Entry:
    """One block, call or `acquire` of a Claim."""

    def __init__(self) -> None:
        self.caller = this_caller()
        # None where it fell back to the CPU.
        self.held: PinnedClaim | None = None
        self.exit_guard: object = None

    @property
    def gpus(self) -> tuple[ClaimedGpu, ...]:
        return self.held.gpus if self.held else (_CPU,)


class Claim(Generic[_Result]):
    """A claim that is taken by `with`, `async with`, a decorated function, or `acquire`.

    It is never released by garbage collection. It may be used again, and by several threads or
    asyncio tasks at once, each of which gets GPUs of its own.
    """

    def __init__(
        self,
        take: Callable[[], PinnedClaim],
        take_async: Callable[[], Awaitable[PinnedClaim]] | None,
        present: Callable[[tuple[ClaimedGpu, ...]], _Result],
        optional: bool,
    ) -> None:
        self._take = take
        self._take_async = take_async
        self._present = present
        self._optional = optional
        self._uses: list[_Entry] = []
        # Blocks that were entered without a `with` statement, as by ExitStack, and not yet left.
        self._entered_by_hand: list[_Entry] = []

    def acquire(self) -> _Result:
        """Claim until `release`. Calling it again, as a notebook's cell may, changes nothing."""
        use = _callers_use(self._uses) or self._enclosing_use()
        return self._present(use.gpus) if use else self._begin(_Entry())

    def release(self) -> None:
        """End the claim, from any thread. Does nothing if it is not held."""
        with uninterrupted():
            if use := _callers_use(self._uses) or next(reversed(list(self._uses)), None):
                self._end(use)

    def __enter__(self) -> _Result:
        use = _Entry()
        use.exit_guard = when_block_is_left(self, functools.partial(self._end, use), use=use)
        result = self._begin(use)
        if use.exit_guard is None:
            self._entered_by_hand.append(use)
        return result

    @SureExit
    def __exit__(self, *_: object, use: _Entry | None = None) -> None:
        with uninterrupted():
            use = use or self._leave_by_hand()
            if use is None or use not in self._uses:
                # The block has released already, and may have acquired again.
                use = _callers_use(self._uses)
            if use:
                self._end(use)

    async def __aenter__(self) -> _Result:
        use = _Entry()
        # The guard is not kept, as it would end the claim before `__aexit__` had been awaited.
        is_by_hand = when_block_is_left(self, lambda: None, use=use) is None
        result = await self._begin_async(use)
        if is_by_hand:
            self._entered_by_hand.append(use)
        return result

    @SureExit
    async def __aexit__(self, *error: object, use: _Entry | None = None) -> None:
        self.__exit__(*error, use=use)

    def __call__(self, function: _Function) -> _Function:
        """Hold the claim during each call. The function finds its GPU with `current_gpu()`."""
        if inspect.isasyncgenfunction(function):
            raise UsageError(
                "a claim cannot decorate an async generator", "use `async with` inside it"
            )
        fresh = functools.partial(
            Claim, self._take, self._take_async, self._present, self._optional
        )

        def call(*arguments: Any, **keywords: Any) -> Any:
            with fresh():
                return function(*arguments, **keywords)

        def generate(*arguments: Any, **keywords: Any) -> Any:
            with fresh():
                return (yield from function(*arguments, **keywords))

        async def call_async(*arguments: Any, **keywords: Any) -> Any:
            async with fresh():
                return await function(*arguments, **keywords)

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = call_async
        return cast(_Function, functools.wraps(function)(wrapper))

    def _begin(self, use: _Entry) -> _Result:
        try:
            with uninterrupted():
                try:
                    use.held = self._take()
                    # Here a second Ctrl-C cannot cut the clean-up short.
                    raise_held_off_interrupt()
                except NoGpuVisibleError as error:
                    self._fall_back_to_cpu(error)
                except BaseException:
                    self._end(use)
                    raise
                self._uses.append(use)
            return self._present(use.gpus)
        except BaseException:
            # Ctrl-C came in the last instant.
            self._end(use)
            raise

    async def _begin_async(self, use: _Entry) -> _Result:
        if self._take_async is None:
            return self._begin(use)
        try:
            try:
                use.held = await self._take_async()
            except NoGpuVisibleError as error:
                self._fall_back_to_cpu(error)
            self._uses.append(use)
            return self._present(use.gpus)
        except BaseException:
            self._end(use)
            raise

    def _end(self, use: _Entry) -> None:
        with uninterrupted():
            use.exit_guard = None
            with contextlib.suppress(ValueError):
                self._uses.remove(use)
            if use.held:
                let_go(use.held)

    def _leave_by_hand(self) -> _Entry | None:
        """The block that is being left. If there is only one, any thread or task may leave it."""
        blocks = list(self._entered_by_hand)
        use = blocks[0] if len(blocks) == 1 else _callers_use(blocks)
        if use:
            self._entered_by_hand.remove(use)
        return use

    def _enclosing_use(self) -> _Entry | None:
        """The use that the calling task's creator had made before it created the task."""
        around = (held for held in enclosing() if held.caller.thread is threading.current_thread())
        return next((use for held in around for use in list(self._uses) if use.held is held), None)

    def _fall_back_to_cpu(self, error: NoGpuVisibleError) -> None:
        if not self._optional:
            raise error
        say_once(f"using the CPU, because {error}")


def _callers_use(uses: list[_Entry]) -> _Entry | None:
    """The caller's latest use, or else one of its thread that no other running task owns."""
    caller = this_caller()
    in_thread = [use for use in list(uses) if use.caller.thread is caller.thread]
    own = [use for use in in_thread if use.caller.task is caller.task]
    unowned = [use for use in in_thread if not use.caller.is_running_task]
    return next(reversed(own or unowned), None)


# claim_best_gpu, claim_gpus and claim_rank_gpu.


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
    identify = functools.partial(find_claimant, is_alone=False)
    return _claim(None, request, identify, _first, optional, allow_late)


def claim_gpus(
    count: int = 1,
    /,
    *,
    optional: bool = False,
    allow_late: bool = False,
    **request: Unpack[RequestOptions],
) -> Claim[Sequence[ClaimedGpu]]:
    """Claim several GPUs, all or none."""
    identify = functools.partial(find_claimant, is_alone=True)
    return _claim(count, request, identify, tuple, optional, allow_late)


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
    layout = functools.partial(
        features.rank_map.parse_layout, gpus_per_rank, ranks_per_gpu, map, mask
    )
    present = _first if gpus_per_rank == 1 else tuple
    if comm is None:
        as_rank = functools.partial(
            features.launchers.identify, layout=layout(), local_size=local_size
        )
        return _claim(None, request, as_rank, present, optional, allow_late)

    # Checked inside the collective call, so that one rank's mistake reaches them all.
    take = functools.partial(features.collective.hold_collectively, comm, layout, request, optional)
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
        # Outside a notebook this raises, which is better done before the request has queued.
        features.python_pausing.find_shell()

    def claimant() -> Claimant:
        found = identify(PythonCode, proc.this_process(), os.environ)
        # A process may join its parent's claim, but its threads and tasks compete for its GPUs.
        caller = this_caller()
        is_whole = caller.is_on_main_thread and not shares_thread(caller)
        return found._replace(
            may_join=found.may_join and is_whole, may_repeat=is_whole, allow_late=bool(allow_late)
        )

    def take_async() -> Awaitable[PinnedClaim]:
        return features.async_hold.hold_async(request, claimant(), load_settings())

    return Claim(lambda: hold(request, claimant(), load_settings()), take_async, present, optional)


# Listing and ranking GPUs, without claiming any.


def list_gpus(*, backend: str | None = None) -> list[Gpu]:
    """Every GPU and MIG slice, whatever the mask. Empty on a machine with no driver."""
    return list(find_backend(backend, described_machine()).read().gpus)


def rank_gpus(**request: Unpack[RequestOptions]) -> list[Gpu]:
    """The GPUs that this request could claim now, best first. Claims nothing."""
    settings = load_settings()
    parsed = parse_request(None, request, settings)
    claimant = from_this_thread(Claimant(PythonCode, proc.this_process(), os.environ))
    claimant = claimant._replace(
        runtime_gpus=lambda machine: gpus_in_sight(machine, through_cuda=False)
    )
    planned = preview(parsed, claimant, settings)
    refuse_unknown_exclusions(planned.match)
    topology = planned.match.machine.topology
    return best_first(planned.verdict.candidates, planned.waiter.prefers, topology)
