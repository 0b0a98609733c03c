"""Jobs as people write them."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuselect import UsageError
from gpuselect._base import proc
from gpuselect._commands.shell_lines import commands_in
from gpuselect._sweeps.lines import command_for, parse_list
from tests.support import cli, output, run
from tests.sweeps.helpers import UNTIL_GO, jobs, lines_of, states, submit, until

CRASH = "sh -c 'echo loss; exit 3'"
# It returns once the last background command has ended.
ENDED = "while [ -e /proc/$! ]; do sleep 0.01; done; sleep 0"
SPEW = f"{sys.executable} -Sc 'while 1: print(1)'"


def run_line(line, **environment):
    command, variables = command_for(line, shutil.which("bash"))
    return run(*command, **variables, **environment)


@pytest.mark.parametrize(
    "line",
    [
        "CRASH 2>&1 | tee run.log",
        "CRASH |& /usr/bin/tee -a run.log  # it's the first",
        "cd . && SEED=1 CRASH | tee run.log && touch evaluated",
        "(CRASH | tee run.log)",
        "for seed in 1 2; do CRASH | tee $seed.log; done",
        "CRASH --name $(date +%s) | gzip >run.gz",
        "CRASH | grep loss | tee run.log",
        "CRASH | sed s/a/b/ >run.log;",
        "yes | CRASH | tee run.log",
        "yes | head -1 && CRASH '|' | tee run.log",
        "echo | CRASH",
        "CRASH | grep loss && touch evaluated",
        "CRASH | tee log; touch evaluated",
        "CRASH; touch evaluated",
        "CRASH | head -1; touch evaluated",
        "sh -c 'exit 3' | true",
        "(CRASH; touch evaluated) 2>&1 | tee log",
        "{ CRASH; touch evaluated; } | tee log",
        "for a in 1; do CRASH; touch evaluated; done | cat",
        "case a in a|b) CRASH | cat;; esac | cat",
        'loss="$(CRASH | tail -1)"; touch evaluated',
        "f() { CRASH | cat; }; f; touch evaluated",
        "time CRASH | cat",
        "CRASH |\n cat",
        "nohup CRASH &",
        "nohup CRASH >log 2>&1 & disown",
        "CRASH & true",
        "CRASH & exit 0",
        "CRASH | tee log &",
        "CRASH | tee log & ENDED; true & wait; touch evaluated",
        "CRASH | tee log & ENDED; wait $!; touch evaluated",
        "(CRASH | tee log & ENDED; wait); touch evaluated",
        "CRASH & true & wait; touch evaluated",
        "CRASH & a=$!; true & wait $a $!",
        "for a in 1 2; do CRASH & done; wait && touch evaluated",
        "(CRASH & wait); touch evaluated",
        "{ CRASH & } | cat",
        "trap 'rm -f x' EXIT; CRASH &",
        "CRASH & trap -- 'rm -f x' TERM 0",
        "trap '[ $? = 3 ] || touch evaluated' EXIT; true & CRASH",
        "sleep 600 & a=$!; CRASH & kill $a",
        "echo a | while read a; do CRASH & done; wait",
        "for a in 1; do CRASH & done 2>&1 | tee log",
        "echo a | while read a; do CRASH & done | cat &",
    ],
)
def test_nothing_hides_a_crash(line):
    assert run_line(line.replace("CRASH", CRASH).replace("ENDED", ENDED)).returncode == 3
    assert not Path("evaluated").exists()


@pytest.mark.parametrize(
    "line",
    [
        "touch ran; yes | head -1",
        "yes | head -1 && touch ran",
        "yes | head -1 | tee log && touch ran",
        "yes | touch ran",
        "touch ran; SPEW | head -n 1",
        "touch ran; SPEW | grep -q 1",
        "touch ran; SPEW | sed 1q",
        "SPEW 2>&1 | head -1 && touch ran",
        "SPEW |& cat | head -1; touch ran",
        "seq 100000 | sort | head -1; touch ran",
        "while echo y; do :; done | head -1; touch ran",
        "echo ready >log; tail -f log | grep -m1 ready; touch ran",
        "if ! yes | grep -q y; then exit 1; fi; touch ran",
        "a=`yes | head -1`; cat <(yes | head -1); touch ran",
        "a='1|2&'; b=(1 2); [ ${a//|/,} = '1,2&' ] && touch ran  # a | b &",
        "cat <<'END' | grep -qx 'a | b &'\na | b &\nEND\ntouch ran",
        "for ((a = 0; a < (1 | 2); a++)); do yes | head -1; done &>ran",
        "sh -c 'sleep 0.1; touch ran' &",
        "sleep 600 & touch ran; kill $!",
        "sleep 600 & touch ran; kill -9 $!",
        "sleep 600 & touch ran; jobs -p | xargs kill",
        "sleep 600 2>&1 | tee log & ASLEEP; touch ran; kill %1",
        "sleep 600 | cat | tee log & ASLEEP; touch ran; kill $(jobs -p)",
        "sleep 600 & [ $(jobs -r | wc -l) = 1 ] && touch ran; kill $!",
        "echo a | while read a; do touch ran & done # a comment",
        "true & echo a | ((1)) && touch ran",
        "CRASH & wait $! || touch ran",
        "sleep 600 & trap 'kill $!; touch ran' EXIT",
        "trap 'touch ran' EXIT; true & yes | head -1",
        "true & true & wait -n; wait; touch ran",
        "set +e; CRASH; touch ran",
        "set -u; IFS=,; true & true & yes | head -1; touch ran",
        'last="$(yes | head -1)" && touch ran | tee log',
        "if yes | grep -q y; then touch ran; fi",
        "CRASH | sort || true; touch ran",
        "touch ran || CRASH | sort",
        "touch ran; ! CRASH | false",
        "touch ran; set +o pipefail; CRASH | tee log",
        "case a in a|b) touch ran;; esac",
        "[[ a =~ (a|b) ]] && echo $((1 | 2)) >|ran",
    ],
)
def test_a_line_that_rightly_succeeds_in_bash_succeeds(line):
    asleep = "until [ $(cat /proc/$(jobs -p)/comm) = sleep ]; do :; done"
    result = run_line(line.replace("CRASH", CRASH).replace("SPEW", SPEW).replace("ASLEEP", asleep))
    assert (result.returncode, Path("ran").exists()) == (0, True)


def test_killing_a_monitor_does_not_excuse_a_training_that_the_kernel_killed():
    assert run_line("sleep 600 & m=$!; sh -c 'kill -$0 $$' 9 & kill $m").returncode == 137


@pytest.mark.parametrize(
    "text", ["for a in 1 2; do\nrm -r out/$a\ndone", "./a &&\n./b", "cat <<E\nb\nE", "./a 'b\nc'"]
)
def test_a_command_that_spans_lines_is_refused(text):
    with pytest.raises(UsageError, match=r"line 1 of jobs is not a whole command \(.+\); each"):
        parse_list(text.encode(), "jobs")


def test_a_line_that_fails_without_a_word_is_explained(one_gpu):
    submit(lines=["last=$(ls *.pt 2>/dev/null | head -1); true"])
    assert "stops at its first failing command" in cli("wait").stderr


def test_a_crash_before_tee_is_retried(one_gpu):
    submit("--retries=1", lines=[f"{CRASH} 2>&1 | tee run.log"])
    assert cli("wait").returncode == 1
    assert [(job["exit_status"], job["attempts"]) for job in jobs()] == [(3, 2)]


@pytest.mark.parametrize(("program", "variable"), [("conda", "CONDA"), ("micromamba", "MAMBA")])
def test_a_line_can_activate_an_environment_and_never_runs_without_it(program, variable, tmp_path):
    # Like the real ones, it prints the function. `make test-conda` tries the real micromamba.
    function = f'{program}() {{ [ "$2" = b ] && export CONDA_PREFIX=/envs/b; }}'
    (fake := tmp_path / "fake").write_text(f"#!/bin/sh\necho '{function}'")
    fake.chmod(0o755)
    found = {f"{variable}_EXE": fake}
    for joint in ("&&", ";"):
        line = f"{program} activate {{}} {joint} printenv CONDA_PREFIX"
        assert output(run_line(line.format("b"), **found, CONDA_PREFIX="/a")) == "/envs/b"
        for name, where in (("typo", found), ("b", {f"{variable}_EXE": "/none", "PATH": "/bin"})):
            failed = run_line(line.format(name), **where, CONDA_PREFIX="/a")
            assert (failed.returncode != 0, failed.stdout) == (True, "")


@pytest.mark.parametrize(
    "line",
    [
        "cd data",
        "export SEED=1  # for all",
        "SEED=1",
        "export ROOT=$(pwd)",
        'cd "my data" && export A=b;',
        "conda activate b",
        "source .venv/bin/activate",
        "module load cuda",
        "source env.sh",
        ". ./env.sh",
    ],
)
def test_a_line_that_only_sets_up_its_shell_is_refused_with_the_form_that_works(line):
    with pytest.raises(UsageError, match=r"line 3 of jobs has no effect") as refusal:
        parse_list(f"./a\n\n{line}\n./b".encode(), "jobs")
    assert f"`{line.partition('  #')[0].rstrip(';')} && `" in str(refusal.value)


@pytest.mark.parametrize(
    "line", ["cd a && ./b", "SEED=1 ./b", "(cd a; ./b)", "export A=1; ./b", "cdo x", "./export"]
)
def test_a_line_that_also_does_work_is_taken(line, capsys):
    assert parse_list(f"{line}\n./c".encode(), "jobs") == [line, "./c"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("line", ["cd missing; touch ran", "./missing; touch ran", "./missing &"])
def test_a_line_stops_at_its_first_failure(line):
    assert (run_line(line).returncode > 0, Path("ran").exists()) == (True, False)


def test_a_python_crash_is_told_from_being_cut_off():
    crash = f"{sys.executable} -Sc 'print(1, flush=True); import time; time.sleep(0.1); 1/0'"
    assert run_line(f"{crash} | head -1").returncode == 1


@pytest.mark.parametrize("line", ["(./a &); ./b", "pid=$(./a >log & echo $!); ./b"])
def test_a_line_whose_background_cannot_be_judged_is_refused(line):
    with pytest.raises(UsageError, match=r"line 1 of jobs: .*background.*; put "):
        parse_list(line.encode(), "jobs")


@given(st.lists(st.sampled_from([*"|&;()'\"`\\{}<>#\n a$", "case ", "for ", "[[ ", "<<", "$("])))
def test_any_text_is_scanned_to_its_end(parts):
    line = "".join(parts)
    assert all(0 <= each.start < each.end for each in commands_in(line))


def test_a_secret_in_a_line_is_in_no_command_line(one_gpu):
    secret = os.urandom(8).hex()
    submit(lines=[f"KEY={secret} sh -c 'echo $KEY $GPUSELECT_LINE >key; {UNTIL_GO}' | tee log"])
    assert until(lambda: lines_of("key")) == [secret]
    assert not any(secret in proc.read(pid, "cmdline") for pid in proc.all_pids())


@pytest.mark.parametrize(
    "line",
    ["CUDA_VISIBLE_DEVICES=1 ./b", "export HIP_VISIBLE_DEVICES=0; ./c", "cd x && tmux new -d ./b"],
)
def test_a_line_that_leaves_its_claim_is_refused(line):
    with pytest.raises(UsageError, match=r"line 2 of jobs: .*(replaces the mask|claim inside it)"):
        parse_list(f"./a\n{line}".encode(), "jobs")


@pytest.mark.parametrize("name", ["run", "submit"])
@pytest.mark.parametrize(
    ("command", "form"),
    [
        (["./sim > log"], "'./sim > log'"),
        (["--", "SEED=1", "./sim"], "`env SEED=1 ./sim`"),
        (["--", "source", "job.sh"], "'source job.sh'"),
    ],
)
def test_shell_syntax_as_a_command_gets_the_form_that_works(one_gpu, name, command, form):
    refused = cli(name, *command)
    assert (refused.returncode, form in refused.stderr, states()) == (127, True, [])
    assert name == "run" or "bash -c" not in refused.stderr


def test_pythons_prints_reach_the_log_at_once_and_outlast_a_cancel(one_gpu):
    assert "PYTHONUNBUFFERED" not in os.environ
    (job_id,) = submit("--", "python", "-c", "import signal; print('epoch 1'); signal.pause()")
    until(lambda: lines_of(jobs()[0]["log"]))
    output(cli("cancel", job_id))
    assert output(cli("logs", job_id)).startswith("epoch 1")


@pytest.mark.parametrize("function", [{}, {"BASH_FUNC_f%%": "() { :; }"}])
def test_a_variable_that_a_shell_refuses_costs_no_other(one_gpu, function):
    odd = {"OPTIND": "abc", "SHELLOPTS": "x", "BASHPID": "y", **function, "LAST": "kept"}
    (job_id,) = submit("--wait", "--", "printenv", "LAST", "CUDA_VISIBLE_DEVICES", **odd)
    assert output(cli("logs", job_id)).split() == ["kept", "0"]
