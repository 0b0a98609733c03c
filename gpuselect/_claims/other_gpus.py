"""What a job's processes hold on the GPUs that it has not claimed."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.job_processes import KnownOwners
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import GpuSelectError
from gpuselect._processes import Process
from gpuselect._records import ClaimRecord
from gpuselect._scheduling.snapshot import Owner
from gpuselect._units import MIB

# Every job on the machine looks at every GPU. So it lists a GPU's processes only when the free
# memory there has changed by half a context, or after this many seconds for each process.
_NOTABLE_CHANGE = 256 * MIB
_LONGEST_PAUSE_EACH = 1.0
# Open MPI and MPICH set these in the ranks that MPI_Comm_spawn starts.
_SPAWN_VARIABLES = ("OMPI_PARENT_PORT", "PMI_SPAWNED")
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "prterun", "prted", "orterun", "orted", "hydra_pmi_proxy")


class Use(NamedTuple):
    gpu: Gpu
    # The bytes that each of the job's processes holds there.
    sizes: dict[Process, int]

    def total(self) -> int:
        return sum(self.sizes.values())


class OtherGpus:
    """`gpus` are readings of the whole machine."""

    def __init__(self, claim: ClaimRecord, gpus: Sequence[Gpu], backend: Backend) -> None:
        # By UUID, the GPUs on which the job holds memory now.
        self.uses: dict[str, Use] = {}
        self._claim = claim
        self._backend = backend
        self._gpus = {
            gpu.uuid: gpu
            for gpu in gpus
            if gpu.uuid not in claim.gpus and gpu.processes is not None and not gpu.fault
        }
        self._owners = {uuid: KnownOwners(claim) for uuid in self._gpus}
        self._next_listing = dict.fromkeys(self._gpus, 0.0)

    def look(self) -> None:
        for uuid, gpu in self._gpus.items():
            with contextlib.suppress(GpuSelectError, OSError):
                if time.monotonic() >= self._next_listing[uuid] or self._has_changed(gpu):
                    self._list(self._backend.read_again(gpu))

    def _has_changed(self, gpu: Gpu) -> bool:
        free = self._backend.free_memory(gpu)
        return abs((free or 0) - (gpu.memory_free or 0)) >= _NOTABLE_CHANGE

    def _list(self, gpu: Gpu) -> None:
        uuid, listed = gpu.uuid, gpu.processes or ()
        self._gpus[uuid] = gpu
        self._next_listing[uuid] = time.monotonic() + _LONGEST_PAUSE_EACH * (1 + len(listed))
        owners = self._owners[uuid].find([gpu])
        sizes = {
            owner.process: each.memory
            for each in listed
            if each.memory and not each.graphics and (owner := owners.get(each.pid))
            if owner.process and self._is_the_jobs(owner.process, owner)
        }
        # Other threads read it, so it is replaced and never changed.
        others = {each: use for each, use in self.uses.items() if each != uuid}
        self.uses = others | ({uuid: Use(gpu, sizes)} if sizes else {})

    def _is_the_jobs(self, process: Process, owner: Owner) -> bool:
        claim = self._claim
        if owner.is_mps_server:
            return False
        if claim.id not in owner.claims:
            # The first rank answers for those that its launch has spawned.
            is_first = not claim.seat and owner.uid == claim.uid
            return bool(is_first and claim.process and _is_spawned_beside(process, claim.process))
        # A program's child from before the claim may have nothing to do with it.
        is_older = claim.began and _processes.started_before(process.start, claim.began.uptime)
        return process == claim.process or not is_older


@functools.lru_cache(maxsize=1024)
def _is_spawned_beside(process: Process, rank: Process) -> bool:
    """A spawned rank gets its launcher's environment, so only that launcher ties it to the job."""
    if _processes.environment(process.pid).keys().isdisjoint(_SPAWN_VARIABLES):
        return False
    above = set(_processes.lineage(rank.pid))
    common = next((each for each in _processes.lineage(process.pid) if each in above), None)
    return bool(common and (_processes.program_name(common.pid) or "").startswith(_MPI_LAUNCHERS))
