"""A process that runs tests. It keeps its GPUs for life, and makes an inner claim for each test."""

import contextlib
import gc
import io
import os
import pickle
import signal
import sys
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import pytest

from gpuselect._base.errors import GpuBusyError, NoSuchGpuError, UsageError
from gpuselect._base.interrupts import uninterrupted
from gpuselect._base.proc import libc, this_process
from gpuselect._base.records import PythonCode
from gpuselect._base.settings import Settings
from gpuselect._base.units import Size, format_size, size_in_bytes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.fence import Changes, changed, values_in
from gpuselect._claims.peak import BUDGET_SLACK
from gpuselect._devices.gpu import capacity, name_gpus
from gpuselect._pinning.allocators import return_idle_memory
from gpuselect._pinning.budgets import jax_variables
from gpuselect._pinning.pinned_claims import PinnedClaim, change_environment
from gpuselect._pinning.process import hold, let_go
from gpuselect._pinning.variables import as_claimed
from gpuselect._scheduling.request import Request, parse_request
from gpuselect._workers.pool_workers import Assignment

# The fields of a Request that a test's markers set.
NEEDS = pytest.StashKey[dict[str, Any]]()


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        try:
            item.stash[NEEDS] = _read_markers(item)
        except UsageError as error:
            text = f"@pytest.mark.gpuselect on {item.name}: {error}"
            report = pytest.CollectReport(item.nodeid, "failed", text, [])
            config.hook.pytest_collectreport(report=report)
    items[:] = [item for item in items if NEEDS in item.stash]


def _read_markers(item: pytest.Item) -> dict[str, Any]:
    words: dict[str, Any] = {}
    for marker in item.iter_markers("gpuselect"):
        if marker.args:
            raise UsageError("it takes keywords only", 'write gpuselect(memory="4G", gpus=2)')
        words = {**marker.kwargs, **words}
    if words.get("preemptible") or words.get("pause_idle") or callable(words.get("policy")):
        raise UsageError("a test can have no pause and no policy function", "leave that out")
    count, is_exclusive = words.pop("gpus", None), words.pop("exclusive", False)
    request = parse_request(count, words, Settings())
    needs = {key: getattr(request, key) for key in words if words[key] is not None}
    if is_exclusive:
        needs |= {"memory": None, "min_free": request.min_free or request.memory, "idle": True}
    return needs | ({"gpu_count": request.gpu_count} if count else {})


class Orders(NamedTuple):
    """What the run tells a worker."""

    assignment: Assignment
    environment: Changes
    # The budget of a test that states none.
    budget: Size | None
    shares_gpu: bool
    # The file to which it adds the tests that it cannot run.
    deferred_path: str


class DeferredTest(NamedTuple):
    name: str
    nodeid: str
    location: tuple[str, int | None, str]
    needs: dict[str, Any]


def name_of(item: pytest.Item) -> str:
    """Its node ID, without the group that some versions of xdist add to that."""
    return f"{item.parent and item.parent.nodeid}::{item.name}"


