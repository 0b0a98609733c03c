import json
import os
import signal

import pytest

from tests.support import Job, cli, holder, mask_for, output, run, status

pytestmark = pytest.mark.usefixtures("one_gpu")


def test_run_becomes_the_command():
    job = Job("gpuselect", "run", "--", "sh", "-c", "echo $$; read x; echo $x; exit 7")
    assert int(job.line()) == job.pid == status()["claims"][0]["pid"]
    job.tell("typed")
    result = job.finish()
    assert (result.stdout, result.returncode) == ("typed\n", 7)


def test_signals_are_the_jobs_own():
    probe = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert output(cli("run", "--", *probe)) == output(run(*probe))
    job = holder()
    job.signal(signal.SIGTERM)
    assert job.process.wait() == -signal.SIGTERM


def test_the_job_has_no_child_that_it_did_not_start():
    code = "import os\ntry: os.waitpid(-1, os.WNOHANG)\nexcept ChildProcessError: print('none')"
    assert output(cli("run", "--", "python", "-c", code)) == "none"


def test_the_environment_gains_only_the_pinning():
    plain = {"LANG": None, "LC_ALL": None, "LC_CTYPE": None}
    inside, outside = (
        set(run(*lead, "env", "-0", **plain).stdout.split("\0"))
        for lead in (["gpuselect", "run"], [])
    )
    changed = {entry.partition("=")[0] for entry in inside ^ outside}
    assert changed == {
        "CUDA_VISIBLE_DEVICES",
        "CUDA_DEVICE_ORDER",
        "GPUSELECT_CLAIM",
        "GPUSELECT_EARLIER_MASKS",
    }


def test_the_commands_arguments_pass_untouched():
    words = ["--", "--memory", "-g", "", "a b", "$(x)", "--help"]
    assert cli("run", "printf", "[%s]", *words).stdout == "".join(f"[{word}]" for word in words)


def test_commands_that_cannot_run_fail_before_any_wait(tmp_path):
    holder()
    (tmp_path / "data").write_text("")
    assert cli("run", "--", "no-such-command").returncode == 127
    assert cli("run", "--", tmp_path / "data").returncode == cli("run", tmp_path).returncode == 126


@pytest.mark.parametrize(
    ("content", "code"), [(b"exit 5\n", 5), (b"#!/nowhere\n", 127), (b"\0\1", 126)]
)
def test_odd_executables_do_as_in_a_shell(tmp_path, content, code):
    script = tmp_path / "script"
    script.write_bytes(content)
    script.chmod(0o755)
    assert cli("run", "--", script).returncode == code
    assert mask_for() == "0"


def test_a_relative_folder_and_machine_survive_the_jobs_cd(tmp_path, one_gpu):
    inner = "cd /; gpuselect status --json"
    command = ["gpuselect", "--machine", one_gpu.name, "run", "--", "sh", "-c", inner]
    result = run(*command, cwd=tmp_path, GPUSELECT_DIR="here", GPUSELECT_MACHINE=None)
    assert len(json.loads(output(result))["claims"]) == 1


def test_closed_standard_streams_do_no_harm():
    assert run("sh", "-c", "gpuselect run -- sh -c 'exit 4' <&- >&- 2>&-").returncode == 4


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["run", "--memory", "20", "true"], "20GiB"),
        (["run", "--memory", "lots", "true"], "20GiB"),
        (["run", "--min-cc", "ampere", "true"], "8.0"),
        (["run", "--timeout", "soon", "true"], "10m"),
        (["run", "-g", "0", "true"], "from 1"),
        (["run", "--only", "3-1", "true"], "0,2-3"),
        (["run", "--policy", "best", "true"], "pack"),
        (["run", "--ids", "name", "true"], "uuid"),
        (["run", "--arch", "x86", "true"], "sm_"),
        (["run", "--backend", "rocm", "true"], "opencl"),
        (["run", "--label", "x" * 2000, "true"], "1000"),
        (["run", "--memroy=2G", "true"], "--memory"),
        (["run"], "gpuselect run --"),
        (["rnu"], "'run'"),
        (["pick", "--machine", "dgx-9"], "dgx-a100"),
        (["pick", "--machine", os.devnull], "status --json"),
        (["release", "12345678"], "gpuselect status"),
    ],
)
def test_bad_input_gets_one_line_with_its_remedy(arguments, remedy):
    result = cli(*arguments)
    (line,) = [line for line in result.stderr.splitlines() if "described machine" not in line]
    assert (result.returncode, remedy in line) == (2, True)


def test_pick_ranks_and_explains_and_claims_nothing(machine, claims_dir):
    machine("workstation")
    rows = output(cli("pick", "--min-cc=8")).splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["3", "1", "2", "0"]
    for row, verdict in zip(
        rows, ["chosen", "eligible", "others use 17.0 GiB", "below 8.0"], strict=True
    ):
        assert verdict in row
    assert [cli("pick", f"-g{count}").returncode for count in (3, 4, 5)] == [0, 75, 69]
    assert not claims_dir.exists()


@pytest.mark.exhaustive
def test_sixty_four_jobs_at_once_on_eight_gpus(machine, tmp_path):
    machine("dgx-a100")
    # The witness is a directory that only one job on a GPU can have made.
    witness = f'd={tmp_path}/$CUDA_VISIBLE_DEVICES; mkdir "$d" && sleep 0.05 && rmdir "$d"'
    jobs = [Job("gpuselect", "run", "--", "sh", "-c", witness) for _ in range(64)]
    assert [job.finish().returncode for job in jobs] == [0] * 64
