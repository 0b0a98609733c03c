"""The default claims folder, on a machine whose reboot empties /tmp."""

import json
import shutil
from pathlib import Path

import pytest

from tests.accounts import needs_root
from tests.support import output, run

pytestmark = needs_root
STORED = Path(__file__).parents[1] / "stored-by-0.3"
PRELUDE = f"""
    set -e
    # The project itself may lie in one of the folders that are about to be hidden.
    cd {Path(__file__).parents[2]}; project=$PWD
    reboot() {{
        mount -t tmpfs none /tmp
        mkdir -p "$project"; mount --no-canonicalize --rbind . "$project"
    }}
    mount -t tmpfs none /var/tmp; reboot
    as_alice() {{ python tests/other_user.py 61001 "$@"; }}
    mask() {{ gpuselect run --timeout 0 "$@" -- printenv CUDA_VISIBLE_DEVICES || echo busy; }}
"""


@pytest.fixture
def script(in_namespaces, machine):
    if not shutil.which("mount"):
        pytest.skip("mount is not installed")
    machine("polaris")
    variables = {"GPUSELECT_DIR": None, "GPUSELECT_CONFIG": "/dev/null"}
    return lambda text: output(run(*in_namespaces, "sh", "-c", PRELUDE + text, **variables))


def test_drains_and_reservations_outlast_it_until_they_are_released(script):
    shown = script("""
        drain=$(gpuselect drain --only 0 --reason "ECC errors")
        as_alice reserve --for 1h --only 1 >/dev/null
        eval "$(gpuselect reserve --for 1h --only 2)"; eval "$(gpuselect release)"
        reboot
        gpuselect status --json | tr -d '\\n'; echo
        as_alice run --timeout 0 -g 2 -- printenv CUDA_VISIBLE_DEVICES
        mask --only 0,1; mask
        ls /tmp/gpuselect/described/*.reserved | wc -l
        gpuselect release $drain; reboot; mask --only 0,1
    """).splitlines()
    status = json.loads(shown[0])
    assert [each["reason"] for each in status["drains"]] == ["ECC errors"]
    assert [each["user"] for each in status["claims"]] == ["61001"]
    # Each owner's claim has put their record back, for earlier releases to see.
    assert shown[1:] == ["2,3", "busy", "2", "2", "0"]


def test_a_reservation_that_an_earlier_release_has_ended_stays_ended(script):
    assert script("""
        gpuselect reserve --for 1h -g 4 >/dev/null
        rm /tmp/gpuselect/described/*.claim /tmp/gpuselect/described/*.reserved
        mask; reboot; mask
    """).split() == ["0", "0"]


def test_history_outlasts_it_and_is_counted_once(script):
    shown = script(f"""
        claim() {{ python -c "import gpuselect
for _ in range(2):
    with gpuselect.claim_best_gpu(label='$1'): pass"; }}
        show() {{ gpuselect history --json | tr -d '\\n'; echo; }}
        mkdir -pm 1777 /tmp/gpuselect/described
        cp {STORED}/claims/history* /tmp/gpuselect/described
        claim first; show; reboot; show; claim second; reboot; claim third; show
    """)
    before, after, later = map(json.loads, shown.splitlines())
    assert before == after
    labels = [each["label"] for each in later["claims"]]
    assert sorted(labels) == sorted(
        [*(c["label"] for c in before["claims"]), *["second", "third"] * 2]
    )
    assert [each["users"][0]["claims"] for each in (before, later)] == [51, 55]
