"""Containers that mount one claims folder, each with its own PIDs and GPU numbers."""

import os

import pytest

from tests.standin import Card, Driver
from tests.support import GIB, HOLD, Job, holder, mask_for, output, run, status, waiter

SHOW_AND_HOLD = 'echo "$CUDA_VISIBLE_DEVICES"; read _'
CLOSES_ITS_FILES = "import os; os.closerange(3, 1000); print(0, flush=True); input()"
WAYS_TO_HOLD = {
    "run": f"gpuselect run -- sh -c '{SHOW_AND_HOLD}'",
    "the hook": f'eval "$(gpuselect env)"; {SHOW_AND_HOLD}',
    "closed files": f'gpuselect run -- python -c "{CLOSES_ITS_FILES}"',
}


def test_claims_go_by_uuid_whatever_the_numbers(standin_libraries, tmp_path, in_namespaces):
    def container(name, *cards):
        shown = Driver(standin_libraries, tmp_path / name, list(cards)).environment
        request = ("run", f"--only={len(cards) - 1}", "--", *HOLD)
        return Job(*in_namespaces, "gpuselect", *request, **shown)

    a, b = Card(), Card()
    first, second = container("first", a), container("second", b)
    assert (first.line(), second.line()) == ("0", "0")
    third = container("third", a, b)
    third.says("waiting for")
    second.finish()
    assert third.line() == "1"


@pytest.mark.parametrize("script", WAYS_TO_HOLD.values(), ids=WAYS_TO_HOLD)
def test_a_containers_claim_is_seen_outside_until_its_job_ends(one_gpu, in_namespaces, script):
    container = Job(*in_namespaces, "bash", "-c", 'bash -c "$0"; read _', script)
    assert container.line() == "0"
    outside = waiter()
    container.tell()
    assert outside.line() == "0"


@pytest.mark.parametrize("script", WAYS_TO_HOLD.values(), ids=WAYS_TO_HOLD)
def test_a_killed_container_holds_nothing(one_gpu, in_namespaces, script):
    container = Job(*in_namespaces, "bash", "-c", script)
    container.line()
    neighbour = Job(*in_namespaces, "gpuselect", "run", "--", *HOLD)
    neighbour.says("waiting for")
    container.kill()
    assert neighbour.line() == "0"


def test_a_waiter_in_a_container_keeps_its_turn(machine, in_namespaces):
    machine("pcie-server")
    first = holder()
    large = Job(*in_namespaces, "gpuselect", "run", "-g4", "--", *HOLD)
    large.says("waiting for")
    assert (len(status()["waiting"]), mask_for()) == (1, 75)
    first.finish()
    assert large.line() == "0,1,2,3"


def test_memory_under_the_hosts_pids_still_counts(driver, in_namespaces):
    driver([Card(processes=[(os.getpid(), 70 * GIB)]), Card(used=GIB)])
    assert output(run(*in_namespaces, "gpuselect", "run", "--", *HOLD)) == "1"


@pytest.mark.parametrize("shared", [False, True])
def test_a_private_folder_is_warned_of_once(driver, in_namespaces, tmp_path, shared):
    driver([Card()])
    for name in ("claims", "hosts", "scratch"):
        (tmp_path / name).mkdir()
    folder = tmp_path / "scratch/gpuselect"
    mount_the_hosts = f"mkdir {folder}; mount --bind {tmp_path}/hosts {folder}"
    script = f"""
        set -e
        mount -t tmpfs none /run; touch /run/.containerenv
        mount -t tmpfs none {tmp_path}/scratch
        {mount_the_hosts if shared else ""}
        gpuselect run -- true; gpuselect run -- true
    """
    result = run(*in_namespaces, "sh", "-c", script, GPUSELECT_DIR=folder)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(f"-v /tmp/gpuselect:{folder}") == (0 if shared else 1)


@pytest.mark.parametrize(
    ("source", "slurm", "whose"),
    [
        ("70812/.70812/_tmp", {}, "Slurm job"),
        ("job-70812", {"SLURM_JOB_GPUS": "0", "SLURM_SHARDS_ON_NODE": "1"}, "Slurm job"),
        ("70812/.70812/_tmp", {"SLURM_JOB_GPUS": "0"}, None),
        ("scratch708120", {}, None),
        ("systemd-private-3fa9-train.service-x/tmp", {}, "service"),
        ("tmp-inst/root", {}, "user"),
    ],
)
def test_a_private_tmp_is_refused(driver, in_namespaces, tmp_path, source, slurm, whose):
    driver([Card()])
    (tmp_path / source).mkdir(parents=True)
    (tmp_path / "tmp").mkdir()
    script = f"mount --bind {tmp_path}/{source} {tmp_path}/tmp && gpuselect run -- echo ran"
    settings = {"GPUSELECT_DIR": tmp_path / "tmp/gpuselect", "SLURM_JOB_ID": 70812, **slurm}
    result = run(*in_namespaces, "sh", "-c", script, **settings)
    assert (result.returncode, result.stdout) == ((2, "") if whose else (0, "ran\n"))
    assert (f"private to this {whose}" in result.stderr) == bool(whose)


def test_a_tmp_that_only_this_job_has_is_refused_whatever_its_name(driver, in_namespaces, tmp_path):
    driver([Card()])
    for name in ("tmp", "machines"):
        (tmp_path / name).mkdir()
    folder = tmp_path / "tmp/gpuselect"
    script = f"""
        mount -t tmpfs none {folder.parent}
        gpuselect run -- true; echo $?; gpuselect submit -- true; echo $?
        mount --bind {tmp_path}/machines {folder}; gpuselect run -- true; echo $?
    """
    result = run(
        *in_namespaces, "sh", "-c", 'unshare --mount sh -c "$0"; :', script, GPUSELECT_DIR=folder
    )
    assert (result.stdout.split(), "private to this job" in result.stderr) == (
        ["2", "2", "0"],
        True,
    )
