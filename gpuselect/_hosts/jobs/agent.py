"""On a host: starting the jobs of another machine's dispatcher, and reporting on them.

It keeps nothing but its places in the queue. Each job has a journal and a supervisor of its own.
"""

import asyncio
import contextlib
import os
import select
import shutil
import threading
from collections.abc import Callable, Mapping
from typing import Any

from distributed.comm.addressing import unparse_host_port
from distributed.comm.core import Comm, listen

from gpuselect._claims.planning import visit
from gpuselect._config import load_usable_settings
from gpuselect._devices.backend import find_backend
from gpuselect._errors import GpuSelectError
from gpuselect._hosts.jobs import exchange
from gpuselect._hosts.jobs.exchange import Assignment, Follow, Instructions, News, Progress
from gpuselect._hosts.jobs.requester import Requester
from gpuselect._hosts.tls import Credentials
from gpuselect._sweeps import failures
from gpuselect._sweeps.archive import archive_old
from gpuselect._sweeps.cancelling import cancel
from gpuselect._sweeps.command_list import shell_for_lines
from gpuselect._sweeps.context import read_inheritance
from gpuselect._sweeps.dispatcher import prepare_to_start_jobs
from gpuselect._sweeps.folder import JobsFolder, create_private
from gpuselect._sweeps.location import FROM_OTHER_HOSTS, jobs_path
from gpuselect._sweeps.messages import report_if_bug
from gpuselect._sweeps.outcome import Outcome
from gpuselect._sweeps.selection import Chosen
from gpuselect._sweeps.start import Start
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisors import Supervisors
from gpuselect._sweeps.wake import error_log
from gpuselect._units import MIB

_SECONDS_BETWEEN_NEWS = 0.2
_LONGEST_OUTPUT = 4 * MIB


class _Agent:
    def __init__(self, folder: JobsFolder) -> None:
        self._folder = folder
        self._inheritance = read_inheritance()
        self._has_news = threading.Event()
        self._supervisors = Supervisors(lambda: None)
        self._requesters: dict[str, Requester] = {}
        # Each attempt is a submission of one job here, and both have the claim's ID.
        self._attempts: dict[str, Submission] = {}

    def follow(self, instructions: Instructions) -> News:
        for name, assignment in instructions.assignments.items():
            self._start(self._requesters[name], assignment)
        for name in self._requesters.keys() - instructions.wants.keys():
            self._requesters.pop(name).withdraw()
        for name, want in instructions.wants.items():
            if name not in self._requesters:
                self._requesters[name] = Requester(want, self._has_news.set)
            self._requesters[name].ask(want)
        for claim_id in instructions.collected:
            self._attempts.pop(claim_id, None)
            shutil.rmtree(os.path.join(self._folder.path, claim_id), ignore_errors=True)
        self._has_news.wait(0 if instructions.collected else _SECONDS_BETWEEN_NEWS)
        self._has_news.clear()
        self._listen_to_supervisors()
        progress = {key: self._progress(key, each) for key, each in instructions.follows.items()}
        return News({name: each.standing for name, each in self._requesters.items()}, progress)

    def close(self) -> None:
        while self._requesters:
            self._requesters.popitem()[1].withdraw()

    def _start(self, requester: Requester, assignment: Assignment) -> None:
        grant, request, settings = requester.take()
        order = requester.want.order
        order = order._replace(
            environment=dict(grant.environment),
            shell=shell_for_lines(),
            inheritance=self._inheritance | order.inheritance,
            job_variables=assignment.variables,
        )
        try:
            try:
                submission = self._folder.add_as(assignment.claim_id, order, assignment.command)
            except OSError:
                grant.files.release()
                raise
            job = submission.jobs[assignment.claim_id]
            start = Start(job, job.revision, grant, request, settings)
            if trouble := self._supervisors.start(submission, start):
                raise GpuSelectError(trouble)
        except (OSError, GpuSelectError) as error:
            requester.stand_back(GpuSelectError(failures.describe(error)))

    def _listen_to_supervisors(self) -> None:
        poller = select.poll()
        for pipe in self._supervisors.pipes():
            poller.register(pipe, select.POLLIN)
        self._supervisors.listen(dict(poller.poll(0)))

    def _progress(self, claim_id: str, follow: Follow) -> Progress:
        submission = self._attempts.get(claim_id) or self._folder.open_or_forbid(claim_id)
        if submission is None:
            return Progress()
        self._attempts[claim_id], job = submission, submission.jobs[claim_id]
        self._supervisors.look_after(submission)
        if job.state == "queued" and job.attempt is None:
            # An earlier agent may still be about to start it. The journal lets only one of us win.
            submission.record("withdraw", jobs=[claim_id])
        if follow.is_cancelled and job.state == "running" and not job.is_being_cancelled:
            submission.record("cancel", jobs=[claim_id])
            arguments = (Chosen(submission, job), follow.reason)
            threading.Thread(target=_cancel, args=arguments, daemon=True).start()
        with submission.lock:
            attempt, has_ended = job.attempt, job.state != "running"
        # The state is read before the log, so that an ended job's last output is never missed.
        output = _read_output(submission.log(job), follow.offset)
        if is_cut := len(output) == _LONGEST_OUTPUT:
            self._has_news.set()
        if attempt is None:
            refusal = Outcome("failed", job.exit_status, job.reason)
            return Progress(output, outcome=refusal if job.state == "failed" else None)
        process = attempt.process if attempt.has_begun else None
        outcome = Outcome(*attempt.outcome) if attempt.outcome and process else None
        ran = attempt.ended and attempt.ended - attempt.started
        return Progress(output, process, attempt.peak, has_ended and not is_cut, outcome, ran)


def _read_output(log: str, offset: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
        file.seek(offset)
        return file.read(_LONGEST_OUTPUT)
    return b""


def _cancel(chosen: Chosen, reason: str | None) -> None:
    settings = load_usable_settings()
    backend = find_backend(chosen.submission.order.request["backend"], settings.machine)
    with contextlib.suppress(GpuSelectError), visit(backend, settings) as (folder, _):
        cancel([chosen], [], folder, backend, settings, reason)


def serve(question: Mapping[str, Any], answer: Callable[[dict[str, Any]], None]) -> None:
    folder = JobsFolder(os.path.join(jobs_path(os.environ), FROM_OTHER_HOSTS))
    with folder.explain_failures():
        folder.create()
        archive_old(folder)
        # The supervisors inherit stderr, and must not keep the ssh session open.
        os.dup2(create_private(error_log(folder), os.O_WRONLY | os.O_APPEND), 2)
    with contextlib.closing(_Agent(folder)) as agent:
        asyncio.run(_serve(agent, Credentials(*question["credentials"]), answer))


async def _serve(
    agent: _Agent, credentials: Credentials, answer: Callable[[dict[str, Any]], None]
) -> None:
    connections: asyncio.Queue[Comm] = asyncio.Queue()
    # The third word is the address at which ssh has reached this host.
    host = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], os.uname().nodename][0]
    listener = await listen(
        f"tls://{unparse_host_port(host, 0)}",
        connections.put,
        **credentials.security().get_listen_args("worker"),
    )
    prepare_to_start_jobs()
    answer({"address": listener.contact_address})
    try:
        connection = await asyncio.wait_for(connections.get(), exchange.SILENCE)
        listener.stop()
        while True:
            await exchange.send(connection, agent.follow(await exchange.receive(connection)))
    except Exception as error:
        report_if_bug(error)
