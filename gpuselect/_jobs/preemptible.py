"""Submitted jobs that are preemptible. Each starts its keeper, and then becomes its command."""

import os
import sys
from collections.abc import Sequence

from gpuselect import _config
from gpuselect._claims.claimant import Grant
from gpuselect._claims.wording import cannot_be_paused
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Machine
from gpuselect._errors import GpuSelectError
from gpuselect._jobs.become import CommandError, become, find_command, users_environment
from gpuselect._messages import say
from gpuselect._pausing.errors import JobEndedError
from gpuselect._pausing.safety import hardware_obstacle
from gpuselect._pausing.start import ForkedKeeper, python_command


def warn_if_never_paused(machine: Machine, uuids: Sequence[str]) -> None:
    """Say at submission if the job could be paused on none of the GPUs that it may get."""
    obstacles = [hardware_obstacle([gpu]) for gpu in machine.gpus if gpu.uuid in uuids]
    if obstacle := machine.backend.pause_obstacle() or (
        all(obstacles) and next(iter(obstacles), None)
    ):
        say(cannot_be_paused(obstacle))


def wrap_command(command: Sequence[str], grant: Grant, program: str | None = None) -> list[str]:
    # If Python itself is being replaced, this raises, and the job stays queued.
    os.stat(sys.executable)
    arguments = [grant.record.id, grant.machine.backend.name, *command]
    return python_command(__name__, arguments, program)


def main(arguments: list[str]) -> int:
    claim_id, backend_name, *command = arguments
    try:
        path, environment = find_command(command), users_environment()
        settings = _config.load_usable_settings()
        ForkedKeeper(find_backend(backend_name, settings.machine), settings).keep_own_job(claim_id)
        become(path, command, environment, ())
    except (CommandError, JobEndedError) as error:
        say(str(error))
        return error._exit_status
    except GpuSelectError as error:
        raise OSError(str(error)) from None
