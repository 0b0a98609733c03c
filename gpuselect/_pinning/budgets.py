"""The budgets of all this process's claims, added up for each GPU.

The driver counts memory by process, and a framework has one limit for each GPU. So where several
threads or tasks share a GPU, only the sum of their budgets can be checked.
"""

import dataclasses
from collections.abc import Callable

from gpuselect._claims.peak import BUDGET_SLACK
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._messages import say
from gpuselect._pinning import pin
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.limits.calls import apply_limits
from gpuselect._pinning.limits.names import TENSORFLOW_GROWTH
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._scheduling.request import Request


def attach(held: PinnedClaim, request: Request, *_: object) -> None:
    """A budget that is only inherited is enforced and watched by the claim that asked for it."""
    with registry.lock:
        held.enforced = pin.is_enforced(held.grant, request)
        # A thread's claim sets no other variable.
        held.set_variables({**TENSORFLOW_GROWTH})
        held.after_unpinning.append(_enforce_budgets)
        _enforce_budgets()
    held.meter.on_sample = _excess_reporter(held)


def _enforce_budgets() -> None:
    """Limit the frameworks. An inner claim's budget takes the place of its outer claim's."""
    enforced = [held for held in registry.active if held.enforced]
    records = [held.grant.record for held in enforced]
    totals: dict[str, ClaimedGpu] = {}
    for held in enforced:
        inner = [record for record in records if held.grant.record.id in record.outer]
        for gpu in held.gpus:
            if not any(gpu.uuid in record.gpus for record in inner):
                before = totals[gpu.uuid].memory_budget if gpu.uuid in totals else 0
                total = (before or 0) + (gpu.memory_budget or 0)
                totals[gpu.uuid] = dataclasses.replace(gpu, memory_budget=total)
    apply_limits(list(totals.values()))


def _excess_reporter(held: PinnedClaim) -> Callable[[], None]:
    """A function to call after each sample. It says once that the process is over its budget."""
    has_told = False

    def report() -> None:
        nonlocal has_told
        excess = held.meter.excess
        if has_told or excess is None:
            return
        sharing = _outermost_claims_on(excess.gpu.uuid)
        total = sum(each.grant.record.budget(excess.gpu.uuid) or 0 for each in sharing)
        # The oldest claim speaks for them all.
        if sharing[:1] == [held] and excess.used > total + BUDGET_SLACK:
            has_told = True
            say(str(excess._replace(budget=total)))

    return report


def _outermost_claims_on(uuid: str) -> list[PinnedClaim]:
    claims = [held for held in list(registry.active) if uuid in held.grant.record.gpus]
    ids = {held.grant.record.id for held in claims}
    return [held for held in claims if ids.isdisjoint(held.grant.record.outer)]
