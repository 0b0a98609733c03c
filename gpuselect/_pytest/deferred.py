"""The tests that no worker could run. At the end, a new pytest runs those that need the same."""

import pickle
import signal
import subprocess
import sys
from collections.abc import Generator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest

from gpuselect._base.proc import libc, open_pidfd
from gpuselect._pytest.worker import DeferredTest, Orders, PytestWorker, name_of

ORDERS_VARIABLE = "GPUSELECT_PYTEST_ORDERS"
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


def run_batch(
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
        report_unrun(config, lost, "failed", reason)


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


def report_unrun(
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
