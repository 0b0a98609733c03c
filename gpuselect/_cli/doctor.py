"""`gpuselect doctor`, and the checks that belong to no back end."""

import argparse
import grp
import json
import os
import pwd
import shlex
import shutil
import stat
import subprocess
import sys
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpuselect._base import config, proc
from gpuselect._base.errors import (
    DriverError,
    Finding,
    GpuSelectError,
    UsageError,
    fault,
    ok,
    warning,
)
from gpuselect._base.helpers import ask_child
from gpuselect._base.messages import plural, printable
from gpuselect._base.records import Process
from gpuselect._base.settings import Limits, Settings
from gpuselect._base.units import format_duration, format_size
from gpuselect._claims import fence, wording
from gpuselect._claims.launchers import detect_rank
from gpuselect._claims.site import Site
from gpuselect._cli.flags import Subcommand
from gpuselect._cli.overview import read_overview
from gpuselect._cli.tables import console, render
from gpuselect._devices.backend import Backend, find_backend
from gpuselect._devices.gpu import name_gpus
from gpuselect._scheduling.request import never_offered, selects
from gpuselect._store.folder import Folder, FolderLockedError, explain_failures, folder_path
from gpuselect._store.privacy import container_notice, mount_of, refuse_if_private
from gpuselect._store.scan import lost_records, scan
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.wake import threat_of_slurm

_DOCTOR_HELP = """\
Check the driver, the GPUs, the environment and the claims folder, and give remedies.

It exits with 1 if it finds a fault; warnings alone leave the status 0. It changes nothing.

examples:
  gpuselect doctor
  srun gpuselect doctor
  gpuselect doctor --json
"""

_PATIENCE = 60
_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}
_INDENT = 19


