"""The rules for MIG slices: which can be claimed together, and how some share their memory."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence

from gpuselect._devices.gpu import Gpu, capacity, gpu_instance
from gpuselect._scheduling.load import Load


def cannot_go_together(
    gpus: Sequence[Gpu], count: int, per_process: int, least_room: Callable[[Gpu], int]
) -> dict[Gpu, str]:
    """The slices to leave out, so that any `count` of the other GPUs make a set that works."""
    unfit: dict[Gpu, str] = {}
    kept: Counter[str] = Counter()
    for gpu in gpus if count > 1 else ():
        instance = gpu_instance(gpu)
        if per_process > 1 and gpu.solitary:
            unfit[gpu] = "before driver R570, a process that uses a MIG slice can use nothing else"
        elif instance is None:
            continue
        elif per_process > 1 and kept[instance]:
            unfit[gpu] = "a process can use only one slice of each GPU instance"
        elif 0 < kept[instance] < count and (kept[instance] + 1) * least_room(gpu) > (
            capacity(gpu) or 0
        ):
            unfit[gpu] = "it shares its memory with another slice, and there is too little for both"
        else:
            kept[instance] += 1
    return unfit


def shared_load(gpu: Gpu, sharers: Sequence[Gpu], measure: Callable[[Gpu], Load]) -> Load:
    """The load of a slice whose memory is also that of the `sharers`."""
    whole = capacity(gpu)
    if whole is None or gpu.memory_free is None:
        return measure(gpu)
    part = whole // (len(sharers) + 1)
    own_pids = {process.pid for process in gpu.processes or ()}
    used = taken = 0
    for sharer in sharers:
        processes = tuple(each for each in sharer.processes or () if each.pid not in own_pids)
        listed = sum(process.memory or 0 for process in processes if not process.graphics)
        load = measure(dataclasses.replace(sharer, processes=processes, memory_free=whole - listed))
        promised = whole - (whole if load.room is None else load.room)
        used += listed
        # An exclusive claim has no budget, so it counts as an equal part of the memory.
        taken += max(promised, part if load.is_held_whole() else 0)
    # The driver's free memory is that of the whole instance, and the sharers' use is in `taken`.
    load = measure(dataclasses.replace(gpu, memory_free=min(whole, gpu.memory_free + used)))
    if load.room is None or not taken:
        return load
    return load._replace(room=load.room - taken, least_for_exclusive=part)
