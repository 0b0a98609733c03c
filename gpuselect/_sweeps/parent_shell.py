"""Starting a job under a small shell, which records the job's exit status in the journal.

The shell needs nothing of gpuselect once the job runs, so the status is kept even if the
dispatcher has been killed. The job's process first waits for its script on a pipe. That lets the
dispatcher put its PID into the claim and the journal before anything of the job has run. If the
dispatcher dies meanwhile, the pipe closes and the command is never executed.
"""

import contextlib
import os
import re
import shlex
import signal
from collections.abc import Mapping, Sequence

from gpuselect import _processes
from gpuselect._jobs.become import FIRST_INHERITED_DESCRIPTOR
from gpuselect._processes import Process
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.submission import Submission

# $1 is the job's ID, and descriptor 3 is the journal. The trap lets the shell outlive signals to
# the job's process group. Other users can read this text in `ps`, so the command is not in it.
_PARENT = r"""trap : HUP INT QUIT TERM USR1 USR2
(read pid _ </proc/self/stat; echo "$pid"; . /proc/self/fd/0)
status=$?
printf '\n{"event":"exit","job":"%s","shell":%s,"status":%s}\n' "$1" $$ $status >&3
exit $status"""

# The braces make a script that arrives only in part a syntax error, so that none of it runs.
_JOB = r"""{{
printf '\n{{"event":"begin","job":"%s","shell":%s}}\n' "$1" $$ >&3 || exit
exec </dev/null >&2 3>&-
cd -P {directory} 2>/dev/null || {{ printf '%s\n' {no_directory}; exit 126; }}
umask {umask:03o}
unset OLDPWD
command export {variables} 2>/dev/null
exec {command}
}}
"""
# The names that `export` can set. Bash keeps the user and parent IDs read-only.
_SHELL_NAME = re.compile(r"(?!(?:UID|EUID|PPID)$)[A-Za-z_][A-Za-z0-9_]*")
_RESETTABLE_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class ParentShell:
    """A job's process, held before its command. Call `run`, or `abandon` to drop it."""

    def __init__(self, submission: Submission, job: Job, claim_files: Sequence[int]) -> None:
        self._order = submission.order
        script_in, self._script = os.pipe()
        answer, answer_out = os.pipe()
        try:
            try:
                self.pid = self._spawn(submission, job, claim_files, script_in, answer_out)
            finally:
                os.close(script_in)
                os.close(answer_out)
            job_pid = int(os.read(answer, 32) or 0)
            shell, process = _processes.find(self.pid), _processes.find(job_pid)
            if shell is None or process is None:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
                raise OSError(0, "the job's shell ended before it could start the job")
        except BaseException:
            os.close(self._script)
            raise
        finally:
            os.close(answer)
        self.shell: Process = shell
        self.process: Process = process

    def _spawn(
        self, submission: Submission, job: Job, claim_files: Sequence[int], stdin: int, stdout: int
    ) -> int:
        # Variables that `export` cannot set, such as bash's exported functions, are inherited.
        # Only bash passes them on, and with -p it does so without acting on them.
        inherited = {
            name: value
            for name, value in self._order.environment.items()
            if name and not _SHELL_NAME.fullmatch(name)
        }
        is_bash_needed = inherited and self._order.shell.endswith("bash")
        shell = [self._order.shell, "-p"] if is_bash_needed else ["/bin/sh"]
        first = max(FIRST_INHERITED_DESCRIPTOR, *(each + 1 for each in claim_files))
        appending = os.O_WRONLY | os.O_APPEND
        # In this order, no descriptor is overwritten before it has been copied.
        actions = [
            (os.POSIX_SPAWN_DUP2, stdin, 0),
            (os.POSIX_SPAWN_DUP2, stdout, 1),
            *((os.POSIX_SPAWN_DUP2, each, first + at) for at, each in enumerate(claim_files)),
            (os.POSIX_SPAWN_OPEN, 2, submission.log(job), appending | os.O_CREAT, 0o600),
            (os.POSIX_SPAWN_OPEN, 3, submission.journal, appending, 0),
        ]
        return os.posix_spawn(
            shell[0],
            [*shell, "-c", _PARENT, "sh", job.id],
            inherited,
            file_actions=actions,
            setsid=True,
            setsigdef=_RESETTABLE_SIGNALS,
            setsigmask=(),
        )

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        settable = (each for each in environment.items() if _SHELL_NAME.fullmatch(each[0]))
        script = _JOB.format(
            no_directory=shlex.quote(
                f"gpuselect: cannot enter {self._order.directory}, where this job was submitted; "
                "restore that folder, and use `gpuselect retry`"
            ),
            directory=shlex.quote(self._order.directory),
            umask=self._order.inheritance["umask"],
            variables=" ".join(f"{name}={shlex.quote(value)}" for name, value in settable),
            command=shlex.join(command),
        )
        # The pipe is broken if the job was cancelled in this very instant.
        with contextlib.suppress(BrokenPipeError), open(self._script, "wb") as pipe:
            pipe.write(os.fsencode(script))

    def abandon(self) -> None:
        os.close(self._script)
        self.wait()

    def wait(self) -> int | None:
        """Wait for the job's process, and give its exit status as a shell would."""
        # If the shell was killed, the job has become a child of the dispatcher.
        for pid in (self.pid, self.process.pid):
            with contextlib.suppress(ChildProcessError):
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if status >= 0 or pid != self.pid:
                    return status if status >= 0 else 128 - status
        return None
