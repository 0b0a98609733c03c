"""Taking GPUs out of service, and keeping claims from being lengthened into that time."""

from collections.abc import Sequence

from gpuselect._claims.commit import clear_ended, with_aliases
from gpuselect._claims.planning import read_contents
from gpuselect._claims.wording import describe_drain
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._errors import GpuBusyError
from gpuselect._records import ClaimRecord, Drain, Moment
from gpuselect._store import clock, names
from gpuselect._store.claim_files import ClaimFiles
from gpuselect._store.folder import Folder
from gpuselect._store.wakeup import ring_doorbell

# Earlier releases need an end even for a drain that has none.
_NEVER = 10 * 365 * 86400.0


def add_drain(
    folder: Folder,
    machine: Machine,
    gpus: Sequence[Gpu],
    starts: Moment,
    seconds: float | None,
    reason: str | None,
) -> ClaimRecord:
    now = clock.now()
    record = ClaimRecord(
        names.new_id(),
        0,
        Drain(starts.plus(seconds or _NEVER), starts, reason, is_open_ended=seconds is None),
        tuple(gpu.uuid for gpu in gpus),
        # This is what earlier releases show.
        label=f"drain: {reason}" if reason else "drain",
        requested=now.wall,
        started=now.wall,
    )
    with folder.lock():
        contents = read_contents(folder, machine)
        clear_ended(folder, contents)
        files = ClaimFiles(folder.path, with_aliases(record, machine))
        files.publish(folder)
        files.close()
    # GPUs that were held back for a waiter may now be of no use to it.
    for _, waiter_id in contents.queue:
        ring_doorbell(folder, waiter_id + names.DOORBELL)
    return record


def refuse_to_run_into_drain(
    claim: ClaimRecord, new_end: Moment, drains: Sequence[ClaimRecord]
) -> None:
    if claim.ends_by is None or claim.ends_by.seconds_until(new_end) <= 0:
        return
    for each in drains:
        drain, is_on_its_gpus = each.holder, not set(each.gpus).isdisjoint(claim.gpus)
        if isinstance(drain, Drain) and is_on_its_gpus and drain.starts.seconds_until(new_end) > 0:
            raise GpuBusyError(
                f"{claim.id} would then run into a drain {describe_drain(drain)}",
                "nothing was changed, so give a time that ends before that",
            )
