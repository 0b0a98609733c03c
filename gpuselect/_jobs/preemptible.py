"""What a dispatcher of release 0.2 imports, if it is still running when this release is installed.

It starts a preemptible job through `main`. This release's own dispatcher never comes here.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

from gpuselect._messages import say


def wrap_command(command: Sequence[str], grant: Any) -> list[str]:
    path = f"import sys; sys.path[:] = {list(map(os.path.abspath, sys.path))!r}"
    program = f"{path}; from {__name__} import main; sys.exit(main(*sys.argv[1:]))"
    return [sys.executable, "-c", program, grant.record.id, grant.machine.backend.name, *command]


def main(claim_id: str, backend_name: str, *command: str) -> int:
    from gpuselect._jobs.become import CommandError, become, find_command, users_environment
    from gpuselect._supervisor import start

    try:
        path, environment = find_command(command), users_environment()
        start.main([claim_id, "--backend", backend_name])
        become(path, command, environment, ())
    except CommandError as error:
        say(str(error))
        return error._exit_status
