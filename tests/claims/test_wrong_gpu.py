"""Ways in which a job once landed on a GPU that it should not have had, or missed one it could."""

import os
import sys
import time
from pathlib import Path

import pytest

from tests.standin import Card
from tests.support import (
    GIB,
    HOLD,
    MIB,
    Job,
    cli,
    holder,
    mask_for,
    output,
    request_job,
    run,
    status,
    waiter,
)


def environment_inside(*request, **environment):
    """What a tmux server keeps if it is started inside a claim. That claim has ended since."""
    lines = output(cli("run", *request, "env", **environment)).splitlines()
    pairs = (line.partition("=") for line in lines)
    return {
        name: value for name, _, value in pairs if name.startswith(("CUDA_", "GPUSELECT_", "XLA_"))
    }


def test_an_ended_claims_mask_gives_way_to_the_one_before_and_no_further(machine):
    machine("dgx-a100")
    nested = ["-g2", "--", "gpuselect", "run", "--"]
    left_over = environment_inside(*nested, CUDA_VISIBLE_DEVICES="4,5,6")
    assert left_over["CUDA_VISIBLE_DEVICES"] == "4"
    assert [mask_for(f"-g{count}", **left_over) for count in (3, 4)] == ["4,5,6", 69]


def test_an_ended_claims_budget_does_not_limit_later_jobs(machine):
    machine("polaris")
    left_over = environment_inside("--memory=10G", "--") | {"CUPY_GPU_MEMORY_LIMIT": "7"}
    show = "echo ${XLA_PYTHON_CLIENT_MEM_FRACTION-no} ${GPUSELECT_MEMORY_FRACTION-no}"
    show += " $CUPY_GPU_MEMORY_LIMIT"
    code = f"import gpuselect, os\nwith gpuselect.claim_best_gpu(): os.system({show!r})"
    results = (
        cli("run", "--", "sh", "-c", show, **left_over),
        run("sh", "-c", f'eval "$(gpuselect env)"; {show}', **left_over),
        run(sys.executable, "-c", code, **left_over),
    )
    assert list(map(output, results)) == ["no no 7"] * 3
    assert "a claim that has ended" in cli("doctor", "--json", **left_over).stdout


@pytest.mark.parametrize(
    "change",
    [{"CUDA_VISIBLE_DEVICES": "1"}, {"SLURM_JOB_ID": "7"}, {"GPUSELECT_DIR": "other"}],
    ids=["set by the user", "set by a scheduler", "another claims folder"],
)
def test_a_mask_that_may_be_meant_stays(machine, change, tmp_path):
    machine("dgx-a100")
    assert mask_for("-g2", cwd=tmp_path, **environment_inside("--") | change) == 69


def test_a_wait_that_a_mask_causes_says_so(machine):
    machine("polaris")
    holder()
    assert "GPU 1-3, but CUDA_VISIBLE_DEVICES hides" in waiter(CUDA_VISIBLE_DEVICES="0").notice


def test_a_waiter_heeds_an_exclusion_made_while_it_waits(machine):
    machine("polaris")
    first, rest = holder("--only=0"), holder("-g3")
    patient = waiter()
    Path(os.environ["GPUSELECT_CONFIG"]).write_text('exclude = ["0"]')
    first.finish()
    patient.says("GPU 1-3: held by")
    rest.finish()
    assert patient.line() == "1"


def test_digits_can_be_the_start_of_a_uuid_and_an_exclusion_of_nothing_is_refused(driver):
    driver([Card(uuid="GPU-01234567-0000-0000-0000-000000000000"), Card()])
    assert [mask_for(f"--exclude={prefix}") for prefix in ("0123", "01234", "012345")] == ["1"] * 3
    refused = cli("run", "--exclude=0,9", "--", "true")
    assert (refused.returncode, "exclude names 9, which is no GPU" in refused.stderr) == (69, True)


def test_an_exclusive_claim_beside_a_stranger_is_told(driver):
    driver([Card(processes=[(os.getpid(), 30 * GIB)], utilization=90), Card()])
    said = cli("run", "--only=0", "--", "true").stderr
    assert [each in said for each in ("30.0 GiB", "90%", "--idle")] == [True] * 3
    assert cli("run", "--only=1", "--", "true").stderr == ""


@pytest.mark.parametrize(
    "stranger",
    [
        {"processes": [(os.getpid(), 39 * GIB)]},
        {"processes": [(os.getpid(), 600 * MIB)], "utilization": 90},
        {"used": 39 * GIB},
    ],
    ids=["large", "small and busy", "in another container"],
)
def test_a_request_waits_for_a_clean_gpu_unless_it_says_what_it_needs(driver, stranger):
    driver([Card(**stranger), Card()])
    first = holder()
    assert (first.mask, mask_for("--min-free=30G"), mask_for("--memory=30G")) == ("1", "0", "0")
    patient = request_job()
    patient.says("to share GPU 0 instead, say what you need with --min-free or --memory")
    first.finish()
    assert patient.line() == "1"


