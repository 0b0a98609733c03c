"""The launcher hook, in real shells."""

import os
import pty
import shutil
import signal
import subprocess

import pytest

from tests.support import PATIENCE, Job, cli, holder, mask_for, output, run, status, waiter

SHOW = 'echo "${CUDA_VISIBLE_DEVICES-unset}"'


def needs(shell):
    return pytest.param(
        shell, marks=pytest.mark.skipif(not shutil.which(shell), reason="not installed")
    )


@pytest.fixture(autouse=True)
def _four_gpus(machine):
    machine("polaris")


@pytest.mark.parametrize(
    ("shell", "hook"),
    [
        ("bash", 'eval "$(gpuselect env)"'),
        ("bash", 'eval "$(gpuselect env 2>/dev/null)"'),
        ("bash", 'eval "$(timeout 60 gpuselect env | cat)"'),
        ("bash", "source <(gpuselect env 2>/dev/null)"),
        ("bash", 'gpuselect env >"$GPUSELECT_CONFIG.sh"; . "$GPUSELECT_CONFIG.sh"'),
        ("bash", ". gpuselect-hook.sh"),
        ("sh", 'exports=`gpuselect env 2>/dev/null; true`; eval "$exports"'),
        ("sh", ". gpuselect-hook.sh"),
    ],
)
def test_the_claim_is_the_evaluating_shells(shell, hook):
    job = Job(shell, "-c", f"{hook}; {SHOW}; read _")
    assert job.line() == "0"
    assert [claim["pid"] for claim in status()["claims"]] == [job.pid]
    next_job = waiter("--only=0")
    job.finish()
    assert next_job.line() == "0"


def test_subshells_claim_each_for_themselves():
    subshell = f'(eval "$(gpuselect env 2>/dev/null)"; {SHOW}; read _ <&3) &'
    job = Job("bash", "-c", f"exec 3<&0; {subshell} {subshell} wait; echo done; read _")
    assert sorted([job.line(), job.line()]) == ["0", "1"]
    job.tell("\n")
    assert (job.line(), mask_for("-g4")) == ("done", "0,1,2,3")


@pytest.mark.parametrize("shell", ["bash", "sh", needs("zsh")])
def test_a_second_call_replaces_the_first_and_release_undoes_it(shell):
    steps = ["env -g 2 --only 1,2", "env -g 3 --timeout 0", "release"]
    script = "; ".join(f'eval "$(gpuselect {step})"; {SHOW}; read _' for step in steps)
    job = Job(
        shell,
        "-c",
        script + "; env | grep -c -e GPUSELECT_CLAIM -e GPUSELECT_UNDO",
        CUDA_VISIBLE_DEVICES="3,2,1",
    )
    for mask, claims in [("1,2", 1), ("1,2,3", 1), ("3,2,1", 0)]:
        assert (job.line(), len(status()["claims"])) == (mask, claims)
        job.tell()
    assert job.line() == "0"


@pytest.mark.parametrize("shell", [needs("fish")])
@pytest.mark.parametrize("form", ["gpuselect {} | source", "eval (gpuselect {})"])
def test_fish(shell, form):
    steps = [
        form.format(step) + "; echo $status $CUDA_VISIBLE_DEVICES"
        for step in ("env -g2", "env -g9", "release")
    ]
    assert output(run(shell, "-c", "; ".join(steps))).splitlines() == ["0 0,1", "69 0,1", "0"]


@pytest.mark.parametrize(
    ("request_", "code"), [("-g9", 69), ("-g4 --timeout 0", 75), ("--oops", 2)]
)
def test_a_failure_fails_the_eval_and_keeps_the_first_claim(request_, code):
    holder("--only=3")
    script = f'eval "$(gpuselect env)"; eval "$(gpuselect env {request_})"; echo $?; {SHOW}; read _'
    job = Job("bash", "-c", script)
    assert (job.line(), job.line(), mask_for("--only=0")) == (str(code), "0", 75)


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_a_shell_that_gave_up_its_claim_to_wait_loses_its_mask_too(interruption):
    holder("--only=3")
    second = "sh -c 'echo $$ >&2; exec gpuselect env -g4'"
    script = f'eval "$(gpuselect env)"; eval "$({second})"; echo $?; {SHOW}; read _'
    job = Job("bash", "-c", script)
    while not (pid := job.says("")).isdigit():
        pass
    job.says("waiting for")
    os.kill(int(pid), interruption)
    assert (job.line(), job.line(), mask_for("--only=0")) == ("130", "unset", "0")


def test_the_hook_file_takes_a_request_and_runs_nothing_in_it(tmp_path):
    label = f"$(touch {tmp_path}/ran) `id` *"
    script = f"set -- --not-ours; . gpuselect-hook.sh; {SHOW}; read _; gpuselect_release; {SHOW}"
    job = Job("bash", "-c", script, GPUSELECT_REQUEST=f"-g 2 --label '{label}'")
    assert (job.line(), status()["claims"][0]["label"]) == ("0,1", label)
    job.tell()
    assert (job.line(), (tmp_path / "ran").exists()) == ("unset", False)


@pytest.mark.parametrize(
    ("request_", "code"), [("-g 9", 69), ("--label 'open", 2), ("-g 2 'open", 2)]
)
def test_the_hook_file_fails_with_its_request(request_, code):
    assert run("sh", "-c", ". gpuselect-hook.sh", GPUSELECT_REQUEST=request_).returncode == code


def test_release_restores_odd_values_and_forgets_a_machine_flag():
    odd = "0,'\"; $(false) \\"
    script = f"""
        eval "$(gpuselect env --machine dgx-1)"; eval "$(gpuselect release)"
        {SHOW}; echo "$GPUSELECT_MACHINE"
    """
    assert output(run("bash", "-c", script, CUDA_VISIBLE_DEVICES=odd)).splitlines() == [
        odd,
        "polaris",
    ]


def test_a_claim_for_another_process_in_slurms_syntax():
    task = Job("cat")
    lines = output(cli("env", "--shell=slurm", f"--pid={task.pid}", "-g2")).splitlines()
    assert "export CUDA_VISIBLE_DEVICES=0,1" in lines
    assert mask_for("-g3") == 75
    task.finish()
    assert mask_for("-g4") == "0,1,2,3"
    assert cli("env", f"--pid={task.pid}").returncode == 2


def on_a_terminal(script):
    """What the script prints where its stdout is a terminal."""
    screen, terminal = pty.openpty()
    subprocess.run(["bash", "-c", script], stdout=terminal, stderr=terminal, timeout=PATIENCE)
    shown = os.read(screen, 65536).decode()
    for descriptor in (screen, terminal):
        os.close(descriptor)
    return shown


def test_without_eval_env_claims_nothing_and_says_what_to_type(one_gpu):
    shown = on_a_terminal("gpuselect env -g 1; echo $?; gpuselect status --json | grep -c hook")
    assert 'write eval "$(gpuselect env -g 1)"\r\n2\r\n' in shown
    assert shown.endswith("\n0\r\n")


def test_without_eval_release_says_that_the_mask_is_left_and_how_to_undo_it(one_gpu):
    shown = on_a_terminal("""
        eval "$(gpuselect env)"; gpuselect release; gpuselect status --json | grep -c hook
        eval "$(gpuselect release)"; echo "${CUDA_VISIBLE_DEVICES-none}"
    """)
    assert 'run eval "$(gpuselect release)"' in shown
    assert [line for line in shown.splitlines() if "gpuselect: " not in line] == ["0", "none"]
