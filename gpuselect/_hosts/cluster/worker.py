"""A Dask worker that leaves between tasks, when its turn is over or no work is left."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from distributed.core import Status

from gpuselect._hosts.cluster.connections import Credentials
from gpuselect._hosts.cluster.scheduler import GPU_RESOURCE, PlainWorker

# A program that submits its tasks one by one needs a moment for the next.
_SECONDS_IDLE = 2.0
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_JOIN = 20.0


class _TurnTaker(PlainWorker):
    def __init__(self, brief: Mapping[str, Any], is_turn_over: Callable[[], bool]) -> None:
        super().__init__(
            brief["scheduler"],
            host=brief["address"],
            name=f"{brief['host']}-{os.getpid()}",
            security=Credentials(*brief["credentials"]).security(),
            resources={GPU_RESOURCE: brief["gpus"]},
            death_timeout=_SECONDS_TO_JOIN,
        )
        self._is_turn_over = is_turn_over
        self._busy_at = time.monotonic()
        self._has_worked = False
        # Its results, when some of them were last found not to be movable.
        self._stays_for: set[Any] | None = None

    async def execute(self, *arguments: Any, **keywords: Any) -> Any:
        """Dask starts the next task only after this has returned."""
        event = await super().execute(*arguments, **keywords)
        self._busy_at, self._has_worked = time.monotonic(), True
        # A task that waits for other tasks, or an actor, could not finish on a paused worker.
        is_alone = len(self.state.all_running_tasks) <= 1 and not self.state.actors
        if is_alone and self.status == Status.running and self._is_turn_over():
            self.status = Status.paused
        return event

    async def close(self, *_arguments: Any, **keywords: Any) -> Any:
        """A task whose scheduler is gone may run elsewhere now, so it is not waited for."""
        keywords["executor_wait"] = False
        return await super().close(**keywords)

    async def serve(self) -> None:
        while self.status in (Status.running, Status.paused):
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            if self.state.all_running_tasks or self.state.actors or self._awaits_inputs():
                self._busy_at = time.monotonic()
                continue
            must_leave = self.status == Status.paused or (self._has_worked and self._is_turn_over())
            is_idle = time.monotonic() > self._busy_at + _SECONDS_IDLE
            if must_leave or (is_idle and set(self.data) != self._stays_for):
                self.status = Status.paused
                if await self._hand_over(must_leave):
                    return
                self.status, self._stays_for = Status.running, set(self.data)

    async def _hand_over(self, must_leave: bool) -> Any:
        ended = [key for key, task in self.state.tasks.items() if task.state in ("memory", "error")]
        return await self.scheduler.hand_over(
            address=self.address, ended=ended, must_leave=must_leave
        )

    def _awaits_inputs(self) -> bool:
        return self.status == Status.running and bool(self.state.waiting or self.state.ready)


def work(
    brief: Mapping[str, Any], is_turn_over: Callable[[], bool], on_joining: Callable[[], object]
) -> bool:
    """Returns whether it has left with no task running."""

    async def run() -> bool:
        worker = await _TurnTaker(brief, is_turn_over)
        on_joining()
        await worker.serve()
        return not worker.active_threads

    logging.getLogger("distributed").setLevel(logging.WARNING)
    # `asyncio.run` would wait for all that Dask has started.
    return asyncio.new_event_loop().run_until_complete(run())