def _add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _doctor_command(options: argparse.Namespace) -> int:
    machine = config.described_machine() if options.machine is None else options.machine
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
    checks = backend.checks(backend) | {
        "claim": lambda: check_stale_mask(backend),
        "launcher": check_launcher,
        "mpi": check_mpi,
        "config": check_configuration,
        "exclude": lambda: check_exclusions(backend),
        "folder": lambda: check_folder(backend),
        "limits": lambda: check_claims(backend),
        "pausing": lambda: check_paused_jobs(backend),
        "jobs": check_submitted_jobs,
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


# Checks of the launcher's variables, and of MPI.

_SECONDS_FOR_MPI = 20


def check_launcher() -> Iterator[Finding]:
    rank = detect_rank(os.environ)
    if rank is None:
        yield ok("no launcher's variables are set")
        return
    launcher = rank.launcher
    who = f"this process is local rank {rank.local_rank} under {launcher.name}"
    stale = f"if no launcher started it, unset {launcher.local_rank}"
    if rank.local_size is None:
        yield warning(
            f"{who}, which does not say how many ranks this node has",
            f"give `gpuselect bind` --local-size; {stale}",
        )
    elif rank.local_rank >= rank.local_size:
        yield fault(f"{who}, but this node has only {plural(rank.local_size, 'rank')}", stale)
    else:
        yield ok(f"{who}, one of {rank.local_size} on this node; {stale}")


def check_mpi() -> Iterator[Finding]:
    mpirun = shutil.which("mpirun") or shutil.which("mpiexec")
    if mpirun is None:
        yield ok("no mpirun is on PATH; only `gpuselect mpirun` needs one")
        return
    try:
        version = subprocess.check_output(
            [mpirun, "--version"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_SECONDS_FOR_MPI,
        )
    except (OSError, subprocess.SubprocessError):
        yield fault(f"`{mpirun} --version` fails", "load your MPI module, or reinstall MPI")
        return
    yield ok(f"{mpirun}: {_first_line(version)}")
    if find_spec("mpi4py"):
        yield _check_mpi4py(version)


def _check_mpi4py(launcher_version: str) -> Finding:
    remedy = "load the MPI that mpirun belongs to, and reinstall mpi4py"
    try:
        library = ask_child(mpi_library_version, timeout=_SECONDS_FOR_MPI)
    except DriverError as error:
        return warning(f"mpi4py cannot load MPI: {error}", remedy)
    if _is_open_mpi(library) != _is_open_mpi(launcher_version):
        return warning(
            f"mpi4py uses {_first_line(library)}, which is not mpirun's MPI, "
            "so each rank may take itself for the only one",
            remedy,
        )
    return ok(f"mpi4py uses {_first_line(library)}")


def mpi_library_version() -> str:
    """Runs in a child process. It does not initialise MPI, which a rank may do only once."""
    import_module("mpi4py").rc.initialize = False
    return str(import_module("mpi4py.MPI").Get_library_version())


def _is_open_mpi(version: str) -> bool:
    """All that is not Open MPI counts as MPICH, whose relatives go by too many names to list."""
    return any(name in version for name in ("Open MPI", "OpenRTE", "Spectrum MPI"))


def _first_line(text: str) -> str:
    return " ".join(text.strip().partition("\n")[0].partition(",")[0].split())


# Checks of the configuration file and the claims folder.

_DIR_VARIABLE = "GPUSELECT_DIR"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "fuse.sshfs")
# A claim holds the lock for milliseconds.
_LOCK_PATIENCE = 1.0


def check_configuration() -> Iterator[Finding]:
    settings, path = config.load_settings(), config.config_file()
    exists = os.path.exists(path)
    source = path if exists else f"there is no {path}"
    threshold = format_size(settings.threshold)
    yield ok(f"{source}: policy {settings.policy}, threshold {threshold}, queue {settings.queue}")
    yield from check_limits()
    for unknown in config.unknown_key_warnings():
        yield warning(*unknown)
    if exists and not os.stat(path).st_mode & stat.S_IROTH:
        yield warning(f"other users cannot read {path}", f"run `chmod 644 {shlex.quote(path)}`")


def check_stale_mask(backend: Backend) -> Iterator[Finding]:
    if fence.VARIABLE not in os.environ:
        return
    with Site(config.load_settings(), backend).visit() as (folder, contents):
        meant = fence.without_stale_masks(os.environ, folder, contents) if folder else os.environ
    stale = sorted(fence.differences(os.environ, meant).keys() - {fence.VARIABLE})
    if stale:
        yield warning(
            f"this shell still has {', '.join(stale)} from a claim that has ended. New claims "
            "ignore that, but a program started without a claim may land on someone else's GPU",
            "start jobs with `gpuselect run`, or open a shell that did not inherit the claim",
        )


def check_exclusions(backend: Backend) -> Iterator[Finding]:
    words = never_offered(config.load_settings())
    gpus = backend.read().gpus if words else ()
    if unmatched := [word for word in words if not any(selects(word, gpu) for gpu in gpus)]:
        # The GPU that the administrator meant to keep out of use is being handed out.
        yield fault(
            f"exclude names {','.join(unmatched)}, which is no GPU here",
            f"in {config.config_file()}, give indices or UUIDs from `nvidia-smi -L`",
        )
    elif words:
        yield ok(f"never offered: GPU {','.join(words)}")


def check_folder(backend: Backend) -> Iterator[Finding]:
    try:
        settings = config.load_settings()
    except UsageError:
        # The configuration's own check reports that.
        settings = Settings(os.environ.get(_DIR_VARIABLE) or Settings().dir)
    path = folder_path(settings, backend.subfolder)
    if (kind := mount_of(path).kind).startswith(_NETWORK_FILE_SYSTEMS):
        yield fault(
            f"{path} is on {kind}, where locks are unreliable and other machines' claims mix in",
            f'set dir to a local folder, such as "/var/tmp/gpuselect", in {config.config_file()}',
        )
    if backend.is_real:
        yield from _check_privacy(path)
    with explain_failures(path):
        yield from _check_sharing(path)
        if os.path.lexists(path):
            with Folder(path) as folder:
                yield _check_use(folder, path)
                for record in lost_records(folder, scan(folder)):
                    yield warning(*wording.lost_record_warning(record))
        else:
            yield _check_creation(path)


def _check_privacy(path: str) -> Iterator[Finding]:
    try:
        refuse_if_private(path)
    except UsageError as error:
        yield fault(error.cause, error.remedy)
    else:
        if notice := container_notice(path):
            yield warning(*notice)


def _check_sharing(path: str) -> Iterator[Finding]:
    folder = Path(path).resolve()
    # A folder in GPUSELECT_DIR may be private on purpose, but the site's must work for everyone.
    report = warning if os.environ.get(_DIR_VARIABLE) else fault
    for parent in folder.parents:
        if parent.exists() and not parent.stat().st_mode & (stat.S_IXOTH | stat.S_IXGRP):
            yield report(
                f"other users cannot reach {path}, because {parent} is closed to them",
                f"use a folder that everyone can reach, such as {Settings().dir}",
            )
            return
    if not folder.is_dir():
        return
    mode = stat.S_IMODE(folder.stat().st_mode)
    remedy = f"run `chmod 1777 {shlex.quote(path)}` as its owner or root"
    if mode & stat.S_IRWXO != stat.S_IRWXO:
        by_group = mode & stat.S_IRWXG == stat.S_IRWXG
        yield (warning if by_group else report)(
            f"{path} has mode {mode:o}, so not every user can claim", remedy
        )
    elif not mode & stat.S_ISVTX:
        yield warning(f"{path} is not sticky, so users can delete each other's claims", remedy)


def _check_creation(path: str) -> Finding:
    parent = next(parent for parent in Path(path).parents if parent.exists())
    if parent.is_dir() and os.access(parent, os.W_OK | os.X_OK):
        return ok(f"{path} will be made by the first claim")
    return fault(
        f"{path} does not exist, and cannot be made in {parent}",
        f"run `install -d -m 1777 {shlex.quote(path)}` as root, or choose another folder",
    )


def _check_use(folder: Folder, path: str) -> Finding:
    name = f"doctor-{os.urandom(4).hex()}"
    try:
        with open(folder.create(name), "wb") as trial:
            trial.write(b"\n")
    finally:
        folder.remove(name)
    try:
        with folder.lock(_LOCK_PATIENCE):
            return ok(f"{path} can be written and locked")
    except FolderLockedError:
        return _locked(path, folder.lock_holder())


def _locked(path: str, holder: Process | None) -> Finding:
    if holder is None:
        return fault(
            f"{path} is locked by a process that cannot be seen from here, so nobody can claim",
            "find it with `lslocks` on the host, and resume or end it",
        )
    uid = proc.owner(holder.pid)
    who = f"process {holder.pid}" + ("" if uid is None else f" of {proc.user_name(uid)}")
    if proc.is_stopped(holder):
        return fault(
            f"{path} is locked by {who}, which is stopped, so nobody can claim",
            f"resume it with `kill -CONT {holder.pid}`, or end it",
        )
    return fault(f"{path} is locked by {who}, so nobody can claim", "if that lasts, end it")


# Checks of the site's limits: whether they make sense, and who is past them.


def check_limits() -> Iterator[Finding]:
    settings = config.load_settings()
    rules, unset = settings.rules, Limits()._asdict()
    everyone = {key: each for key, each in rules.everyone._asdict().items() if each != unset[key]}
    if everyone:
        yield ok(f"limits: {_describe(everyone)}")
    applied = {"": rules.everyone}
    kinds = (("group", rules.groups, grp.getgrnam), ("user", rules.users, pwd.getpwnam))
    for kind, sections, look_up in kinds:
        for name, values in sections.items():
            yield ok(f"limits for {kind} {name}: {_describe(values)}")
            if "time" in values:
                applied[f" for {kind} {name}"] = rules.everyone._replace(**values)
            if not _exists(name, look_up):
                yield warning(
                    f"there is no {kind} {name!r}, so its limits bind nobody",
                    f"correct the name in {settings.file}",
                )
    for whom, limits in applied.items():
        if limits.time and limits.reservation is None and limits.reservation_total is None:
            yield warning(
                f"time is limited{whom} but reservations are not, so one can keep GPUs for ever",
                f'set reservation_total in {settings.file}, or reservation = "0s" to turn them off',
            )
            break


def _describe(values: Mapping[str, Any]) -> str:
    def word(key: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or "unlimited"
        return f"{value:g}" if key == "gpus_per_user" else format_duration(value)

    return ", ".join(f"{key} {word(key, value)}" for key, value in values.items())


def _exists(name: str, look_up: Callable[[str], object]) -> bool:
    try:
        return name.isdecimal() or bool(look_up(name))
    except (KeyError, ValueError):
        return False


def check_claims(backend: Backend) -> Iterator[Finding]:
    overview = read_overview(Site(config.load_settings(), backend))
    for record, drain in overview.drains():
        gpus = name_gpus(gpu for gpu in overview.machine.gpus if gpu.uuid in record.gpus)
        yield ok(f"drain {record.id}: GPU {gpus} {wording.describe_drain(drain)}")
    for holding in overview.holdings:
        record = holding.record
        faults = [f"over the site's limit ({each})" for each in holding.broken_limits]
        if holding.flags()["overdue"]:
            faults.append(f"overdue by {format_duration(holding.seconds_overdue)}")
        if holding.flags()["over_budget"]:
            budget, used = format_size(record.largest_budget()), format_size(holding.most_used())
            faults.append(f"over its budget of {budget} with {used}")
        if faults:
            yield warning(
                f"claim {record.id} of {wording.name_holder(record)} is {' and '.join(faults)}",
                f"ask its owner, or as root run `gpuselect cancel {record.id} --reason TEXT`",
            )


# Checks of paused and submitted jobs.


def check_paused_jobs(backend: Backend) -> Iterator[Finding]:
    with Site(config.load_settings(), backend).visit() as (_, contents):
        for claim in (*contents.claims, *contents.paused):
            if trouble := wording.pause_trouble(claim):
                level = fault if claim.pause and claim.pause.step else warning
                text = f"claim {claim.id} of {wording.name_holder(claim)}: {trouble.cause}"
                yield level(text, f"its owner should run `{trouble.remedy}`")


def check_submitted_jobs() -> Iterator[Finding]:
    if threat := threat_of_slurm():
        yield warning(*threat)
    with own_folder() as folder:
        submissions = filter(None, map(folder.open, folder.unfinished()))
        troubles = {each.trouble for each in submissions if each.trouble and each.queued}
    for trouble in troubles:
        yield warning(f"your submitted jobs cannot start: {trouble}", "they go on by themselves")


SUBCOMMANDS = {"doctor": Subcommand(_DOCTOR_HELP, _add_doctor_arguments, _doctor_command)}
