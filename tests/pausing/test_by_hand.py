"""`gpuselect pause` and `gpuselect resume`."""

import json
import shlex
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_pause_note, write_pause_note
from gpuselect._store.scan import scan
from tests.accounts import as_user, needs_root
from tests.pausing.helpers import (
    PROGRAM,
    claim_of,
    frozen_supervisors,
    id_of,
    is_stopped,
    start,
    steps,
    works,
)
from tests.samples import samples
from tests.standin import Card
from tests.support import (
    GIB,
    PATIENCE,
    Job,
    cli,
    holder,
    mask_for,
    output,
    python,
    python_job,
    run,
    status,
    until,
    waiter,
)


def test_a_paused_job_holds_nothing_and_resumes_through_the_queue(gpu):
    job = start(program=(1.25, "polling"))
    claim_id = id_of(job)
    assert "GiB in host memory" in cli("pause", claim_id[:4]).stderr
    assert is_stopped(job.pid)
    assert claim_of(job)["state"] == "paused"
    assert "resume" in cli("release", claim_id).stderr

    other = start()
    assert cli("resume", claim_id, "--timeout=0").returncode == 75
    resume = Job("gpuselect", "resume", claim_id)
    resume.says("waiting for")
    assert steps(gpu) == ["Checkpoint"]
    other.finish()
    output(resume.finish())
    assert works(job)
    assert mask_for() == 75


def test_a_job_is_not_restored_until_the_driver_shows_room_with_a_margin(gpu):
    job = start()
    claim_id = id_of(job)
    output(cli("pause", claim_id))
    gpu.cards[0].used = GIB // 2
    gpu.save()
    resume = Job("gpuselect", "resume", claim_id)
    resume.says("waiting for room")
    assert steps(gpu) == ["Checkpoint"]
    gpu.cards[0].used = GIB // 4
    gpu.save()
    output(resume.finish())
    assert works(job)


def test_the_owner_is_told_when_another_program_takes_the_room_during_a_restore(gpu):
    job = start()
    claim_id = id_of(job)
    output(cli("pause", claim_id))
    gpu.stalled = "cuCheckpointProcessRestore"
    gpu.save()
    resume = Job("gpuselect", "resume", claim_id)
    until(lambda: "Restore" in steps(gpu))
    gpu.stalled, gpu.cards[0].used = None, GIB
    gpu.save()
    assert "can never go on" in resume.finish().stderr
    assert "its restore failed" in " ".join(cli("status").stdout.split())
    assert mask_for() == "0"
    output(cli("cancel", claim_id))
    assert job.finish().returncode < 0


def test_a_job_without_gpu_memory_is_stopped_with_its_children(gpu):
    job = Job("gpuselect", "run", "--", "sh", "-c", "setsid sh -c 'echo $$; read _' <&0; exit 0")
    child, claim_id = int(job.line()), id_of(job)
    (sample,) = samples(needing="a running job")
    pause, resume = sample.values[1].replace("3fa91c07", claim_id).splitlines()
    output(run("sh", "-c", pause))
    assert is_stopped(job.pid)
    assert is_stopped(child)
    output(run("sh", "-c", resume))
    assert steps(gpu) == []
    output(job.finish())


def test_claims_inside_the_job_are_paused_with_it(gpu):
    job = start("--", "gpuselect", "run", "--memory=1.5G")
    outer = min(status()["claims"], key=lambda claim: claim["started"])
    output(cli("pause", outer["id"]))
    assert mask_for() == "0"
    output(cli("resume", outer["id"]))
    assert [claim["state"] for claim in status()["claims"]] == ["running"] * 2
    assert works(job)


@pytest.mark.parametrize("trap", ["managed", "two processes", "stopped", "old driver", "too large"])
def test_a_job_that_might_not_come_back_runs_on(gpu, trap):
    if trap == "old driver":
        gpu.version = "565.57.01"
    if trap == "too large":
        gpu.cards[0].total = 2**60
    gpu.save()
    if trap == "two processes":
        program = shlex.join(map(str, PROGRAM))
        script = f"sleep 600 | {program} 0.5 & exec {program} 0.5 importer"
        job = Job("gpuselect", "run", "--", "sh", "-c", script)
        job.line(), job.line()
    else:
        job = start(program=(2**20 if trap == "too large" else 1, trap))
    if trap == "stopped":
        job.stop()
    refusal = cli("pause", id_of(job))
    reasons = {
        "two processes": "2 of its processes use CUDA",
        "old driver": "version 565.57.01",
        "too large": "of GPU memory, and",
    }
    assert refusal.returncode == 69
    assert reasons.get(trap, trap) in refusal.stderr
    assert is_stopped(job.pid) == (trap == "stopped")
    job.signal(signal.SIGCONT)
    assert steps(gpu) == []
    assert works(job)


def test_nothing_is_paused_through_bindings_that_cannot_restore(gpu):
    job = start()
    refusal = python(f"""
        from cuda.bindings import driver
        from gpuselect._cli.main import main
        del driver.cuCheckpointProcessRestore
        main(["pause", "{id_of(job)}"])
    """)
    assert "cuda-bindings cannot restore" in refusal.stderr
    assert steps(gpu) == []
    assert works(job)


def test_a_percentage_of_unlike_gpus_resumes_without_the_drivers_state_call(driver):
    gpus = driver([Card(total=80 * GIB), Card(total=8 * GIB)], live=True)
    gpus.steps_only = True
    gpus.save()
    job = start("--gpus=2", "--memory=50%")
    for command in ("pause", "resume"):
        output(cli(command, id_of(job)))
    assert steps(gpus) == ["Checkpoint", "Restore"]
    assert works(job)


