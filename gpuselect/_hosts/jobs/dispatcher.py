"""The dispatcher of submissions with --hosts. It starts nothing on this machine."""

import functools
import sys
import time

from gpuselect._errors import GpuBusyError, NoSuchGpuError
from gpuselect._hosts.environment import travelling
from gpuselect._hosts.jobs.exchange import Standing, Want
from gpuselect._hosts.jobs.link import Link
from gpuselect._hosts.tls import Credentials
from gpuselect._records import Sweep
from gpuselect._sweeps import failures
from gpuselect._sweeps.dispatcher import Dispatcher, serve
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.mps import uses_mps
from gpuselect._sweeps.starter import FIRST_IN_QUEUE, NextJob, next_job, program_name
from gpuselect._sweeps.submission import Submission
from gpuselect._units import format_duration, parse_duration

_SECONDS_TO_CLOSE = 1.0


class HostsDispatcher(Dispatcher):
    def __init__(self, folder: JobsFolder, context: str) -> None:
        super().__init__(folder, context)
        self._credentials = Credentials.new()
        self._links: dict[str, Link] = {}

    def run(self) -> None:
        super().run()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for link in self._links.values():
            link.stop()
        for link in self._links.values():
            link.thread.join(max(0.0, deadline - time.monotonic()))

    def look_after_running_jobs(self) -> bool:
        for link in self._links.values():
            link.give_up_if_silent()
        return True

    def must_give_way(self) -> bool:
        return False

    def start_jobs(self) -> None:
        hosts = {host for each in self.submissions() for host in each.order.hosts}
        for host in hosts - self._links.keys():
            wants = functools.partial(self._wants, host)
            self._links[host] = Link(host, self._credentials, self.submissions, wants, self.nudge)
        for submission in self.submissions():
            while (wanted := next_job(submission)) and (error := self._refusal(submission, wanted)):
                failures.refuse(submission, submission.jobs[wanted.id], wanted.revision, error)
            self._note_trouble(submission, wanted)

    def _wants(self, host: str) -> dict[str, Want]:
        """Each link's thread calls this."""
        own = (each for each in self.submissions() if host in each.order.hosts)
        jobs = {each: job for each in own if (job := next_job(each))}
        first = sorted(jobs, key=lambda each: (-jobs[each].priority, jobs[each].ticket))
        return {each.name: _want(each, jobs[each]) for each in first[:FIRST_IN_QUEUE]}

    def _standings(self, submission: Submission, wanted: NextJob) -> dict[str, Standing]:
        """By host. One that cannot be reached, or has not yet looked at this request, has none."""
        hosts = submission.order.hosts
        found = {host: self._links[host].standings.get(submission.name) for host in hosts}
        return {host: each for host, each in found.items() if each and each.words == wanted.words}

    def _refusal(self, submission: Submission, wanted: NextJob) -> Exception | None:
        hosts, standings = submission.order.hosts, self._standings(submission, wanted)
        if sum(each.refusal is not None for each in standings.values()) == len(hosts):
            return NoSuchGpuError(f"{hosts[0]}: {standings[hosts[0]].trouble}")
        if (timeout := wanted.words.get("timeout")) is None:
            return None
        seconds = parse_duration(timeout)
        busy = {host for host, each in standings.items() if each.is_waiting or each.trouble}
        is_late = time.time() >= submission.jobs[wanted.id].ready_at + seconds
        if is_late and all(host in busy or self._links[host].trouble for host in hosts):
            return GpuBusyError(
                f"no host had room within {format_duration(seconds)}; give a longer --timeout"
            )
        return None

    def _note_trouble(self, submission: Submission, wanted: NextJob | None) -> None:
        """`jobs` and `wait` show it."""
        standings = self._standings(submission, wanted) if wanted else {}
        troubles = {
            host: trouble
            for host in submission.order.hosts
            if (
                trouble := standings[host].trouble
                if host in standings
                else self._links[host].trouble
            )
        }
        if troubles != submission.host_troubles:
            submission.record("host troubles", troubles=troubles)


def _want(submission: Submission, wanted: NextJob) -> Want:
    order = submission.order
    order = order._replace(
        request=wanted.words,
        environment=travelling(order.environment),
        inheritance={key: order.inheritance[key] for key in ("umask", "nice")},
        retries=0,
        mps=uses_mps(order, submission.jobs[wanted.id]),
        after={},
        after_any={},
        hosts=(),
    )
    sweep = Sweep(submission.id, wanted.queued) if len(submission.jobs) > 1 else None
    program = program_name(submission.jobs[wanted.id], order)
    return Want(order, sweep, program, wanted.set_aside, wanted.last_choice)


def main(arguments: list[str]) -> None:
    serve(JobsFolder(arguments[0]), arguments[1], HostsDispatcher)


if __name__ == "__main__":
    main(sys.argv[1:])
