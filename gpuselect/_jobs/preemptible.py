"""The first step of a submitted job that is preemptible: start its keeper, and become it."""

from collections.abc import Sequence

from gpuselect._claims.claimant import Grant
from gpuselect._config import load_settings
from gpuselect._devices.backend import find_backend
from gpuselect._errors import GpuSelectError
from gpuselect._jobs.become import become, find_command, users_environment
from gpuselect._messages import say
from gpuselect._pausing.start import ForkedKeeper, python_command


def wrap_command(command: Sequence[str], grant: Grant) -> list[str]:
    return python_command(__name__, [grant.record.id, grant.machine.backend.name, *command])


def main(arguments: list[str]) -> int:
    claim_id, backend_name, *command = arguments
    try:
        path, environment = find_command(command[0]), users_environment()
        settings = load_settings()
        ForkedKeeper(find_backend(backend_name, settings.machine), settings).keep_own_job(claim_id)
        become(path, command, environment, ())
    except GpuSelectError as error:
        say(str(error))
        return error._exit_status
