"""Odd driver answers, through the real binding."""

import json
import os

import pytest

from tests.standin import Card
from tests.support import GIB, HOLD, MIB, cli, holder, mask_for, output, python, status


@pytest.mark.parametrize("fault", ["lost", "forbidden"])
def test_a_faulty_gpu_spoils_no_other(driver, fault):
    cards = driver([Card(), Card(fault=fault), Card(), Card()]).cards
    assert [(gpu["fault"] or "").split(":")[0] for gpu in status()["gpus"]] == ["", fault, "", ""]
    # CUDA skips the faulty one, so an index would name another card.
    assert mask_for("-g3") == ",".join(cards[index].uuid for index in (0, 2, 3))
    assert mask_for("-g3", "--ids=index") == mask_for("-g3")
    assert mask_for("-g4") == 69


def test_a_gpu_with_no_readings_is_claimable_and_ranks_last(driver):
    driver([Card(unsupported={"memory", "utilization", "processes"}), Card(used=GIB)])
    silent = status()["gpus"][0]
    assert [silent[key] for key in ("memory_free", "memory_total", "utilization")] == [None] * 3
    assert holder().mask == "1"
    assert mask_for() == "0"


def test_a_gpu_of_unknown_size_takes_one_budget_and_no_minimum(driver):
    driver([Card(unsupported={"memory"})])
    assert mask_for("--min-free=1G") == mask_for("--memory=10%") == 69
    holder("--memory=1G")
    assert mask_for("--memory=1G") == 75


def test_an_older_driver_without_version_2_of_memory(driver):
    driver([Card(unsupported={"memory_v2"})])
    gpu = status()["gpus"][0]
    assert (gpu["memory_free"], gpu["memory_reserved"]) == (80 * GIB - 512 * MIB, None)
    assert mask_for("--idle") == "0"


def test_a_version_mismatch_is_neither_no_gpu_nor_busy(driver):
    driver([Card()], init_error=18)
    result = cli("run", "--", "true")
    assert (result.returncode, "differ in version" in result.stderr) == (69, True)
    assert (
        "DriverError"
        in python("import gpuselect as g; g.claim_best_gpu(optional=True).acquire()").stderr
    )


def test_no_driver(driver, claims_dir):
    driver([], init_error=9)
    assert output(python("import gpuselect; print(gpuselect.list_gpus())")) == "[]"
    result = cli("run", "--", "true")
    assert (result.returncode, "no GPU was found" in result.stderr) == (69, True)
    assert not claims_dir.exists()


def test_compute_modes(driver):
    in_use = Card(compute_mode=3, processes=[(os.getpid(), 300 * MIB)])
    cards = driver([in_use, Card(), Card(compute_mode=2)]).cards
    picked = json.loads(output(cli("pick", "--json")))
    reasons = {gpu["index"]: gpu["reason"] for gpu in picked["gpus"]}
    assert picked["chosen"] == [cards[1].uuid]
    assert ("exclusive-process" in reasons[0], reasons[1], "prohibited" in reasons[2]) == (
        True,
        None,
        True,
    )


def test_exclusive_process_mode_takes_one_share(driver):
    driver([Card(compute_mode=3)])
    holder("--memory=1G")
    assert mask_for("--memory=1G") == 75


def test_mig_slices_are_devices_and_their_card_is_not(driver):
    slices = [Card(total=20 * GIB, reserved=0) for _ in range(4)]
    driver([Card(slices=[slices[0], None, *slices[1:]])])
    assert mask_for("--min-free=30GiB") == 69
    assert mask_for("--only=0:2") == slices[1].uuid
    assert [holder().mask for _ in slices] == [each.uuid for each in slices]
    assert mask_for() == 75


def test_reading_and_launching_start_no_cuda_and_import_no_framework(driver):
    standin = driver([Card(), Card(used=9 * GIB)])
    result = cli("run", "--", *HOLD, PYTHONPROFILEIMPORTTIME="1")
    imported = {
        line.rpartition("|")[2].strip().split(".")[0] for line in result.stderr.splitlines()
    }
    assert "pynvml" in imported
    assert not imported & {"cuda", "mpi4py", "numpy", "rich", "torch"}
    # Memory decided, so not even the topology was read.
    assert (output(result), standin.calls()) == ("0", [])


def test_topology_is_read_through_nvml(driver):
    driver([Card(nvlinks={3: 4}, cpus=[0]), Card(pcie={2: 10}), Card(), Card(cpus=[1])])
    first = status()["gpus"][0]
    assert (first["nvlinks"], first["cpus"]) == ({"3": 4}, "0")
    assert [holder("-g2").mask for _ in range(2)] == ["0,3", "1,2"]


@pytest.mark.parametrize("unsupported", [set(), {"fields"}])
def test_nvswitch_links_every_pair(driver, unsupported):
    driver([Card(nvswitch=12, unsupported=unsupported) for _ in range(3)])
    assert status()["gpus"][1]["nvlinks"] == {"0": 12, "2": 12}


def test_verify_passes_over_a_gpu_that_makes_no_context(driver):
    driver([Card(broken="error"), Card(used=GIB)])
    assert (mask_for(), mask_for("--verify")) == ("0", "1")
    assert mask_for("--verify", "-g2") == 69
    assert status()["claims"] == []


def test_slow_cards_are_read_in_threads_and_keep_their_order(driver):
    delays = (7000, 20000, 0, 7000)
    cards = driver([Card(attach_microseconds=delay) for delay in delays]).cards
    assert [gpu["uuid"] for gpu in status()["gpus"]] == [card.uuid for card in cards]
