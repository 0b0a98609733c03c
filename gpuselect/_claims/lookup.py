"""Finding a claim or a waiter by the ID that a user typed."""

import os
from collections.abc import Iterable

from gpuselect._claims.wording import name_holder
from gpuselect._errors import UsageError
from gpuselect._records import ClaimRecord, Waiter


def find_by_id(typed: str, requests: Iterable[ClaimRecord | Waiter]) -> ClaimRecord | Waiter | None:
    """The one whose ID begins like this. Of two with the same ID, the first is taken."""
    prefix = typed.strip().lower()
    found: dict[str, ClaimRecord | Waiter] = {}
    for each in requests:
        if prefix and each.id.startswith(prefix):
            found.setdefault(each.id, each)
    if len(found) > 1:
        some = ", ".join(sorted(found)[:5])
        raise UsageError(f"{typed!r} is the start of several IDs ({some}); give more of it")
    return next(iter(found.values()), None)


def refuse_if_not_own(request: ClaimRecord | Waiter, action: str) -> None:
    """Root may act on anyone's."""
    if os.geteuid() not in (0, request.uid):
        whose = "a request of" if isinstance(request, Waiter) else "held by"
        raise UsageError(
            f"{request.id} is {whose} {name_holder(request)}; only they can {action} it, or root"
        )
