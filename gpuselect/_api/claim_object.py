"""The Claim that claim_best_gpu returns: a context manager and a decorator."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, cast

from gpuselect._api.sure_exit import SureExit, when_block_is_left
from gpuselect._claims.matching import NoGpuVisibleError
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._errors import UsageError
from gpuselect._interrupts import raise_held_off_interrupt, uninterrupted
from gpuselect._messages import say_once
from gpuselect._pinning.pinned_claims import PinnedClaim, enclosing, this_caller
from gpuselect._pinning.process import let_go

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# What `optional=True` gives where there is no GPU. It has no index or UUID.
_CPU = ClaimedGpu(index=cast(int, None), uuid=cast(str, None), name="cpu", ordinal=None)


class _Use:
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
        self._uses: list[_Use] = []
        # Blocks that were entered without a `with` statement, as by ExitStack, and not yet left.
        self._entered_by_hand: list[_Use] = []

    def acquire(self) -> _Result:
        """Claim until `release`. Calling it again, as a notebook's cell may, changes nothing."""
        use = _callers_use(self._uses) or self._enclosing_use()
        return self._present(use.gpus) if use else self._begin(_Use())

    def release(self) -> None:
        """End the claim, from any thread. Does nothing if it is not held."""
        with uninterrupted():
            if use := _callers_use(self._uses) or next(reversed(list(self._uses)), None):
                self._end(use)

    def __enter__(self) -> _Result:
        use = _Use()
        use.exit_guard = when_block_is_left(self, functools.partial(self._end, use), use=use)
        result = self._begin(use)
        if use.exit_guard is None:
            self._entered_by_hand.append(use)
        return result

    @SureExit
    def __exit__(self, *_: object, use: _Use | None = None) -> None:
        with uninterrupted():
            use = use or self._leave_by_hand()
            if use is None or use not in self._uses:
                # The block has released already, and may have acquired again.
                use = _callers_use(self._uses)
            if use:
                self._end(use)

    async def __aenter__(self) -> _Result:
        use = _Use()
        # The guard is not kept, as it would end the claim before `__aexit__` had been awaited.
        is_by_hand = when_block_is_left(self, lambda: None, use=use) is None
        result = await self._begin_async(use)
        if is_by_hand:
            self._entered_by_hand.append(use)
        return result

    @SureExit
    async def __aexit__(self, *error: object, use: _Use | None = None) -> None:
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

    def _begin(self, use: _Use) -> _Result:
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

    async def _begin_async(self, use: _Use) -> _Result:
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

    def _end(self, use: _Use) -> None:
        with uninterrupted():
            use.exit_guard = None
            with contextlib.suppress(ValueError):
                self._uses.remove(use)
            if use.held:
                let_go(use.held)

    def _leave_by_hand(self) -> _Use | None:
        """The block that is being left. If there is only one, any thread or task may leave it."""
        blocks = list(self._entered_by_hand)
        use = blocks[0] if len(blocks) == 1 else _callers_use(blocks)
        if use:
            self._entered_by_hand.remove(use)
        return use

    def _enclosing_use(self) -> _Use | None:
        """The use that the calling task's creator had made before it created the task."""
        around = (held for held in enclosing() if held.caller.thread is threading.current_thread())
        return next((use for held in around for use in list(self._uses) if use.held is held), None)

    def _fall_back_to_cpu(self, error: NoGpuVisibleError) -> None:
        if not self._optional:
            raise error
        say_once(f"using the CPU, because {error}")


def _callers_use(uses: list[_Use]) -> _Use | None:
    """The caller's latest use, or else one of its thread that no other running task owns."""
    caller = this_caller()
    in_thread = [use for use in list(uses) if use.caller.thread is caller.thread]
    own = [use for use in in_thread if use.caller.task is caller.task]
    unowned = [use for use in in_thread if not use.caller.is_running_task]
    return next(reversed(own or unowned), None)
