"""Finding a claim or a waiter by the ID that a user typed."""

import os
from collections.abc import Collection, Sequence

from gpuselect._claims.wording import name_holder
from gpuselect._errors import NoSuchGpuError, UsageError
from gpuselect._records import ClaimRecord, Waiter


def matching_id(typed: str, *groups: Collection[str]) -> str | None:
    """The one ID in these groups that begins with what the user typed."""
    prefix = typed.strip().lower()
    # A whole ID is looked up, since a command line may give thousands of them.
    if any(prefix in group for group in groups):
        return prefix
    found = {each for group in groups for each in group if prefix and each.startswith(prefix)}
    if len(found) > 1:
        some = ", ".join(sorted(found)[:5])
        raise UsageError(f"{typed!r} is the start of several IDs ({some})", "give more of it")
    return next(iter(found), None)


def find_by_id(typed: str, requests: Sequence[ClaimRecord | Waiter]) -> ClaimRecord | Waiter | None:
    """Of two with the same ID, the first is taken."""
    found = matching_id(typed, {each.id for each in requests})
    return next((each for each in requests if each.id == found), None)


def find_reservation(typed: str, claims: Sequence[ClaimRecord]) -> ClaimRecord:
    """The caller's own."""
    own = [c for c in claims if c.is_reservation and c.uid == os.geteuid()]
    try:
        found = find_by_id(typed, own) or find_by_id(typed, claims)
    except UsageError as error:
        raise NoSuchGpuError(error.cause, error.remedy) from None
    if isinstance(found, ClaimRecord) and found in own:
        return found
    problem = f"you have no reservation {typed!r}"
    if isinstance(found, ClaimRecord) and found.is_reservation:
        problem += f", because that one belongs to {name_holder(found)}"
    elif found:
        problem += f", because that is the ID of a claim held by {name_holder(found)}"
    raise NoSuchGpuError(f"{problem}", "see `gpuselect status` for live ones")


def refuse_if_not_own(request: ClaimRecord | Waiter, action: str) -> None:
    """Root may act on anyone's."""
    if os.geteuid() not in (0, request.uid):
        whose = "a request of" if isinstance(request, Waiter) else "held by"
        raise UsageError(
            f"{request.id} is {whose} {name_holder(request)}", f"only they can {action} it, or root"
        )
