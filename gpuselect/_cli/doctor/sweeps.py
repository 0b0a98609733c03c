"""Checks of what submitted jobs need."""

from collections.abc import Iterator

from gpuselect._errors import Finding, warning
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.logout import threat_of_slurm


def check_submitted_jobs() -> Iterator[Finding]:
    if threat := threat_of_slurm():
        yield warning(*threat)
    with own_folder() as folder:
        submissions = filter(None, map(folder.open, folder.unfinished()))
        troubles = {each.trouble for each in submissions if each.trouble and each.queued}
    for trouble in troubles:
        yield warning(f"your submitted jobs cannot start: {trouble}", "they go on by themselves")
