"""Starting a job under a small shell, which records the job's exit status in the journal.

The shell needs nothing of gpuselect once the job runs, so the status is kept even if the
dispatcher has been killed. The job's process first waits for its script on a pipe. That lets the
dispatcher put its PID into the claim and the journal before anything of the job has run. If the
supervisor dies meanwhile, the pipe closes and the command is never executed.
"""

import contextlib
import errno
import fcntl
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence

from gpuselect._base import proc
from gpuselect._base.records import Process
from gpuselect._commands.job import FIRST_INHERITED_DESCRIPTOR, CommandError
from gpuselect._sweeps.context import is_unlimited
from gpuselect._sweeps.folder import create_private
from gpuselect._sweeps.job import Job, Order
from gpuselect._sweeps.journal import Submission

# $1 is the job's ID, and $2 the journal. The trap lets the shell outlive signals to the job's
# process group. Other users can read this text in `ps`, so the command is not in it.
_PARENT = r"""trap : HUP INT QUIT TERM USR1 USR2
exec 3>>"$2"
(read pid _ </proc/self/stat; echo "$pid"; . /proc/self/fd/0)
status=$?
printf '\n{"event":"exit","job":"%s","shell":%s,"status":%s}\n' "$1" $$ $status >&3
exit $status"""

# The braces make a script that arrives only in part a syntax error, so that none of it runs.
# The limit on file sizes comes after the line in the journal, which may be larger than that.
_JOB = r"""{{
printf '\n{{"event":"begin","job":"%s","shell":%s}}\n' "$1" $$ >&3 || exit
exec </dev/null >&2 3>&-
ulimit -S -f {file_blocks} 2>/dev/null
cd -P {directory} 2>/dev/null || {{ printf '%s\n' {no_directory}; exit 126; }}
umask {umask:03o}
unset OLDPWD
{{
{exports}
}} 2>/dev/null
exec {command}
}}
"""
# The names that `export` can set. Bash keeps the user and parent IDs read-only.
_SHELL_NAME = re.compile(r"(?!(?:UID|EUID|PPID)$)[A-Za-z_][A-Za-z0-9_]*")


class ParentShell:
    """A job's process, held before its command. Call `run`, or `abandon` to drop it."""

    def __init__(
        self,
        submission: Submission,
        job: Job,
        command: Sequence[str],
        environment: Mapping[str, str],
        kept_open: Sequence[int],
    ) -> None:
        order = submission.order
        # Variables that `export` cannot set, such as bash's exported functions, are inherited.
        # Only bash passes them on, and with -p it does so without acting on them.
        inherited = {
            name: value
            for name, value in order.environment.items()
            if name and not _SHELL_NAME.fullmatch(name)
        }
        is_bash = bool(inherited) and order.shell.endswith("bash")
        shell = [order.shell, "-p"] if is_bash else ["/bin/sh"]
        self._script = _script(order, command, environment, block_size=1024 if is_bash else 512)
        arguments = [*shell, "-c", _PARENT, "sh", job.id, submission.journal]
        self._shell = _spawn(arguments, inherited, submission.log(job), kept_open)
        assert self._shell.stdout
        with self._shell.stdout as answer:
            job_pid = int(answer.readline() or 0)
        parent, process = proc.find(self._shell.pid), proc.find(job_pid)
        if parent is None or process is None:
            self._shell.kill()
            self._send(b"")
            self._shell.wait()
            raise OSError(0, "the job's shell ended before it could start the job")
        self.shell: Process = parent
        self.process: Process = process

    def run(self) -> None:
        self._send(self._script)

    def abandon(self) -> None:
        self._send(b"")
        self._shell.wait()

    def _send(self, script: bytes) -> None:
        assert self._shell.stdin
        # The pipe is broken if the job was cancelled in this very instant.
        with contextlib.suppress(BrokenPipeError), self._shell.stdin as pipe:
            pipe.write(script)


def _spawn(
    arguments: list[str], environment: Mapping[str, str], log: str, kept_open: Sequence[int]
) -> "subprocess.Popen[bytes]":
    with contextlib.ExitStack() as files:
        stderr = create_private(log, os.O_WRONLY | os.O_APPEND)
        files.callback(os.close, stderr)
        copies = []
        for each in kept_open:
            copies.append(fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, FIRST_INHERITED_DESCRIPTOR))
            files.callback(os.close, copies[-1])
        try:
            return subprocess.Popen(
                arguments,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                pass_fds=copies,
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError) as error:
            remedy = "restore that shell and use `gpuselect retry`, or submit the job again"
            raise CommandError(arguments[0], error.errno or errno.ENOENT, remedy) from None


def _script(
    order: Order, command: Sequence[str], environment: Mapping[str, str], block_size: int
) -> bytes:
    # A shell refuses some values, such as a word for OPTIND. That must not cost the others.
    exports = (
        f"command export {name}={shlex.quote(value)}"
        for name, value in environment.items()
        if _SHELL_NAME.fullmatch(name)
    )
    file_size = order.inheritance["limits"]["FSIZE"][0]
    script = _JOB.format(
        file_blocks="unlimited" if is_unlimited(file_size) else file_size // block_size,
        no_directory=shlex.quote(
            f"gpuselect: cannot enter {order.directory}, where this job was submitted; "
            "restore that folder, and use `gpuselect retry`"
        ),
        directory=shlex.quote(order.directory),
        umask=order.inheritance["umask"],
        exports="\n".join(exports),
        command=shlex.join(command),
    )
    return os.fsencode(script)
