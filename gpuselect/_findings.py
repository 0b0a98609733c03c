"""What a check of `gpuselect doctor` has found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "fault"]
    text: str
    remedy: str | None = None


def ok(text: str) -> Finding:
    return Finding("ok", text)


def warning(text: str, remedy: str) -> Finding:
    return Finding("warning", text, remedy)


def fault(text: str, remedy: str) -> Finding:
    return Finding("fault", text, remedy)


def cause_and_remedy(message: str) -> tuple[str, str]:
    """The two halves of one of gpuselect's own messages."""
    cause, _, remedy = message.rpartition("; ")
    return (cause, remedy) if cause else (message, "mend that, and run this again")
