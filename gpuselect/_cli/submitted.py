"""What the commands for submitted jobs share: finding the jobs, and saying why they failed."""

import argparse
import contextlib
import functools
import os
import shlex
from collections.abc import Callable, Iterator, Sequence

from gpuselect._claims.lookup import matching_id
from gpuselect._claims.wording import name_holder
from gpuselect._cli.flags import read_site
from gpuselect._errors import UsageError
from gpuselect._messages import plural, printable, say_once
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._sweeps.error_lines import group_failures
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.location import JOBS_VARIABLE, jobs_path
from gpuselect._sweeps.other_folders import folders_in_use
from gpuselect._sweeps.selection import Chosen, Index, no_such_job

_MOST_GROUPS = 20
_LONGEST_COMMAND = 200


def add_ids(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="jobs or sweeps, or unique prefixes")


def explainer(options: argparse.Namespace) -> Callable[[str], str]:
    """Says why an ID is not that of a submitted job."""
    return functools.partial(_why_not_found, options=options)


def _why_not_found(text: str, options: argparse.Namespace) -> str:
    if (other := read_site(options).find(text)) is None:
        return no_such_job(text)
    if other.uid != os.geteuid():
        return f"{other.id} belongs to {name_holder(other)}; only they can see their submitted jobs"
    return f"{other.id} is yours, but not a submitted job; see `gpuselect status`"


def refuse_if_submitted(text: str, live: Sequence[ClaimRecord | Waiter], wanted: str) -> None:
    """For a command that has found no claim with this ID, and needs one of the `wanted` kind."""
    submissions = []
    with own_folder() as folder, contextlib.suppress(PermissionError):
        submissions = folder.submissions()
    sweeps = {each.sweep.id for each in live if each.sweep}
    if found := matching_id(text, sweeps, Index(submissions).ids):
        raise UsageError(
            f"{found} is {'a sweep' if found in sweeps else 'a submitted job'}, not {wanted}",
            f"see `gpuselect jobs`, or end it with `gpuselect cancel {found}`",
        )


def tell_of_other_folders() -> None:
    """Another shell may have had another HOME or XDG_STATE_HOME."""
    for path in sorted(folders_in_use(os.geteuid()) - {jobs_path(os.environ)}):
        setting = f"{JOBS_VARIABLE}={shlex.quote(os.path.dirname(path))}"
        say_once(f"you have unfinished jobs in another jobs folder; to see them, set {setting}")


def still_held(count: int) -> str:
    return f"{plural(count, 'held job')} will not start until `gpuselect update ID --no-hold`"


def describe_failures(chosen: Sequence[Chosen]) -> Iterator[tuple[str, list[str]]]:
    """For each cause, commonest first, a headline and the lines to put under it."""
    groups = group_failures(chosen)
    for error, members in groups[:_MOST_GROUPS]:
        first, job = members[0], members[0].job
        who = job.id if len(members) == 1 else f"{len(members):,} jobs"
        how = "" if job.reason else f" (exit status {job.exit_status})"
        example = "" if len(members) == 1 else f"such as {job.id}: "
        lines = [example + job.command_line()[:_LONGEST_COMMAND]]
        lines += [first.log()] if os.path.exists(first.log()) else []
        headline = f"{who} {job.state}{how}" + (f": {error}" if error else "")
        yield printable(headline), [f"    {printable(line)}" for line in lines]
    if rest := sum(len(members) for _, members in groups[_MOST_GROUPS:]):
        yield f"and {rest:,} more for other causes; `gpuselect jobs --json` has each one's", []