def test_only_a_claim_can_be_paused(one_gpu):
    holder()
    waiter()
    assert "has not started" in cli("pause", status()["waiting"][0]["id"]).stderr
    assert "there is no claim" in cli("resume", "zz").stderr
    submitted = run("gpuselect", "submit", "-f", "-", input="true\ntrue\n")
    assert "is a sweep" in cli("pause", submitted.stderr.split()[-1]).stderr
    assert "is a submitted job" in cli("pause", submitted.stdout.split()[-1]).stderr
    output(cli("cancel", "--all"))


@needs_root
def test_only_its_owner_can_pause_a_job(public, machine):
    machine("workstation")
    job = holder()
    refusal = run(*as_user(61001, "pause", id_of(job)))
    assert "only they can pause it" in refusal.stderr
    assert not is_stopped(job.pid)


def test_paused_time_counts_towards_neither_the_limit_nor_usage(one_gpu):
    job = holder("--time=1h")
    claim = claim_of(job)
    output(cli("pause", claim["id"]))
    began = time.time()
    assert claim_of(job)["state"] == "paused"
    paused = time.time() - began
    output(cli("resume", claim["id"]))
    assert claim_of(job)["ends_by"] > claim["ends_by"] + paused
    job.finish()
    lasted = time.time() - claim["started"]
    (user,) = json.loads(output(cli("history", "--json")))["users"]
    assert user["gpu_seconds"] < lasted - paused


def test_an_inner_claims_time_stands_still_while_its_outer_claim_is_paused(one_gpu):
    job = holder("--", "gpuselect", "run", "--time=3s")
    outer, inner = sorted(status()["claims"], key=lambda claim: claim["started"])
    output(cli("pause", outer["id"]))
    until(lambda: time.time() > inner["ends_by"] + 0.2)
    output(cli("resume", outer["id"]))
    output(job.finish())


def test_a_worker_is_not_paused_apart_from_a_parent_that_uses_cuda(gpu):
    inner = ["gpuselect", "run", "--memory=1G", "--", *map(str, PROGRAM), "0.5", "importer"]
    parent = python_job(f"""
        import gpuselect, subprocess
        from tests.pausing.program import take
        with gpuselect.claim_best_gpu():
            take(0.5)
            subprocess.run({inner})
    """)
    worker = SimpleNamespace(pid=int(parent.line()))
    assert "2 of its processes use CUDA" in cli("pause", id_of(worker)).stderr
    assert works(parent)


@pytest.mark.parametrize("sign", ["nccl", "communicator"])
def test_a_job_that_uses_nccl_is_left_running(gpu, sign):
    job = start(program=(1.25, sign))
    refused = cli("pause", id_of(job))
    assert (refused.returncode, "NCCL" in refused.stderr) == (69, True)
    assert (steps(gpu), works(job)) == ([], True)


@pytest.mark.parametrize("taken", ["*", "*.paused", "*.pause", "the folder"])
def test_a_paused_job_is_resumed_after_a_cleaner_took_its_files(gpu, claims_dir, taken):
    job = start()
    output(cli("pause", claim_id := id_of(job)))
    # Only a supervisor that knows of the pause stops the job again.
    job.signal(signal.SIGCONT)
    until(lambda: is_stopped(job.pid))
    for file in list(claims_dir.glob(taken)):
        file.unlink()
    if taken == "the folder":
        shutil.rmtree(claims_dir.rename(claims_dir.with_name("taken")))
    until(lambda: all((claims_dir / f"{claim_id}.{each}").exists() for each in ("paused", "pause")))
    output(cli("resume", claim_id))
    assert (works(job), mask_for()) == (True, 75)


def test_a_job_that_lost_its_tombstone_is_not_restored_onto_anothers_gpu(gpu, claims_dir):
    job = start()
    output(cli("pause", claim_id := id_of(job)))
    with frozen_supervisors(claims_dir):
        visitor = holder()
        (claims_dir / f"{claim_id}.ended").unlink()
        assert cli("resume", "--timeout=0", claim_id).returncode == 75
    assert steps(gpu) == ["Checkpoint"]
    visitor.finish()
    output(cli("resume", claim_id))
    assert (works(job), mask_for()) == (True, 75)


def test_a_job_that_is_set_aside_as_it_resumes_gets_its_claim_back(gpu, claims_dir):
    job = start()
    output(cli("pause", claim_id := id_of(job)))
    tombstone = claims_dir / f"{claim_id}.ended"
    with frozen_supervisors(claims_dir), Folder(str(claims_dir)) as folder:
        with folder.lock(PATIENCE):
            # This is what a `resume` leaves that is killed as it takes the claim back.
            (claim,) = scan(folder).paused
            write_pause_note(folder, claim, claim.pause._replace(step="resuming"))
            tombstone.unlink()
            resume = Job("gpuselect", "resume", claim_id)
            until(
                lambda: (
                    (worker := read_pause_note(folder, claim).worker) and worker.pid == resume.pid
                )
            )
            # The supervisor does this, since it cannot tell that kill from a cleaner.
            tombstone.touch()
        output(resume.finish())
        assert [each.id for each in scan(folder).claims] == [claim_id]
    assert works(job)


def test_a_preempted_job_comes_back_after_a_cleaner_took_its_files(gpu, claims_dir):
    job = start("--preemptible")
    claim_id, other = id_of(job), holder()
    until(lambda: status()["waiting"] or list(claims_dir.glob(f"*{claim_id}.wait")))
    for file in list(claims_dir.glob(f"*{claim_id}.*")):
        file.unlink(missing_ok=True)
    other.finish()
    until(lambda: not is_stopped(job.pid))
    assert works(job)
