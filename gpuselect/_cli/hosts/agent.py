"""The hidden command that ssh runs on a host. It reads one question from stdin, as JSON."""

import asyncio
import json
import os
import sys
from importlib import import_module
from typing import Any

from gpuselect import __version__
from gpuselect._errors import GpuSelectError
from gpuselect._hosts.checks import require_versions
from gpuselect._hosts.ssh import ANSWER, MissingFolderError
from gpuselect._sweeps.logout import dispatcher_prefix

# The module and the function that answer each question.
_QUESTIONS = {
    "status": ("_cli.hosts.status", "describe_this_host"),
    "pick": ("_cli.hosts.pick", "pick_on_this_host"),
    "check": ("_hosts.checks", "check_this_host"),
}
# It carries the question over when the agent starts itself again.
_QUESTION_VARIABLE = "GPUSELECT_AGENT_QUESTION"


def main() -> int:
    is_restarted = _QUESTION_VARIABLE in os.environ
    # Without a buffer, what comes after this line stays in the pipe for the tunnel.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        question = json.loads(os.environ.pop(_QUESTION_VARIABLE, "") or stdin.readline())
    try:
        if question["version"] != __version__:
            raise GpuSelectError(
                f"it runs gpuselect {__version__}",
                f"install {question['version']} there, or that release here",
            )
        if question["task"] in _QUESTIONS:
            module, function = _QUESTIONS[question["task"]]
            _answer(getattr(import_module(f"gpuselect.{module}"), function)(question))
        else:
            if question["starts_jobs"] and not is_restarted:
                _leave_a_session_that_is_killed(question)
            _serve(question)
    except GpuSelectError as error:
        lacks_folder = isinstance(error, MissingFolderError)
        _answer({"error": error.cause, "remedy": error.remedy, "lacks_folder": lacks_folder})
    return 0


def _leave_a_session_that_is_killed(question: dict[str, Any]) -> None:
    if prefix := dispatcher_prefix():
        os.environ[_QUESTION_VARIABLE] = json.dumps(question)
        os.execvp(prefix[0], [*prefix, sys.executable, "-P", "-m", "gpuselect", "_agent"])


def _serve(question: dict[str, Any]) -> None:
    require_versions(question["versions"])
    # Dask would keep the driver open, and might be inside it while a supervisor is forked.
    import_module("dask").config.set({"distributed.diagnostics.nvml": False})
    from gpuselect._hosts import agents

    print(ANSWER, file=sys.stderr, flush=True)
    if question["starts_jobs"]:
        import_module("gpuselect._hosts.jobs.tasks").prepare()
    _answer({})
    asyncio.run(agents.serve(question))


def _answer(fields: dict[str, Any]) -> None:
    print(f"\n{ANSWER}{json.dumps(fields)}", flush=True)
