"""What a job does and does not take over from whatever has submitted it."""

import sys

import pytest

from tests.standin import Card
from tests.support import Job, cli, output, python, run, status
from tests.sweeps.helpers import gate, jobs, lines_of, submit, until

SHOW = 'echo "${RANK-no} ${WORLD_SIZE-no} ${LOCAL_RANK-no} ${OMPI_COMM_WORLD_RANK-no} $OMPI_MCA_x"'
TORCHRUN = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}


@pytest.mark.parametrize(
    ("variables", "seen"),
    [
        (TORCHRUN, "no no no no"),
        (TORCHRUN | {"RANK": 8}, "8 no no no"),
        ({"RANK": 8}, "8 no no no"),
        ({"RANK": 1, "WORLD_SIZE": 2}, "1 2 no no"),
    ],
)
def test_a_job_is_no_rank_but_keeps_the_users_own_variables(one_gpu, variables, seen):
    (job_id,) = submit("--wait", lines=[SHOW], **variables)
    assert output(cli("logs", job_id)) == seen


def test_a_job_of_an_mpi_rank_has_what_was_set_before_mpirun(one_gpu):
    command = ["gpuselect", "submit", "--wait", "--", "sh", "-c", f"{SHOW}; nproc"]
    output(run("mpirun", "-n", 1, "--bind-to", "core", *command, RANK=8, OMPI_MCA_x="mine"))
    assert lines_of(jobs()[0]["log"]) == ["8 no no no mine", output(run("nproc"))]


def at_a_prompt(kind, submission):
    if kind == "shell":
        prompt = Job("script", "-qec", "bash --norc -i", "/dev/null")
        prompt.tell(f'eval "$(gpuselect env)"; {submission}')
    else:
        prompt = Job(sys.executable, "-i")
        prompt.tell("import gpuselect, os; claim = gpuselect.claim_best_gpu(); claim.acquire()")
        prompt.tell(f"os.system({submission!r})")


@pytest.mark.parametrize("kind", ["shell", "python"])
def test_a_sweep_from_a_prompt_has_the_machine(driver, tmp_path, kind):
    driver([Card(), Card(), Card()])
    (tmp_path / "list").write_text(f"echo $CUDA_VISIBLE_DEVICES >>masks; {gate('go')}\n" * 2)
    at_a_prompt(kind, "gpuselect submit -f list")
    until(lambda: len(lines_of("started")) == 2)
    assert (sorted(lines_of("masks")), len(status()["claims"])) == (["1", "2"], 3)


def test_on_the_only_gpu_it_shares_the_prompts_claim(driver):
    driver([Card()])
    at_a_prompt("python", "gpuselect submit -- touch ran")
    until(lambda: [job["state"] for job in jobs()] == ["done"])


def test_ctrl_z_takes_effect_only_after_the_jobs_folders_lock():
    code = """
        import os, signal
        from gpuselect._sweeps.folder import own_folder
        # The kernel ignores Ctrl-Z for a group that no shell looks after.
        if pid := os.fork():
            os.waitpid(pid, os.WUNTRACED)
            import fcntl
            with own_folder() as folder, open(f"{folder.path}/lock") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                finally:
                    os.kill(pid, signal.SIGKILL)
        else:
            os.setpgid(0, 0)
            with own_folder() as folder:
                folder.create()
                with folder.lock():
                    os.kill(os.getpid(), signal.SIGTSTP)
    """
    output(python(code))
