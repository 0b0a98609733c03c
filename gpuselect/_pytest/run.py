"""The pytest process that the user has started. It claims the GPUs, and deals them to workers."""

import contextlib
import itertools
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Literal

import pytest

from gpuselect._base.config import load_settings
from gpuselect._base.errors import GpuSelectError, NoSuchGpuError
from gpuselect._base.proc import open_pidfd, this_process
from gpuselect._base.records import Pool
from gpuselect._base.units import GIB, Percent, Size, format_size
from gpuselect._claims.claimant import Claimant
from gpuselect._cli import flags
from gpuselect._devices.gpu import Gpu, capacity, name_gpus, takes_one_process
from gpuselect._pinning import pinned_claims
from gpuselect._pinning.process import let_go
from gpuselect._pytest import worker
from gpuselect._pytest.worker import Batch, BatchWorker, DeferredTest, Orders, PytestWorker
from gpuselect._scheduling.availability import least_room
from gpuselect._scheduling.load import BARE_CONTEXT
from gpuselect._scheduling.request import parse_selectors, selected
from gpuselect._workers.pool_workers import PoolClaim

ORDERS_VARIABLE = "GPUSELECT_PYTEST_ORDERS"
# With these options pytest runs no test.
_LISTINGS = ("help", "version", "markers", "showfixtures", "collectonly", "cacheshow")
# Without --memory, `-n auto` leaves each worker at least this much.
_USUAL_BUDGET = 4 * GIB
_PEAKS_SHOWN = 5


def start(config: pytest.Config, request: str) -> None:
    config.pluginmanager.register(worker)
    try:
        # A test may start a pytest of its own, which must not take these orders.
        if path := os.environ.pop(ORDERS_VARIABLE, None):
            orders = pickle.loads(Path(path).read_bytes())
            kind = BatchWorker if isinstance(orders, Batch) else PytestWorker
            config.pluginmanager.register(kind(config, orders))
        elif not any(getattr(config.known_args_namespace, each, None) for each in _LISTINGS):
            config.pluginmanager.register(Run(config, shlex.split(request)))
    except (GpuSelectError, ValueError) as error:
        raise pytest.UsageError(f"gpuselect: {error}") from None
    except KeyboardInterrupt:
        sys.exit(pytest.ExitCode.INTERRUPTED)


