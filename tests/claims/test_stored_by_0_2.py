"""The keys and files that release 0.2 added to format 1. These files never change."""

import fcntl
import json
import shutil
from pathlib import Path

import pytest

from gpuselect._store import notes
from gpuselect._store.folder import Folder
from gpuselect._store.format import decode_waiter
from gpuselect._store.scan import scan
from tests.support import GIB, cli, mask_for, output, status

STORED = Path(__file__).with_name("format-1-of-0.2")


@pytest.fixture(autouse=True)
def folder(one_gpu, claims_dir):
    return shutil.copytree(STORED, claims_dir / "described")


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_reservation_still_holds(folder, is_damaged):
    if is_damaged:
        (folder / "666db3e9.claim").write_text("{")
    (claim,) = status()["claims"]
    assert (claim["id"], claim["expires"]) == ("666db3e9", pytest.approx(32503680000, abs=60))
    assert mask_for() == 75


def test_a_time_limit_is_kept(folder):
    with open(folder / "9cd873f3.claim") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        claim = status()["claims"][1]
    assert (claim["label"], claim["memory"]) == ("timed", 4 * GIB)
    assert claim["ends_by"] - claim["started"] == pytest.approx(7200, abs=1)


def test_history_opens_whole_with_its_totals():
    history = json.loads(output(cli("history", "--json")))
    assert [claim["label"] for claim in history["claims"]] == ["grid", "grid", "grid", "timed"]
    # The last claim was never seen to end, so it counts until it was last seen alive.
    assert history["claims"][3]["ended"] == 1798277287.5704656
    assert history["gpus"][0]["exclusive_seconds"] == 7200
    assert history["rows_missing_before"] == 1798207200


def test_a_waiters_terms_are_understood():
    (path,) = STORED.glob("*.wait")
    waiter = decode_waiter(path.read_bytes(), "dcde51e2", 0, 1)
    assert (waiter.terms.priority, waiter.terms.enforced_time) == (5, 1800)


def test_recent_use_is_understood(folder):
    # The file counts only if it is named after its owner.
    uid = (folder / "recent-0.json").stat().st_uid
    name = (folder / "recent-0.json").rename(folder / f"recent-{uid}.json").name
    with Folder(str(folder)) as opened:
        use = notes.read_recent_use(opened, [name])[uid]
    assert (use.gpu_seconds, len(use.starts)) == (0.0019183555955805574, 3)


def test_a_paused_claim_is_understood(folder):
    shutil.copytree(STORED.with_name("paused-by-0.2"), folder, dirs_exist_ok=True)
    (path,) = folder.glob("*.paused")
    with open(path) as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        (claim,) = (each for each in status()["claims"] if each["id"] == path.stem)
        with Folder(str(folder)) as opened:
            (paused,) = scan(opened).paused
    assert (claim["state"], claim["label"], claim["ends_by"]) == ("paused", "held", None)
    assert (paused.pause.resumed_by, len(paused.pause.pauses)) == ("owner", 1)
    assert paused.pauses[0] == paused.pause.pauses[0]
