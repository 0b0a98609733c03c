"""Show past claims: who held what, how long they waited and ran, and their peak memory.

The peak is the most that was seen on any one GPU of the claim. In the totals, a moment on a GPU
counts once, however many inner claims or shares met there.

examples:
  gpuselect history
  gpuselect history --since 7d
  gpuselect history --since 2026-11-01 --json
"""

import argparse
import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from gpuselect._claims.look import visit
from gpuselect._cli.history.totals import totals_by_gpu, totals_by_user
from gpuselect._config import load_settings
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import UsageError
from gpuselect._processes import user_name
from gpuselect._store import history
from gpuselect._store.history import PastClaim
from gpuselect._units import parse_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since", metavar="TIME|DATE", help="only from then on: 12h, 7d, 2026-11-01T14:00"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    since = 0.0 if options.since is None else _parse_since(options.since)
    settings = load_settings(options.machine)
    machine = find_backend(options.backend, settings.machine).read()
    with visit(machine, settings) as (folder, found):
        past = history.read(folder, found.ended) if folder else []
    claims = [claim for claim in past if (claim.ended or claim.started or 0) >= since]
    gpus = {gpu.uuid: gpu for gpu in machine.gpus}
    if options.json:
        print(json.dumps(_document(claims, gpus, since), indent=2))
    elif claims:
        from gpuselect._cli.history.text import print_history

        print_history(claims, gpus, since)
    else:
        print("No claim has ended in that time." if past else "No claim has ended yet.")
    return 0


def _parse_since(text: str) -> float:
    # A date comes first, since 20261101 would also pass for seconds.
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).timestamp()
    try:
        return time.time() - parse_duration(text)
    except UsageError:
        raise UsageError(
            f"--since: {text!r} is no duration or date; write it like 12h, 7d or 2026-11-01"
        ) from None


def _document(claims: Sequence[PastClaim], gpus: Mapping[str, Gpu], since: float) -> dict[str, Any]:
    return {
        "claims": [
            {**claim._asdict(), "user": user_name(claim.uid)}
            | {"waited": claim.waited(), "ran": claim.ran()}
            for claim in claims
        ],
        "users": [
            {"user": user_name(uid), **total._asdict()}
            for uid, total in totals_by_user(claims, since).items()
        ],
        "gpus": [
            {"uuid": uuid, "index": gpus[uuid].index if uuid in gpus else None, **total._asdict()}
            for uuid, total in totals_by_gpu(claims, since).items()
        ],
    }
