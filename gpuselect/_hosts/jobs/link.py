"""The dispatcher's connection to one host: it asks for GPUs, and records what the host reports."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from distributed.comm.core import connect

from gpuselect._hosts.jobs import exchange, records
from gpuselect._hosts.jobs.exchange import Follow, Instructions, News, Standing, Want
from gpuselect._hosts.ssh import HostError, Session, stay_connected
from gpuselect._hosts.tls import Credentials
from gpuselect._sweeps.job import Attempt, Job
from gpuselect._sweeps.messages import report_if_bug
from gpuselect._sweeps.submission import Submission

_SECONDS_TO_CONNECT = 5.0
# A host's running jobs are lost once it has not answered for this long.
_SECONDS_BEFORE_LOST = 20.0


class Link:
    """Its thread works by itself. `wants` gives what the submissions ask of this host now."""

    def __init__(
        self,
        host: str,
        credentials: Credentials,
        submissions: Callable[[], Sequence[Submission]],
        wants: Callable[[], Mapping[str, Want]],
        nudge: Callable[[], None],
    ) -> None:
        self.host = host
        # By the submission's name.
        self.standings: Mapping[str, Standing] = {}
        # Why the host cannot be reached.
        self.trouble: str | None = None
        self._credentials = credentials
        self._submissions = submissions
        self._wants = wants
        self._nudge = nudge
        self._collected: list[str] = []
        self._heard_at, self._failures = time.monotonic(), 0
        self._stop = threading.Event()
        # Held while the host's news is recorded.
        self._lock = threading.Lock()
        question = {"task": "jobs", "credentials": credentials}
        arguments = (host, question, self._serve, self._on_trouble, self._stop)
        self.thread = threading.Thread(target=stay_connected, args=arguments, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self._stop.set()

    def give_up_if_silent(self) -> None:
        with self._lock:
            # The first failure may only mean that this machine has been stopped for a while.
            if self._failures > 1 and time.monotonic() > self._heard_at + _SECONDS_BEFORE_LOST:
                for submission, job, attempt in self._attempts():
                    records.lose(submission, job, attempt)

    def _on_trouble(self, text: str) -> None:
        self.standings, self.trouble = {}, text
        self._failures += 1
        self._nudge()

    def _serve(self, _session: Session, answer: dict[str, Any]) -> None:
        try:
            asyncio.run(self._exchange(answer["address"]))
        except (OSError, HostError):
            raise
        except Exception as error:
            report_if_bug(error)
            raise EOFError from error

    async def _exchange(self, address: str) -> None:
        arguments = self._credentials.security().get_connection_args("client")
        try:
            connection = await connect(address, _SECONDS_TO_CONNECT, **arguments)
        except OSError:
            raise HostError(
                f"ssh works, but {address} cannot be reached; let this machine through its firewall"
            ) from None
        self.standings, self.trouble = {}, None
        try:
            while not self._stop.is_set() or self._collected:
                await exchange.send(connection, self._instructions())
                self._record(await exchange.receive(connection))
        finally:
            connection.abort()

    def _attempts(self) -> Iterator[tuple[Submission, Job, Attempt]]:
        """Those that run on this host, or may still do so."""
        for submission in self._submissions():
            with submission.lock:
                jobs = [*submission.running.values(), *submission.in_doubt.values()]
                attempts = [(job, job.attempt) for job in jobs if job.attempt]
            yield from ((submission, job, each) for job, each in attempts if each.host == self.host)

    def _instructions(self) -> Instructions:
        assignments = {
            each.name: assignment
            for each in self._submissions()
            if (standing := self.standings.get(each.name))
            and (assignment := records.assign(each, self.host, standing))
        }
        follows = {
            attempt.claim_id: Follow(
                _size(submission.log(job)) - attempt.log_offset,
                job.is_being_cancelled or job.state == "cancelled",
                (job.reason or "").partition(": ")[2] or None,
            )
            for submission, job, attempt in self._attempts()
        }
        collected, self._collected = self._collected, []
        return Instructions(assignments, self._wants(), follows, collected)

    def _record(self, news: News) -> None:
        with self._lock:
            self._heard_at, self._failures = time.monotonic(), 0
            has_changed, self.standings = news.standings != self.standings, news.standings
            for submission, job, attempt in self._attempts():
                progress = news.progress.get(attempt.claim_id)
                if progress and records.note_progress(submission, job, attempt, progress):
                    has_changed = True
                    # What the host never started stays forbidden there.
                    self._collected += [attempt.claim_id] * bool(progress.outcome)
        if has_changed:
            self._nudge()


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