def test_where_too_few_gpus_are_clean_the_emptiest_are_taken(driver):
    driver([Card(processes=[(os.getpid(), size * GIB)]) for size in (30, 10, 20)] + [Card()])
    assert mask_for("-g2") == "1,3"
    assert [holder("--only=0-2").mask for _ in range(2)] == ["1", "2"]


def test_a_desktop_and_idle_contexts_keep_nobody_out(driver):
    contexts = [(Job("cat").pid, 900 * MIB) for _ in range(2)]
    driver([Card(), Card(processes=contexts, graphics=[(1, 3 * GIB)], utilization=30)])
    assert [holder("--timeout=0").mask for _ in range(2)] == ["0", "1"]


def test_a_forgotten_described_machine_puts_no_job_on_a_real_gpu(driver, machine):
    driver([Card(), Card()])
    machine("polaris")
    code = """
import concurrent.futures, gpuselect
from gpuselect._devices.nvidia import cuda
claim = gpuselect.claim_best_gpu()
print(type(concurrent.futures.ThreadPoolExecutor().submit(claim.acquire).exception()).__name__)
with claim as gpu: print(gpu.index, cuda.visible_devices())
"""
    for start, index in (([], 0), (["gpuselect", "run", "--only=1", "--"], 1)):
        assert output(run(*start, sys.executable, "-c", code)) == f"UsageError\n{index} []"


def test_people_can_reserve_the_gpu_that_they_already_use(driver):
    driver([Card(processes=[(Job("cat").pid, 70 * GIB)], utilization=90)])
    assert mask_for() == 75
    output(cli("reserve", "--for=1h", "--timeout=0"))
    (claim,) = status()["claims"]
    assert (claim["memory_used"], claim["idle"]) == (70 * GIB, False)


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "kind": "reser'])
def test_a_damaged_reservation_keeps_its_gpu_until_it_is_released(one_gpu, claims_dir, content):
    output(cli("reserve", "--for=1h"))
    (path,) = claims_dir.glob("**/*.claim")
    path.write_bytes(content)
    assert mask_for() == 75
    assert status()["claims"][0]["expires"] == pytest.approx(time.time() + 3600, abs=90)
    output(cli("release", path.stem))
    assert mask_for() == "0"


def test_a_damaged_record_that_names_no_gpu_is_told(one_gpu, claims_dir):
    output(cli("reserve", "--for=1h"))
    for path in claims_dir.glob("**/*.reserved"):
        path.unlink()
    (path,) = claims_dir.glob("**/*.claim")
    path.write_bytes(b"")
    assert f"{path} is damaged" in cli("run", "--", "true").stderr


def test_extend_moves_a_reservations_end_either_way(one_gpu):
    output(cli("reserve", "--for=1h"))
    reservation_id = status()["claims"][0]["id"]
    output(cli("reserve", "--extend", reservation_id[:4], "--for=2h"))
    assert status()["claims"][0]["expires"] == pytest.approx(time.time() + 7200, abs=90)
    patient = waiter()
    output(cli("reserve", "--extend", reservation_id, "--for=1ms"))
    assert patient.line() == "0"
    refused = cli("reserve", "--extend", status()["claims"][0]["id"], "--for=1h")
    assert (refused.returncode, "not a reservation" in refused.stderr) == (2, True)


def test_an_inner_claim_does_not_wait_for_its_own_job_whose_record_is_gone(one_gpu, claims_dir):
    script = f"rm {claims_dir}/described/*.claim; gpuselect run --timeout 0 -- echo inside"
    assert output(cli("run", "--", "sh", "-c", script)) == "inside"


def test_a_queued_job_outlasts_a_full_disk(driver, claims_dir, in_namespaces):
    # It waits for memory, because the end of a claim would free some of the disk.
    gpus = driver([Card(used=70 * GIB)])
    claims_dir.mkdir()
    script = f"""
        mount -t tmpfs -o size=64k none {claims_dir}
        gpuselect run --min-free 20G -- echo started &
        read _; cat /dev/zero >{claims_dir}/ballast 2>/dev/null; echo filled
        read _; rm {claims_dir}/ballast; wait
    """
    job = Job(*in_namespaces, "sh", "-c", script)
    job.says("waiting for")
    job.tell()
    assert job.line() == "filled"
    gpus.cards[0].used = 0
    gpus.save()
    job.says("is full")
    job.tell()
    assert job.line() == "started"


def test_a_relative_site_file_survives_a_change_of_folder(one_gpu, tmp_path):
    script = 'eval "$(gpuselect env)"; cd /; gpuselect run -- "$@"'
    shown = run("bash", "-c", script, "-", *HOLD, cwd=tmp_path, GPUSELECT_CONFIG="site.toml")
    assert output(shown) == "0"


def test_a_driver_that_lacks_a_recent_call_still_serves(driver):
    driver([Card(unsupported={"mps_list"})])
    assert mask_for() == "0"


def test_a_waiter_does_not_take_a_card_that_failed_under_the_job_before(driver):
    standin = driver([Card(), Card()])
    first, second, patient = holder(), holder(), waiter()
    standin.cards[0].recovery_action = 1
    standin.save()
    first.finish()
    patient.says("): GPU 1: held by")
    second.finish()
    assert patient.line() == standin.cards[1].uuid
