import pytest

from gpuselect._base.errors import UsageError
from gpuselect._claims.launchers import detect_rank
from tests.ranks.launches import brief_rank, open_mpi, seated, srun
from tests.support import cli, holder, mask_for, output, python, run

# Each describes global rank 6, the third of four on its node.
LAUNCHES = {
    "Open MPI": "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4",
    "MPICH": "PMI_RANK=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4",
    "MPICH with -pmi-port": "PMI_ID=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4",
    "Intel MPI": "PMI_RANK=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4 I_MPI_HYDRA_UUID=u",
    "MVAPICH 2": "MV2_COMM_WORLD_RANK=6 MV2_COMM_WORLD_LOCAL_RANK=2 MV2_COMM_WORLD_LOCAL_SIZE=4",
    "MVAPICH 3": "MVP_COMM_WORLD_RANK=6 MVP_COMM_WORLD_LOCAL_RANK=2 MVP_COMM_WORLD_LOCAL_SIZE=4",
    "Cray PALS": "PALS_RANKID=6 PALS_LOCAL_RANKID=2 PALS_LOCAL_SIZE=4 PALS_APID=p",
    "Cray PALS with PMI": "PMI_RANK=6 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=4",
    "jsrun": "JSM_NAMESPACE_RANK=6 JSM_NAMESPACE_LOCAL_RANK=2 JSM_NAMESPACE_LOCAL_SIZE=4",
    "Flux": "FLUX_TASK_RANK=6 FLUX_TASK_LOCAL_ID=2 FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=1 FLUX_JOB_ID=ƒ",
    "srun": "SLURM_PROCID=6 SLURM_LOCALID=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),4,1",
    "DeepSpeed": "RANK=6 LOCAL_RANK=2 LOCAL_SIZE=4 WORLD_SIZE=8",
    "DeepSpeed with NODE_RANK": "RANK=6 LOCAL_RANK=2 LOCAL_SIZE=4 WORLD_SIZE=8 NODE_RANK=0",
    "torchrun": "RANK=6 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none",
}
BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0"
ONE_TASK = f"{BATCH_SCRIPT} SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=1"


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize("around", ["", BATCH_SCRIPT, ONE_TASK], ids=["bare", "sbatch", "srun"])
@pytest.mark.parametrize("name", LAUNCHES)
def test_each_launcher_also_inside_slurm(name, around):
    # Cray's srun sets the PMI variables too, so there its own come first.
    around = BATCH_SCRIPT if name == "Cray PALS with PMI" else around
    rank = detect_rank(variables(f"{around} {LAUNCHES[name]}"))
    assert name.startswith(rank.launcher.name)
    assert rank[1:4] == (6, 2, 4)


@pytest.mark.parametrize("name", LAUNCHES)
def test_local_rank_2_gets_the_third_gpu(machine, name):
    machine("polaris")
    launch = variables(f"{BATCH_SCRIPT} {LAUNCHES[name]}")
    assert output(brief_rank(launch, "--mask=own")) == "2"


@pytest.mark.parametrize(
    "text",
    ["", BATCH_SCRIPT, f"{BATCH_SCRIPT} SLURM_STEP_ID=4294967290", "LOCAL_RANK=-1", "LOCAL_RANK="],
)
def test_what_is_no_launch(text):
    assert detect_rank(variables(text)) is None


def test_the_shell_of_srun_pty_claims_for_itself_alone(machine):
    machine("polaris")
    shell = variables(f"{ONE_TASK} SLURM_STEP_TASKS_PER_NODE=8 SLURM_PTY_PORT=40405")
    assert (holder(**shell).mask, mask_for("-g3", **shell)) == ("0", "1,2,3")


def test_a_step_started_from_that_shell_is_a_launch(machine):
    machine("polaris")
    step = variables(f"{ONE_TASK} SLURM_STEP_TASKS_PER_NODE=2 SLURM_PTY_PORT=40405")
    task = "export SLURM_TASK_PID=$$; gpuselect bind --mask=job printenv CUDA_VISIBLE_DEVICES; true"
    assert output(run("sh", "-c", task, **step)) == "0,1"
    assert detect_rank(step | variables("SLURM_PROCID=1 SLURM_LOCALID=1")).local_size == 2


def test_torchrun_inside_mpirun_is_the_launcher():
    rank = detect_rank(variables(f"{LAUNCHES['Open MPI']} {LAUNCHES['torchrun']}"))
    assert rank.launcher.name == "torchrun"


@pytest.mark.parametrize("copies", ["LOCAL_WORLD_SIZE=4", "NODE_RANK=1"])
@pytest.mark.parametrize("name", ["Open MPI", "srun"])
def test_copies_for_torch_do_not_hide_the_launcher(name, copies):
    rank = detect_rank(variables(f"{LAUNCHES[name]} RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 {copies}"))
    assert (rank.launcher.name, rank.local_size, rank.launcher.default_mask) == (name, 4, "job")


def test_a_variable_that_is_no_number():
    with pytest.raises(UsageError, match="LOCAL_RANK is 'two'"):
        detect_rank({"LOCAL_RANK": "two"})


@pytest.mark.parametrize(
    "text",
    [
        "FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 FLUX_JOB_SIZE=4 FLUX_JOB_ID=f",
        "LOCAL_RANK=1",
        "LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=4",
    ],
)
def test_a_missing_local_size_names_the_flag_that_supplies_it(machine, text):
    machine("polaris")
    refused = brief_rank(variables(text))
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "give --local-size N" in refused.stderr
    code = """
        import gpuselect
        print(gpuselect.claim_rank_gpu(local_size=2).acquire().index)
    """
    assert output(python(code, **variables(text))) == "1"


@pytest.mark.parametrize(
    ("launch", "flags", "words"),
    [
        (open_mpi(2, 4), ["--local-size=2"], "local rank 2 of 2 is out of range"),
        (open_mpi(0, 1025), [], "at most 1024 a node"),
        ({}, ["--local-size=many"], "the local size cannot be 'many'"),
    ],
)
def test_a_wrong_local_size(launch, flags, words):
    refused = brief_rank(launch, *flags)
    assert (refused.returncode, words in refused.stderr) == (2, True)


def test_a_restart_of_torchrun_is_a_new_launch(machine):
    machine("dgx-a100")
    launch = variables(LAUNCHES["torchrun"])
    assert seated(launch, TORCHELASTIC_RESTART_COUNT=0).mask == "0,1,2,3"
    assert seated(launch, TORCHELASTIC_RESTART_COUNT=1).mask == "4,5,6,7"


@pytest.mark.parametrize(("seen", "warns"), [("3", True), ("2,3", False)])
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_mask_first_says_when_slurm_has_hidden_the_other_gpus(machine, flags, seen, warns):
    machine("polaris")
    result = brief_rank(srun(0, 2), "--mask=first", *flags, CUDA_VISIBLE_DEVICES=seen)
    assert (seen in output(result), "--gpu-bind=none" in result.stderr) == (True, warns)


@pytest.mark.parametrize("mask", ["NoDevFiles", ""])
def test_a_slurm_job_without_a_gpu_is_told_to_ask_slurm(machine, mask):
    machine("polaris")
    result = brief_rank(variables(BATCH_SCRIPT), CUDA_VISIBLE_DEVICES=mask)
    assert (result.returncode, "--gres=gpu:1" in result.stderr) == (69, True)
    assert "unset" not in result.stderr
    checked = cli("doctor", "--json", **variables(BATCH_SCRIPT), CUDA_VISIBLE_DEVICES=mask)
    assert "--gres=gpu:1" in checked.stdout
