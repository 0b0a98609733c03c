"""The launcher hook, in real shells."""

import os
import pty
import shutil
import signal
import subprocess

import pytest

from gpuselect._base import proc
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


OTHER_FORMS = [
    ("fish", "gpuselect {} | source"),
    ("fish", "eval (gpuselect {})"),
    ("fish", "set exports (gpuselect {}); or exit; eval $exports"),
    ("tcsh", 'eval "`gpuselect {} || echo exit 1`"'),
    ("tcsh", "eval `gpuselect {}`"),
]


@pytest.mark.parametrize(("shell", "form"), OTHER_FORMS)
def test_fish_and_tcsh(shell, form, tmp_path):
    if not shutil.which(shell):
        pytest.skip("not installed")
    steps = ("env -g2", "release", "reserve --for=1h --only=3", "release", "env -g9")
    script = tmp_path / "job"
    lines = (f"{form.format(step)}\nprintenv CUDA_VISIBLE_DEVICES\n" for step in steps)
    script.write_text(f"#!{shutil.which(shell)}\n{''.join(lines)}")
    script.chmod(0o755)
    odd = "0,1,2,3,'!x$y"
    result = run(script, CUDA_VISIBLE_DEVICES=odd)
    assert (result.returncode, result.stdout.split()) == (69, ["0,1", odd, "3", odd])


@pytest.mark.parametrize(
    ("request_", "code"), [("-g9", 69), ("-g4 --timeout 0", 75), ("--oops", 2)]
)
def test_a_failure_fails_the_eval_at_a_prompt_and_keeps_the_first_claim(request_, code):
    holder("--only=3")
    script = f'eval "$(gpuselect env)"; eval "$(gpuselect env {request_})"; echo $?; {SHOW}; read _'
    job = Job("bash", "--norc", "-ic", script)
    assert (job.line(), job.line(), mask_for("--only=0")) == (str(code), "0", 75)


@pytest.mark.parametrize(
    ("hook", "code"),
    [
        ('eval "$(gpuselect env -g9)"', 69),
        ('eval "$(gpuselect reserve --for 1h -g9)"', 69),
        ('eval "$(gpuselect env --oops || echo exit 1)"', 2),
        ('eval "$(gpuselect-is-missing env || echo exit 1)"', 1),
        ('eval "$(timeout -s KILL 0.01 gpuselect env || echo exit 1)"', 1),
        ("GPUSELECT_REQUEST=-g9; . gpuselect-hook.sh", 69),
        ("hook=$(command -v gpuselect-hook.sh); PATH=/usr/bin:/bin; . $hook", 1),
    ],
)
def test_a_failed_hook_stops_a_script(hook, code):
    result = run("bash", "-c", f"{hook}; echo went on")
    assert (result.returncode, result.stdout) == (code, "")


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_a_shell_that_gave_up_its_claim_to_wait_loses_its_mask_too(interruption):
    holder("--only=3")
    second = "sh -c 'echo $$ >&2; exec gpuselect env -g4'"
    script = f'eval "$(gpuselect env)"; eval "$({second})"; echo $?; {SHOW}; read _'
    job = Job("bash", "--norc", "-ic", script)
    while not (pid := job.says("")).isdigit():
        pass
    job.says("waiting for")
    os.kill(int(pid), interruption)
    assert (job.line(), job.line(), mask_for("--only=0")) == ("130", "unset", "0")


BACKGROUND = """sh -c 'echo "$CUDA_VISIBLE_DEVICES $$"; exec sleep 600' &"""


@pytest.mark.parametrize(
    ("shell", "hook"),
    [("bash", 'eval "$(gpuselect env | cat || echo exit 1)"'), ("sh", ". gpuselect-hook.sh")],
)
def test_background_jobs_keep_their_claims(shell, hook):
    job = Job(shell, "-c", f"for i in 1 2 3 4 5; do {hook}; {BACKGROUND} done")
    pids = dict(job.line().split() for _ in range(4))
    assert sorted(pids) == ["0", "1", "2", "3"]
    job.says("waiting for")
    # The fifth call was started under the fourth claim, and must not keep that one going.
    os.kill(int(pids["3"]), signal.SIGKILL)
    assert job.line().split()[0] == "3"
    assert (job.process.wait(PATIENCE), mask_for()) == (0, 75)
    (second,) = (each for each in status()["claims"] if each["pid"] == int(pids["1"]))
    output(cli("cancel", second["id"]))
    assert [bool(proc.find(int(pids[each]))) for each in "012"] == [True, False, True]
    assert mask_for() == "1"


def test_release_leaves_the_claim_to_background_jobs_but_not_to_older_ones_or_helpers():
    daemon = "(cd /; setsid sh -c 'echo $$ >&2; exec timeout 90 sleep 90' >/dev/null &); read _"
    hook = 'eval "$(gpuselect env)";'
    steps = [BACKGROUND, hook, f"exec > >(cat); {daemon};", hook]
    steps += [BACKGROUND, f'eval "$(gpuselect release)"; {SHOW}; read _']
    job = Job("bash", "-c", " ".join(steps))
    job.line()
    while not (daemon_pid := job.says("")).isdigit():
        pass
    job.tell()
    mask, pid = job.line().split()
    assert (mask, job.line(), mask_for("--only=0")) == ("0", "unset", 75)
    for each in (pid, daemon_pid):
        os.kill(int(each), signal.SIGTERM)
    assert holder("--only=0").mask == "0"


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
