"""Telling --memory auto how much memory a job has asked for from inside its claim."""

from collections.abc import Sequence

from gpuselect._claims.matching import Match
from gpuselect._devices.gpu import capacity
from gpuselect._records import ClaimRecord
from gpuselect._scheduling.availability import least_room
from gpuselect._scheduling.request import Request
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_need, write_need


def note_need(
    folder: Folder, match: Match, request: Request, claims: Sequence[ClaimRecord]
) -> None:
    """A measured budget is only a guess, so it has to grow to what the job itself asks for."""
    # Without a budget of its own, an inner request only inherits the outer claim's.
    memory = request.memory and match.waiter.requires.memory
    for outer in (each for each in claims if each.is_measured and each.id in match.waiter.outer):
        sizes = (capacity(gpu) or 0 for gpu in match.machine.gpus if gpu.uuid in outer.gpus)
        need = least_room(memory, request.min_free, max(sizes, default=0))
        if need > read_need(folder, outer):
            write_need(folder, outer, need)
