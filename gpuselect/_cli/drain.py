"""Take GPUs out of service, now or later. This is for root.

No job is ended and no waiting request fails. A request whose time would run into the drain waits.
It prints the drain's ID, and `gpuselect release ID` ends the drain.

examples:
  gpuselect drain --only 3 --reason "ECC errors"
  gpuselect drain --at "fri 18:00" --for 4h --reason "driver upgrade"
"""

import argparse
import os
from datetime import datetime

from gpuselect._claims.draining import add_drain
from gpuselect._claims.planning import read_contents
from gpuselect._claims.wording import describe_drain, name_holders
from gpuselect._cli import flags, when
from gpuselect._devices.gpu import Gpu, Machine, name_gpus
from gpuselect._errors import NoSuchGpuError, UsageError
from gpuselect._messages import say
from gpuselect._records import Drain
from gpuselect._scheduling.request import parse_selectors, selected
from gpuselect._scheduling.snapshot import claims_inside
from gpuselect._store import clock
from gpuselect._store.container import refuse_if_private
from gpuselect._units import parse_duration

_LONGEST = 366 * 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", action="append", metavar="GPUS", help="these GPUs: 0,2-3 (default: all)"
    )
    parser.add_argument(
        "--at", metavar="WHEN", help='2h, 18:00, "fri 18:00" or "2027-01-08 18:00" (default: now)'
    )
    parser.add_argument(
        "--for", dest="duration", metavar="TIME", help="4h, 2d (default: until it is released)"
    )
    parser.add_argument("--reason", metavar="TEXT", help="shown in status, and to those who wait")


def main(options: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise UsageError(
            "only root can drain GPUs", "use sudo, or keep some with `gpuselect reserve`"
        )
    delay, duration = _read_delay(options.at), _read_duration(options.duration)
    starts, reason = clock.now().plus(delay), flags.read_reason(options.reason)
    site = flags.read_site(options)
    machine = site.backend.read()
    gpus = _read_gpus(options.only, machine)
    if site.backend.is_real:
        refuse_if_private(site.path)
    with site.open(create=True) as folder:
        record = add_drain(folder, machine, gpus, starts, duration, reason)
        claims = claims_inside(None, read_contents(folder, machine).claims)
    print(record.id)
    assert isinstance(record.holder, Drain)
    say(
        f"GPU {name_gpus(gpus)} is drained {describe_drain(record.holder)}; "
        f"end that with `gpuselect release {record.id}`"
    )
    on_them = (each for each in claims if set(each.gpus) & set(record.gpus))
    if staying := [c for c in on_them if not c.ends_by or c.ends_by.seconds_until(starts) < 0]:
        say(f"the work of {name_holders(staying)} goes on, and may last into the drain")
    return 0


def _read_delay(text: str | None) -> float:
    try:
        seconds = 0.0 if text is None else when.seconds_until(text, datetime.now())
    except UsageError as error:
        raise UsageError(f"--at: {error.cause}", error.remedy) from None
    if not -when.SECONDS_LATE < seconds <= _LONGEST:
        raise UsageError(f"--at: {text} is out of range", "give a time within the coming year")
    return max(0.0, seconds)


def _read_duration(text: str | None) -> float | None:
    seconds = None if text is None else parse_duration(text)
    if seconds is not None and not 0 < seconds <= _LONGEST:
        raise UsageError(f"--for: {text} is out of range", "give up to a year, or leave it out")
    return seconds


def _read_gpus(only: list[str] | None, machine: Machine) -> list[Gpu]:
    gpus = [gpu for gpu in machine.gpus if gpu.uuid]
    if not gpus:
        raise NoSuchGpuError(*machine.backend.why_no_gpu())
    if only is None:
        return gpus
    words = parse_selectors(",".join(only))
    if not words or not all(selected([word], gpus) for word in words):
        raise NoSuchGpuError(
            f"--only {','.join(only)} names a GPU that is not here",
            f"choose among {name_gpus(gpus)}",
        )
    return selected(words, gpus)
