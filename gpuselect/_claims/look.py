"""One look at the machine and the folder, and what it means for a request."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuselect._claims.admission import Admission, Situation, admit, scope_of
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.outer import find_outer
from gpuselect._claims.petition import Petition, draw_up
from gpuselect._claims.usage import find_owners
from gpuselect._claims.wording import explain
from gpuselect._config import Settings
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._scheduling.request import Request
from gpuselect._store.folder import Folder, explain_failures, folder_path
from gpuselect._store.record import Record
from gpuselect._store.scan import Scan, read_waiters, scan

# Only so many of the waiters ahead are opened to count a place; the rest are taken to be alive.
_MOST_COUNTED = 16


class Look(NamedTuple):
    machine: Machine
    found: Scan
    outer: Record | None
    petition: Petition
    situation: Situation
    admission: Admission
    # The entries of the queue that seemed dead.
    dead: list[tuple[int, str]]
    taken: float

    def is_enough(self) -> bool:
        return len(self.admission.candidates) >= self.petition.need.gpu_count

    def reasons(self) -> dict[Gpu, str]:
        """Why each busy GPU cannot be had now."""
        obstacles = self.admission.obstacles.items()
        return {self.situation.gpus[uuid]: explain(obstacle) for uuid, obstacle in obstacles}


def uuids_of(machine: Machine) -> list[str]:
    return [gpu.uuid for gpu in machine.gpus if gpu.uuid]


def take_look(
    request: Request,
    claimant: Claimant,
    machine: Machine,
    folder: Folder | None,
    found: Scan,
    *,
    place: Record | None = None,
    settling: frozenset[str] = frozenset(),
    unusable: Mapping[str, str] | None = None,
) -> Look:
    """`place` is the claimant's record in the queue; without one it comes last."""
    replaced = claimant.replaces and claimant.replaces.id
    claims = [claim for claim in found.claims if claim.id != replaced]
    outer = find_outer(claimant, request.reservation, claims)
    petition = draw_up(request, claimant, machine, outer, unusable or {})
    owners = find_owners(machine.gpus, claims, not machine.backend.is_real)
    situation = Situation({gpu.uuid: gpu for gpu in machine.gpus}, claims, owners, settling)
    dead: list[tuple[int, str]] = []
    waiters = read_waiters(folder, _ahead(found, place), dead) if folder else ()
    awake = (waiter.record for waiter in waiters if not waiter.asleep)
    admission = admit(petition.record, situation, awake)
    return Look(machine, found, outer, petition, situation, admission, dead, time.monotonic())


def place_in_queue(folder: Folder, look: Look, place: Record | None) -> int:
    ahead = _ahead(look.found, place)
    claims = look.situation.claims
    nearest = (waiter.record for waiter in read_waiters(folder, ahead[:_MOST_COUNTED]))
    requests = {each.gang or each.id for each in nearest if scope_of(each, claims) is look.outer}
    return 1 + len(requests - {look.petition.record.gang}) + len(ahead[_MOST_COUNTED:])


def _ahead(found: Scan, place: Record | None) -> list[tuple[int, str]]:
    """The waiters' files before this place, nearest first."""
    own = (place.ticket or 0, place.id) if place else None
    return list(itertools.takewhile(lambda entry: own is None or entry < own, found.queue))[::-1]


def preview(request: Request, claimant: Claimant, settings: Settings) -> Look:
    """A look that claims nothing and creates nothing."""
    machine = find_backend(request.backend, settings.machine).read()
    with visit(machine, settings) as (folder, found):
        return take_look(request, claimant, machine, folder, found)


@contextlib.contextmanager
def visit(machine: Machine, settings: Settings) -> Iterator[tuple[Folder | None, Scan]]:
    """This machine's folder and what it holds. There is none until someone has claimed."""
    path = folder_path(settings, machine.backend.subfolder)
    with explain_failures(path), contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(Folder(path))
        except FileNotFoundError:
            folder = None
        yield folder, scan(folder, uuids_of(machine)) if folder else Scan()
