"""What was submitted. It is the first line of a submission's journal."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuselect._devices.backend import NO_GPU

# By the name of a submission, the IDs of some of its jobs, or None for all of them.
Dependencies = Mapping[str, Sequence[str] | None]

# Release 0.2 would run a step too early. So what it does not understand has format 2, and is kept
# in a subfolder whose name has this ending, where that release does not look. Other submissions
# keep their plain names, since those are part of their logs' paths.
FORMAT_2_SUFFIX = ".2"
_FORMATS = (1, 2)


class Order(NamedTuple):
    """What was submitted, apart from the commands."""

    submitted: float
    # The flags of the request as they were typed. They are parsed again for every job, so that
    # a queued job obeys the site file as it is when the job starts.
    gpus: str | None
    request: dict[str, Any]
    # The budget in bytes, where the request gives one that is the same on every GPU.
    memory: int | None
    auto_memory: bool
    retries: int
    most_at_once: int | None
    directory: str
    environment: dict[str, str]
    # The shell that runs command lines.
    shell: str
    # As `context.read_inheritance` gives it.
    inheritance: dict[str, Any]
    # Names the dispatcher that serves it.
    context: str
    # The jobs that must have succeeded first, and those that must have ended.
    after: Dependencies
    after_any: Dependencies
    requeue: bool
    # The machines that run its jobs, if this one does not.
    hosts: Sequence[str] = ()
    # For another machine's job, the variables that say which one it is there.
    job_variables: Mapping[str, str] = {}
    mps: bool = False
    # The scripts that it was submitted from, as `scripts.enclosing_scripts` names them.
    scripts: Sequence[str] = ()
    # Whether it is so old that its environment has been deleted.
    is_archived: bool = False

    @property
    def needs_gpus(self) -> bool:
        return self.gpus != "0"

    @property
    def backend(self) -> str | None:
        name: str | None = self.request["backend"]
        return name if self.needs_gpus else NO_GPU

    @property
    def format(self) -> int:
        is_new = self.upstream() or self.requeue or self.hosts or self.mps or not self.needs_gpus
        return 2 if is_new else 1

    def upstream(self) -> set[str]:
        """The names of the submissions that it depends on."""
        return {*self.after, *self.after_any}


Commands = Sequence[tuple[str, str | list[str]]]


def first_line(order: Order, jobs: Commands) -> bytes:
    fields = {"format": order.format, "order": order._asdict(), "jobs": jobs}
    return json.dumps(fields).encode() + b"\n"


def read_first_line(line: bytes) -> tuple[Order, Commands]:
    """Raises ValueError if it is damaged."""
    try:
        fields = json.loads(line)
        if fields["format"] not in _FORMATS:
            raise ValueError("it was written by a later release of gpuselect")
        stored: dict[str, Any] = {"after": {}, "after_any": {}, "requeue": False}
        stored |= Order._field_defaults | fields["order"]

        order = Order(*(stored[name] for name in Order._fields))
        return order, [(job_id, command) for job_id, command in fields["jobs"]]
    except (KeyError, TypeError):
        raise ValueError("its first line is damaged") from None


def id_of(name: str) -> str:
    """The ID of the submission that has this name in the jobs folder."""
    return name.removesuffix(FORMAT_2_SUFFIX)
