"""Check the driver, the GPUs, the environment and the claims folder, and give remedies.

It exits with 1 if it finds a fault; warnings alone leave the status 0. It changes nothing.

examples:
  gpuselect doctor
  srun gpuselect doctor
  gpuselect doctor --json
"""

import argparse
import json
import shutil
import sys
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator

from gpuselect._config import described_machine
from gpuselect._devices.backend import Backend, find_backend
from gpuselect._errors import Finding, GpuSelectError, fault
from gpuselect._messages import plural, printable

_PATIENCE = 60
_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}
_INDENT = 19


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    machine = described_machine() if options.machine is None else options.machine
    found: dict[Finding, str] = {}
    for topic, finding in _findings(find_backend(options.backend, machine)):
        # If the driver is broken, several checks report the same fault. Show it only once.
        if finding not in found:
            found[finding] = topic
            if not options.json:
                _show(topic, finding)
    levels = [finding.level for finding in found]
    if options.json:
        findings = [{"check": topic, **finding._asdict()} for finding, topic in found.items()]
        print(json.dumps({"findings": findings}, indent=2))
    else:
        print("\n" + ", ".join(plural(levels.count(each), each) for each in ("fault", "warning")))
    return 1 if "fault" in levels else 0


def _findings(backend: Backend) -> Iterator[tuple[str, Finding]]:
    from gpuselect._cli.doctor import launch, pausing, rules, site, sweeps

    checks = backend.checks(backend) | {
        "claim": lambda: site.check_stale_mask(backend),
        "launcher": launch.check_launcher,
        "mpi": launch.check_mpi,
        "config": site.check_configuration,
        "exclude": lambda: site.check_exclusions(backend),
        "folder": lambda: site.check_folder(backend),
        "limits": lambda: rules.check_claims(backend),
        "pausing": lambda: pausing.check_paused_jobs(backend),
        "jobs": sweeps.check_submitted_jobs,
    }
    for topic, check in checks.items():
        yield from ((topic, finding) for finding in _run(topic, check))


def _run(topic: str, check: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """A check that fails, or hangs in a driver or a mount, must not hide the others."""
    findings: list[Finding] = []

    def collect() -> None:
        try:
            for finding in check():
                findings.append(finding)
        except GpuSelectError as error:
            findings.append(fault(error.cause, error.remedy))
        except Exception as error:
            findings.append(
                fault(f"the check failed: {error!r}", "reinstall gpuselect and what it requires")
            )

    thread = threading.Thread(target=collect, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    if thread.is_alive():
        text = f"the {topic} check got no answer within {_PATIENCE} s"
        return [*findings, fault(text, "look in `dmesg` for a hung driver or mount")]
    return findings


def _show(topic: str, finding: Finding) -> None:
    from rich.text import Text

    from gpuselect._tables import console, render

    width = max(40, shutil.get_terminal_size().columns if sys.stdout.isatty() else 80) - _INDENT
    paragraphs = [finding.text, *([f"Remedy: {finding.remedy}"] if finding.remedy else [])]
    lines = (
        line
        for paragraph in map(printable, paragraphs)
        for line in textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
    )
    level = (f"{finding.level:9}", _STYLES[finding.level])
    text = Text.assemble(level, f"{topic:10}", f"\n{'':{_INDENT}}".join(lines))
    print(*render(console(), [text]), sep="\n", flush=True)