class Run:
    def __init__(self, config: pytest.Config, arguments: Sequence[str]) -> None:
        parser = flags.Parser(prog="gpuselect run")
        flags.add_request_flags(parser, offers_mps=True)
        flags.add_machine_flags(parser)
        options = parser.parse_args(arguments)
        self._settings = load_settings(options.machine)
        self._request = request = flags.read_request(options, self._settings)
        self._config = config
        self._environment = dict(os.environ)
        self._claimant = Claimant(Pool, this_process(), self._environment)
        self._exits = ThreadPoolExecutor(sys.maxsize)
        self._peaks: list[tuple[int, str, int | None]] = []
        # It takes whole GPUs, since a test may need more than the usual budget.
        whole = request._replace(memory=None, min_free=request.min_free or request.memory)
        self._pool = PoolClaim(whole, self._settings, self._claimant)
        self._claims = contextlib.ExitStack()
        self._claims.callback(self._pool.release)
        config.add_cleanup(self._claims.close)
        folder = tempfile.TemporaryDirectory(prefix="gpuselect-pytest-")
        config.add_cleanup(folder.cleanup)
        self._deferred = Path(folder.name, "deferred")
        self._deferred.touch()
        self._gpus = self._pool.grant.gpus
        # Under xdist this process runs no test, but it imports the conftests too.
        self._worker = PytestWorker(
            config, self._orders(self._pool, self._gpus[:1], request.memory)
        )
        config.pluginmanager.register(self._worker)

    def _orders(self, pool: PoolClaim, gpus: Sequence[Gpu], budget: Size | None) -> Orders:
        assignment = pool.assign(gpus)
        return Orders(assignment, {**assignment.to_server}, budget, False, str(self._deferred))

    def _room(self, gpu: Gpu) -> int:
        return self._pool.grant.record.budget(gpu.uuid) or gpu.memory_free or 0

    def _seats(self, budget: Size) -> list[Gpu]:
        """A GPU for each worker that fits. Every GPU gets a worker before any gets a second."""
        mps = self._pool.grant.machine.backend.mps
        clients = (self._request.mps and mps.most_clients(os.environ)) or sys.maxsize
        seats: list[tuple[int, Gpu]] = []
        for gpu in self._gpus:
            fit = self._room(gpu) // max(least_room(budget, None, capacity(gpu) or 0), BARE_CONTEXT)
            # This process may be a client of the MPS server too.
            count = 1 if takes_one_process(gpu) else max(1, min(fit, clients - 1))
            seats += enumerate([gpu] * count)
        return [gpu for _, gpu in sorted(seats, key=lambda seat: seat[0])]

    def pytest_report_header(self) -> str:
        return f"gpuselect: GPU {name_gpus(self._gpus)}, claim {self._pool.grant.record.id}"

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        # More workers than this would not even have room for their CUDA contexts.
        most = len(self._seats(BARE_CONTEXT))
        config.option.maxprocesses = min(most, getattr(config.option, "maxprocesses", 0) or most)
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_xdist_auto_num_workers(self) -> Generator[None, int, int]:
        processors = yield
        fitting = len(self._seats(self._request.memory or _USUAL_BUDGET))
        return min(fitting, max(processors, len(self._gpus)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        if not all(spec.popen for spec in specs):
            raise pytest.UsageError("gpuselect: workers on other machines have no claim; use -n")
        # Earlier workers go on after they have been told to stop, and would wait for themselves.
        if sys.modules["xdist._version"].version_tuple[:2] < (3, 6):
            raise pytest.UsageError("gpuselect: pytest-xdist is too old; upgrade it to 3.6")
        seats = [*itertools.islice(itertools.cycle(self._seats(BARE_CONTEXT)), len(specs))]
        for spec, gpu in zip(specs, seats, strict=True):
            count, budget = seats.count(gpu), self._request.memory
            if count > 1 and budget is None:
                budget = Percent(100 * min(1, self._room(gpu) / (capacity(gpu) or 1)) / count)
            orders = self._orders(self._pool, [gpu], budget)
            environment = self._worker.member.previous_variables | orders.environment
            orders = orders._replace(environment=environment, shares_gpu=count > 1)
            # A worker's replacement is started from the same spec.
            spec.env[ORDERS_VARIABLE] = path = str(self._deferred.with_name(spec.id))
            Path(path).write_bytes(pickle.dumps(orders))

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        xdist: Any = self._config.pluginmanager.getplugin("dsession")
        if error:
            return
        self._exits.submit(_end_worker, node)
        may_replace = not xdist.shouldstop and self._config.option.dist != "each"
        if may_replace and node.workeroutput.get("gpuselect_retired"):
            # xdist replaces only workers that crash, and fails the test that they had next.
            node.workeroutput["shouldfail"] = False
            if next_test := xdist.sched.remove_node(node):
                # The schedulers that lack this call have queued the test again already.
                with contextlib.suppress(NotImplementedError):
                    xdist.sched.mark_test_pending(next_test)
                xdist.shuttingdown = False
                xdist._clone_node(node)

    # The deferred tests run inside other plugins' wrappers, such as the one that reports coverage.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        self._exits.shutdown()
        # A fixture may have made a claim of its own for the whole session.
        for held in pinned_claims.active[pinned_claims.active.index(self._worker.member) + 1 :]:
            let_go(held)
        batches: dict[str, list[DeferredTest]] = {}
        for test in _read_all(self._deferred):
            batches.setdefault(repr(sorted(test.needs.items())), []).append(test)
        inside = self._claimant._replace(inside=self._pool.grant.record.id)
        outside = [each for each in batches.values() if self._run(session, each, inside)]
        if outside:
            # Two runs that each kept a GPU while they waited for two would wait for ever.
            let_go(self._worker.member)
            self._claims.close()
        for tests in outside:
            if error := self._run(session, tests, self._claimant):
                outcome: Any = "skipped" if isinstance(error, NoSuchGpuError) else "failed"
                _report_unrun(self._config, tests, outcome, f"gpuselect: {error}")
        return result

    def _run(
        self, session: pytest.Session, tests: list[DeferredTest], claimant: Claimant
    ) -> GpuSelectError | None:
        """Returns the error that has kept these tests from getting their GPUs."""
        if session.shouldfail:
            return None
        request = self._request._replace(**{"gpu_count": 1, "mps": False, **tests[0].needs})
        # A marker cannot bring back the GPUs that the run was told to keep off.
        gpus, only = self._pool.grant.machine.gpus, self._request.only
        barred = [gpu for gpu in gpus if only and gpu not in selected(only, gpus)]
        exclude = (*self._request.exclude, *request.exclude, *parse_selectors(barred))
        try:
            pool = PoolClaim(request._replace(exclude=exclude), self._settings, claimant)
        except GpuSelectError as error:
            return error
        try:
            orders = self._orders(pool, pool.grant.gpus, request.memory)
            _run_batch(session, orders, tests, self._environment)
        finally:
            pool.release()
        return None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if memory := getattr(report, "gpuselect_memory", None):
            self._peaks.append((memory[0], report.nodeid, memory[1]))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._peaks:
            terminalreporter.section("highest peaks of GPU memory")
        for peak, nodeid, budget in sorted(self._peaks, key=lambda each: -each[0])[:_PEAKS_SHOWN]:
            limit = format_size(budget) if budget else "a whole GPU"
            terminalreporter.write_line(f"{format_size(peak):>9} of {limit:<11} {nodeid}")


def _end_worker(node: Any) -> None:
    """xdist would do this only when the run ends, and until then the worker keeps its memory."""
    process: subprocess.Popen[bytes] = node.gateway._io.popen
    node.ensure_teardown()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(node.nodemanager.EXIT_TIMEOUT)
    process.kill()


# The tests that no worker could run. At the end, a new pytest runs those that need the same.


def _read_all(path: Path) -> Iterator[DeferredTest]:
    with path.open("rb") as file:
        while file.peek():
            yield pickle.load(file)


def _run_batch(
    session: pytest.Session,
    orders: Orders,
    tests: Sequence[DeferredTest],
    environment: Mapping[str, str],
) -> None:
    """After a test that ends its process, a new process takes the rest."""
    config, left = session.config, {test.nodeid: test for test in tests}
    orders_path, log = (Path(orders.deferred_path).with_name(name) for name in ("batch", "log"))
    program = f"import sys; sys.path[:] = {sys.path!r}; import pytest; sys.exit(pytest.main())"
    while left and not session.shouldfail:
        ours, theirs = Pipe(duplex=False)
        orders_path.write_bytes(pickle.dumps(Batch(orders, [*left.values()], theirs.fileno())))
        count = len(left)
        with ours, theirs, log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-c", program, *map(str, config.invocation_params.args)],
                cwd=config.invocation_params.dir,
                env={**environment, ORDERS_VARIABLE: str(orders_path)},
                stdin=subprocess.DEVNULL,
                stdout=None if config.option.capture == "no" else output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
            with child, open(open_pidfd(child.pid)) as end, ours:
                running = _relay_reports(session, ours, end.fileno(), left)
        lost = [running] if running else []
        if not running and len(left) == count:
            lost, left = [*left.values()], {}
        last_words = log.read_text(errors="replace")[-4000:]
        reason = f"its pytest process ended with status {child.returncode}:\n{last_words}"
        _report_unrun(config, lost, "failed", reason)


def _relay_reports(
    session: pytest.Session, pipe: Connection, end: int, left: dict[str, DeferredTest]
) -> DeferredTest | None:
    """Takes each test that starts out of `left`. Returns the one that its process did not finish.

    `end` becomes readable when that process has ended.
    """
    config, by_id, running = session.config, dict(left), None
    while pipe in wait([pipe, end]) and (running or not session.shouldfail):
        if isinstance(data := pipe.recv(), str):
            running = by_id[data]
            left.pop(data, None)
            config.hook.pytest_runtest_logstart(nodeid=data, location=running.location)
            continue
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        config.hook.pytest_runtest_logreport(report=report)
        if report.when == "teardown":
            running = None
            config.hook.pytest_runtest_logfinish(nodeid=report.nodeid, location=report.location)
    return running


def _report_unrun(
    config: pytest.Config,
    tests: Sequence[DeferredTest],
    outcome: Literal["failed", "skipped"],
    reason: str,
) -> None:
    for _, nodeid, location, _ in tests:
        path = str(config.rootpath / location[0])
        text = (path, (location[1] or 0) + 1, reason) if outcome == "skipped" else reason
        config.hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
        for report in (
            pytest.TestReport(nodeid, location, {}, outcome, text, "call"),
            pytest.TestReport(nodeid, location, {}, "passed", None, "teardown"),
        ):
            config.hook.pytest_runtest_logreport(report=report)
        config.hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
