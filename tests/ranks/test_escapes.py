"""Commands whose work would run outside the claim, and the forms that the refusals advise."""

import os
import shlex
import shutil

import pytest

from gpuselect._commands.escapes import why_it_escapes
from tests.ranks.launches import brief_rank, open_mpi
from tests.support import cli, mask_for, output, run


def refusal_of(line):
    return why_it_escapes([shlex.split(line)])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tmux new -d job", "tmux new -d 'gpuselect run -- JOB'"),
        ("/usr/bin/screen -dmS name job", "screen -dm gpuselect run -- JOB"),
        ("systemd-run --user job", "systemd-run --user gpuselect run"),
        ("env A=1 tmux new job", "tmux hands"),
        ("docker run --gpus all image", "run --init --gpus all -e CUDA_VISIBLE_DEVICES"),
        ("podman run image", "--device nvidia.com/gpu=all"),
        ("docker run -e CUDA_VISIBLE_DEVICES=0 image", "does not inherit the mask"),
        ("docker compose up", "does not inherit the mask"),
        ("deepspeed --num_gpus 1 train.py", "with --num_gpus, deepspeed discards the mask"),
        ("deepspeed --master_port 1 --include=localhost:0,1 train.py", "leave --include out"),
        ("deepspeed --num_nodes 2 train.py", "with --num_nodes"),
        ("accelerate launch --multi_gpu --gpu_ids 0,1 train.py", "with --gpu_ids, accelerate"),
        ("env CUDA_VISIBLE_DEVICES=0 job", "CUDA_VISIBLE_DEVICES=0 replaces the mask"),
        ("A=1 HIP_VISIBLE_DEVICES=0 job", "HIP_VISIBLE_DEVICES=0 replaces the mask"),
        ("bash -euo pipefail -c 'CUDA_VISIBLE_DEVICES=5 job'", "replaces the mask"),
        ("taskset -c 0 env CUDA_VISIBLE_DEVICES=5 job", "replaces the mask"),
        ("sh -c 'for i in $(seq 0 1); do CUDA_VISIBLE_DEVICES=$i job & done'", "in its place"),
        ("sh -c 'CUDA_VISIBLE_DEVICES=${OMPI_COMM_WORLD_LOCAL_RANK} job'", "in its place"),
        ("env -i job", "env -i removes CUDA_VISIBLE_DEVICES"),
        ("env -u CUDA_VISIBLE_DEVICES job", "removes CUDA_VISIBLE_DEVICES"),
        ("apptainer exec --nv --cleanenv a.sif job", "APPTAINERENV_CUDA_VISIBLE_DEVICES=$CUDA"),
        ("sudo job", "keep it with sudo -E"),
        ("sudo -E docker run --gpus all image", "does not inherit the mask"),
        ("docker run --rm --name a -itd -e CUDA_VISIBLE_DEVICES image", "outlives the claim"),
        ("nohup timeout 1h tmux -L own new -d job", "tmux hands"),
        ("bash -c 'cd data && CUDA_VISIBLE_DEVICES=0,1 ./train'", "replaces the mask"),
        ("bash -lc './prepare; docker run --gpus all image'", "does not inherit the mask"),
    ],
)
def test_what_leaves_the_claim(line, words):
    assert words in refusal_of(line)


@pytest.mark.parametrize(
    "line",
    [
        "python train.py --log tmux docker run",
        "python -m",
        "env",
        "env A=tmux nohup echo screen",
        "sudo -E job",
        "systemd-run --user --scope job",
        "docker ps",
        "uv run train.py --log tmux",
        "singularity exec --nv image.sif train -e 3",
        "docker run --gpus all -e CUDA_VISIBLE_DEVICES image train -d data",
        "bash job.sh",
        "tmux ls",
        "screen -Dm job",
        "env CUDA_VISIBLE_DEVICES= job",
        "env CUDA_VISIBLE_DEVICES=-1 job",
        "sh -c 'CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*} job'",
        "bash -c 'for g in ${CUDA_VISIBLE_DEVICES//,/ }; do CUDA_VISIBLE_DEVICES=$g job; done'",
        "sh -c 'CUDA_VISIBLE_DEVICES=$(./first-of-mine) job'",
        "sh -c 'env -i CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES job'",
        "sh -c 'APPTAINERENV_CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES apptainer run --nv "
        "--cleanenv a.sif'",
        "env -u DISPLAY job",
        "sh -c 'env -i ./notify; ./train'",
        "bash -e job.sh -c CUDA_VISIBLE_DEVICES=0",
        "sh -c './train && ssh host ./notify'",
        "sh -c 'docker run -d redis; ./train'",
        "deepspeed --num_nodes=1 --no_local_rank train.py --num_gpus 2 -e 3",
        "accelerate launch --gpu_ids all train.py",
    ],
)
def test_what_stays_inside(line):
    assert refusal_of(line) is None


def test_run_bind_and_submit_refuse_before_they_claim(four_gpus):
    command = ["env", "CUDA_VISIBLE_DEVICES=3", "echo", "ran"]
    results = [brief_rank(open_mpi(1, 2), command=command)]
    results += [cli(name, "--", *command) for name in ("run", "submit")]
    outcomes = [
        (each.returncode, each.stdout, "replaces the mask" in each.stderr) for each in results
    ]
    assert (outcomes, mask_for("-g4")) == ([(2, "", True)] * 3, "0,1,2,3")


def test_a_job_without_gpus_may_hand_its_work_to_a_server():
    assert why_it_escapes([["ssh", "host", "./notify"]], has_claim=False) is None


@pytest.mark.parametrize("server", ["tmux", "screen"])
def test_the_advised_form_gives_each_job_its_own_gpu(four_gpus, tmp_path, gate, server):
    if not shutil.which(server):
        pytest.skip(f"{server} is not installed")
    said, sockets = tmp_path / "said", tmp_path / "s"
    os.mkfifo(said)
    sockets.mkdir(0o700)
    job = tmp_path / "job"
    job.write_text(f"#!/bin/sh\necho $CUDA_VISIBLE_DEVICES > {said}\nflock -s {gate.path} true\n")
    job.chmod(0o755)
    advice = refusal_of(f"{server} job").partition("instead: ")[2].replace("JOB", str(job))
    # The servers are this test's own, and end with their jobs.
    private = {"TMUX_TMPDIR": sockets, "SCREENDIR": sockets, "TMUX": None, "STY": None}
    masks = []
    for _ in range(2):
        output(run("sh", "-c", advice, **private))
        masks.append(output(run("cat", said)))
    assert (masks, mask_for("-g2")) == (["0", "1"], "2,3")
