"""The hidden command that ssh runs on a host. It reads one question from stdin, as JSON."""

import json
from importlib import import_module
from typing import Any

from gpuselect import __version__
from gpuselect._errors import GpuSelectError
from gpuselect._hosts.ssh import ANSWER, MissingFolderError

# The module and the function of each task. These only answer.
_QUESTIONS = {
    "status": ("_cli.hosts.status", "describe_this_host"),
    "pick": ("_cli.hosts.pick", "pick_on_this_host"),
    "check": ("_hosts.checks", "check_this_host"),
}
# These answer once they are ready, and then serve until the session ends.
_SERVICES = {"jobs": "_hosts.jobs.agent", "workers": "_hosts.cluster.agent"}


def main() -> int:
    # Without a buffer, the lines after this one stay in the pipe for the service.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        question = json.loads(stdin.readline())
    try:
        if question["version"] != __version__:
            raise GpuSelectError(
                f"it runs gpuselect {__version__}; install {question['version']} there, "
                "or that release here"
            )
        if question["task"] in _QUESTIONS:
            module, function = _QUESTIONS[question["task"]]
            _answer(getattr(import_module(f"gpuselect.{module}"), function)(question))
        else:
            import_module("gpuselect._hosts.checks").require_dask()
            import_module(f"gpuselect.{_SERVICES[question['task']]}").serve(question, _answer)
    except GpuSelectError as error:
        _answer({"error": str(error), "lacks_folder": isinstance(error, MissingFolderError)})
    return 0


def _answer(fields: dict[str, Any]) -> None:
    print(f"\n{ANSWER}{json.dumps(fields)}", flush=True)