class PytestWorker:
    def __init__(self, config: pytest.Config, orders: Orders) -> None:
        self._orders = orders
        change_environment(orders.environment)
        self.member = member = orders.assignment.take()
        config.add_cleanup(lambda: let_go(member))
        self._machine = member.grant.machine
        self._masks = values_in(os.environ, self._machine.backend.mask_names)
        # JAX keeps its first limit for life, so that must not depend on which test comes first.
        gpus = [as_claimed(gpu, gpu.ordinal, self._in_bytes(orders.budget)) for gpu in member.gpus]
        self._jax_variables = jax_variables(gpus, os.environ)
        member.set_variables(self._jax_variables)
        self._test: PinnedClaim | None = None
        self._is_deferred = False
        # The memory that this process had on its GPU after its last test.
        self._kept = 0

    def pytest_sessionstart(self) -> None:
        # A conftest may have dealt out GPUs by hand.
        change_environment(self._masks)
        seen = self._machine.backend.runtime.gpus(self._machine)
        if seen is not None and tuple(gpu.uuid for gpu in seen) != self.member.grant.record.gpus:
            raise pytest.UsageError(
                f"gpuselect: CUDA has started without the mask for GPU "
                f"{name_gpus(self.member.gpus)}; leave the mask as it is in conftests and plugins"
            )

    # It runs around pytest-timeout, so that the wait for a turn does not count as the test's time.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        # Turns among the run's own tests are no news to anyone.
        with uninterrupted(), contextlib.redirect_stderr(io.StringIO()):
            is_skipped = item.get_closest_marker("skip") is not None
            self._test = test = None if is_skipped else self._claim(self._needs_of(item))
            self._is_deferred = not (test or is_skipped)
        try:
            result = yield
            if test and not self._stop_if_ruined(item):
                self._free_memory(test)
                if nextitem and self._orders.shares_gpu and self._keeps_too_much(nextitem):
                    self._stop(item, "has left memory on its GPU")
            return result
        finally:
            # The memory of a worker that is about to exit must not be given to another test.
            if test and not (item.session.shouldfail and self._orders.shares_gpu):
                let_go(test)

    @pytest.hookimpl(specname="pytest_runtest_protocol", tryfirst=True)
    def pytest_defer(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not self._is_deferred:
            return None
        test = DeferredTest(name_of(item), item.nodeid, item.location, item.stash.get(NEEDS, {}))
        with open(self._orders.deferred_path, "ab", buffering=0) as file:
            file.write(pickle.dumps(test))
        # The test before has kept the fixtures that it shares with this one.
        state = item.session._setupstate
        call = pytest.CallInfo.from_call(lambda: state.teardown_exact(nextitem), "teardown")
        if call.excinfo:
            item.ihook.pytest_runtest_logreport(
                report=pytest.TestReport.from_item_and_call(item, call)
            )
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            result = yield
        finally:
            if problem := self._stop_if_ruined(item) or self._excess():
                item.add_report_section("call", "gpuselect", problem)
        return pytest.fail(problem, pytrace=False) if problem else result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and (test := self._test) and test.meter.peak:
            report.gpuselect_memory = [test.meter.peak, test.gpus[0].memory_budget]
            if report.failed and (budget := test.gpus[0].memory_budget):
                text = f"The budget was {format_size(budget)}; @pytest.mark.gpuselect sets it."
                report.sections.append(("gpuselect", text))
        return report

    def _needs_of(self, item: pytest.Item) -> dict[str, Any]:
        return item.stash.get(NEEDS, {})

    def _claim(self, needs: dict[str, Any]) -> PinnedClaim | None:
        """Wait for the test's turn. None if it cannot run in this process."""
        pool_id, _, own, settings, _ = self._orders.assignment
        request = Request(ids=own.ids, enforce=own.enforce, backend=own.backend, label=own.label)
        request = request._replace(**{"memory": self._orders.budget, **needs})
        is_larger = self._in_bytes(request.memory) > self._in_bytes(self._orders.budget)
        if is_larger and "jax" in sys.modules:
            return None
        environment = changed(os.environ, self._masks)
        claimant = Claimant(PythonCode, this_process(), environment, inside=pool_id)
        claimant = claimant._replace(may_join=not (needs or self._orders.shares_gpu))
        # A test that ends between two readings can make the wait look endless, so it asks twice.
        for _ in range(2):
            with contextlib.suppress(NoSuchGpuError, GpuBusyError):
                test = hold(request, claimant, settings)
                test.is_logged = False
                test.set_variables({} if is_larger else self._jax_variables)
                return test
        return None

    def _in_bytes(self, budget: Size | None) -> int:
        gpu = self.member.gpus[0]
        whole = capacity(gpu) or 0
        return size_in_bytes(budget, whole) if budget else gpu.memory_budget or whole

    def _excess(self) -> str | None:
        """Allocators other than the frameworks' can only be watched."""
        # pytest-forked runs the test in a child, which has a copy of the meter but not its thread.
        if not (test := self._test) or test.pid != os.getpid():
            return None
        test.meter.sample()
        peak, budget = test.meter.peak or 0, test.gpus[0].memory_budget
        if test.enforced and budget and peak > max(budget, self._kept) + BUDGET_SLACK:
            return f"the test used {format_size(peak)} on its GPU, which is over its budget"
        return None

    def _free_memory(self, test: PinnedClaim) -> None:
        before = self._kept
        for is_thorough in (False, True):
            if is_thorough:
                # pytest keeps the last failure's frames, and with them its tensors.
                for name in ("last_exc", "last_value", "last_traceback"):
                    vars(sys).pop(name, None)
                gc.collect()
            for gpu in test.gpus:
                return_idle_memory(gpu)
            test.meter.sample()
            self._kept = test.meter.latest or 0
            if self._kept <= before + BUDGET_SLACK:
                return

    def _keeps_too_much(self, nextitem: pytest.Item) -> bool:
        budget = self._needs_of(nextitem).get("memory")
        allowed = max(self._in_bytes(each) for each in (self._orders.budget, budget) if each)
        return self._kept > allowed + BUDGET_SLACK

    def _stop_if_ruined(self, item: pytest.Item) -> str | None:
        faults = map(self._machine.backend.runtime.lasting_error, self.member.gpus)
        error = next(filter(None, faults), None)
        return error and self._stop(item, f"has ruined its CUDA context ({error})")

    def _stop(self, item: pytest.Item, what: str) -> str:
        """Under xdist, the run then starts a fresh worker in this one's place."""
        if not item.session.shouldfail:
            getattr(item.config, "workeroutput", {})["gpuselect_retired"] = True
            item.session.shouldfail = (
                f"{item.nodeid} {what}, so this process can run no more tests; with xdist's -n, "
                "a fresh worker takes the rest"
            )
        return f"the test {what}"


# A batch of the tests that no worker could run. At the end, a new pytest runs each batch.

# The run chooses the tests and counts their failures, and what it has written must not be erased.
_OPTIONS = dict.fromkeys(("lf", "stepwise", "cacheclear", "usepdb", "trace", "xmlpath", "basetemp"))
_OPTIONS |= {"numprocesses": 0, "maxfail": 0, "cov_append": True, "log_file_mode": "a"}
_PR_SET_PDEATHSIG = 1


class Batch(NamedTuple):
    orders: Orders
    tests: Sequence[DeferredTest]
    # The file descriptor through which the reports go to the run.
    pipe: int


class BatchWorker(PytestWorker):
    def __init__(self, config: pytest.Config, batch: Batch) -> None:
        super().__init__(config, batch.orders)
        # If the run is killed, nobody would read the reports, and its GPUs must become free.
        libc().prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
        vars(config.known_args_namespace).update(_OPTIONS)
        self._config = config
        self._names = {test.name: test.nodeid for test in batch.tests}
        self._pipe = Connection(batch.pipe)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OPTIONS, continue_on_collection_errors=True)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.items[:] = [item for item in session.items if name_of(item) in self._names]
        self._ids = {item.nodeid: self._names[name_of(item)] for item in session.items}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._pipe.send(self._ids[nodeid])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._pipe.send(data | {"nodeid": self._ids[report.nodeid]})

    def _needs_of(self, item: pytest.Item) -> dict[str, Any]:
        """The batch's own claim has met them."""
        return {}
