"""What format 1 stored before a reboot. These files never change; a new format adds its own."""

import fcntl
import json
import shutil
from pathlib import Path

import pytest

from gpuselect._base.records import Requirements
from gpuselect._base.units import Percent
from gpuselect._store.format import decode_waiter
from tests.support import GIB, cli, mask_for, output, status

STORED = Path(__file__).with_name("format-1")


@pytest.fixture(autouse=True)
def folder(one_gpu, claims_dir):
    return shutil.copytree(STORED, claims_dir / "described")


def test_a_reservation_still_holds():
    (claim,) = status()["claims"]
    assert (claim["id"], claim["memory"], claim["label"]) == ("1d2535bb", 10 * GIB, "notebook")
    assert [mask_for(*request) for request in ([], ["--memory=14G"])] == [75, "0"]
    assert mask_for("--reservation=1d2535bb") == "0"


def test_a_locked_claim_still_holds(folder):
    with open(folder / "925d87b0.claim") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        claim = status()["claims"][1]
    assert (claim["pid"], claim["memory"], claim["outer"]) == (10108, 4 * GIB, "1d2535bb")


def test_history_opens_whole():
    claims = json.loads(output(cli("history", "--json")))["claims"]
    assert [(each["label"], each["ended"], each["memory_peak"]) for each in claims] == [
        ("earlier", 1798225200.5, GIB),
        ("sweep", None, None),
    ]


def test_a_waiters_need_is_understood():
    record = decode_waiter((STORED / "1-4ac72089.wait").read_bytes(), "4ac72089", 0, 1)
    assert record.requires == Requirements(1, ("GPU-1",), threshold=Percent(50))
